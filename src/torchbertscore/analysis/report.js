const PAGE = 200;
const table = document.getElementById("examples");
const search = document.getElementById("search");
const more = document.getElementById("more");
const headers = [...table.tHead.rows[0].cells];
const rows = [...table.tBodies[0].rows].map((element) => {
  const cells = [...element.cells].map((cell) => cell.textContent);
  return { element, cells, text: cells.join("\n").toLowerCase() };
});
let limit = PAGE;

function show() {
  const query = search.value.trim().toLowerCase();
  const found = rows.filter((row) => row.text.includes(query));
  table.tBodies[0].replaceChildren(...found.slice(0, limit).map((row) => row.element));
  document.getElementById("count").textContent = `${found.length} of ${rows.length} examples`;
  more.hidden = found.length <= limit;
}

function sortBy(column) {
  const sign = headers[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headers.forEach((header) => header.removeAttribute("aria-sort"));
  headers[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const numeric = rows.every((row) => !Number.isNaN(Number(row.cells[column])));
  const order = numeric ? (a, b) => a - b : new Intl.Collator(undefined, { numeric: true }).compare;
  rows.sort((a, b) => sign * order(a.cells[column], b.cells[column]));
  show();
}

headers.forEach((header, column) => header.addEventListener("click", () => sortBy(column)));
search.addEventListener("input", () => {
  limit = PAGE;
  show();
});
more.addEventListener("click", () => {
  limit += PAGE;
  show();
});
show();
