// The list of examples. Users' texts reach the page as text nodes only.
const PAGE = 100;
const LOOPS = "repeats itself"; // the one flag that is about the prediction alone
const controls = Object.fromEntries(
  ["system", "against", "sort", "group", "flag", "search", "summarized", "more"].map((id) => [
    id,
    document.getElementById(id),
  ]),
);
const everySystem = data.names.map((_, system) => system);
const title = data.titles[data.measure];
const flags = data.systems.map((system) =>
  Object.entries(system.flags).map(([name, rows]) => [name, new Set(rows)]),
);
let limit = PAGE;
let searchable; // the texts as the search reads them, made on first use

const value = (system, row, measure = data.measure) => data.systems[system].values[measure][row];
const flagsOf = (system, row) => flags[system].filter(([, rows]) => rows.has(row)).map(([name]) => name);

// An item is one row under one system, or under two that are compared.
const gap = ({ row, systems: [a, b] }) => value(a, row) - value(b, row);
const GAP_ORDERS = [
  ["largest loss", gap],
  ["largest gain", (item) => -gap(item)],
  ["largest gap", (item) => -Math.abs(gap(item))],
];
const ORDERS = [
  ...[...new Set([data.measure, ...data.titles.keys()])].flatMap((measure) => [
    [`lowest ${data.titles[measure]}`, ({ row, systems }) => value(systems[0], row, measure)],
    [`highest ${data.titles[measure]}`, ({ row, systems }) => -value(systems[0], row, measure)],
  ]),
  ["example", ({ row }) => row],
];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

function plain(text) {
  return text
    .normalize("NFKC")
    .toLowerCase()
    .replace(/[\u2018\u2019\u02bc`]/g, "'")
    .replace(/[\u201c\u201d\u201e]/g, '"')
    .replace(/\s+/g, " ");
}

function textOf(place, side = "", shades = null) {
  const text = data.texts[place];
  const tail = data.tails[place] ?? "";
  const coloured = (shades ?? []).flatMap(([token, opacity, match], k) => {
    const word = token.trimStart();
    const mark = Object.assign(element("mark", "", word), { title: match });
    mark.style.setProperty("--opacity", opacity);
    return [k > 0 && token.slice(0, token.length - word.length), mark];
  });
  const head = coloured.length ? coloured : text.slice(0, text.length - tail.length);
  const parts = text.trim() ? [head, tail && element("span", "unscored", tail)] : [element("i", "", "(empty)")];
  return Object.assign(element("div", `text ${side}`, ...parts), { dir: "auto" });
}

function card(item) {
  const { row, systems } = item;
  const isPair = systems.length > 1;
  const list = element("dl", "");
  const add = (label, ...content) => list.append(element("dt", "", label), element("dd", "", ...content));
  if (data.sources[row] !== null) add("source", textOf(data.sources[row]));

  // Each system's best reference, coloured against the first prediction that it is best for.
  const best = systems.map((system) => data.systems[system].best[row]);
  const shown = [...new Set(best)];
  const others = data.references[row].filter((place) => !shown.includes(place));
  for (const place of shown) {
    const system = systems[best.indexOf(place)];
    const label = data.references[row].length > 1 ? "best reference" : "reference";
    const whose = shown.length > 1 && element("div", "aside", `for ${data.names[system]}`);
    add(label, textOf(place, "reference", data.systems[system].shades[row]?.[1]), whose);
  }
  if (others.length) {
    const count = `${others.length} other reference${others.length > 1 ? "s" : ""}`;
    const note = element("div", "aside", "Precision, recall and F1 each take their own best reference.");
    const texts = others.map((place) => textOf(place));
    list.lastChild.append(element("details", "", element("summary", "", count), texts, note));
  }
  for (const system of systems) {
    const { predictions, shades } = data.systems[system];
    const figures = data.titles.map((name, k) => `${name}\u00a0${value(system, row, k).toFixed(4)}`);
    add(
      everySystem.length > 1 ? data.names[system] : "prediction",
      textOf(predictions[row], "prediction", shades[row]?.[0]),
      flagsOf(system, row).includes(LOOPS) && element("span", "flag", LOOPS),
      element("span", "figures", figures.join(" \u00b7 ")),
    );
  }

  const figure = isPair ? gap(item) : value(systems[0], row);
  const trend = !isPair || Math.abs(figure) < 5e-5 ? "" : figure < 0 ? "loss" : "gain";
  const doubts = [...new Set(systems.flatMap((system) => flagsOf(system, row)))];
  const header = element(
    "header",
    "",
    element("span", `headline ${trend}`, `${title} ${trend === "gain" ? "+" : ""}${figure.toFixed(4)}`),
    element("span", "id", `example ${data.ids[row]}`),
    data.groups[row] !== null && element("span", "group", data.groups[row]),
    doubts.filter((name) => name !== LOOPS).map((name) => element("span", "flag", name)),
  );
  return element("article", "example", header, list);
}

// The chosen systems: each on its own, or two together.
function chosenSystems() {
  const [a, b] = [controls.system.value, controls.against.value];
  if (a === "") return everySystem.map((system) => [system]);
  return [b === "" ? [+a] : [+a, +b]];
}

function matches({ row, systems }, query) {
  const { group, flag } = controls;
  if (group.selectedIndex > 0 && data.groups[row] !== group.value) return false;
  if (flag.value && !systems.some((system) => flagsOf(system, row).includes(flag.value))) return false;
  if (!query) return true;
  searchable ??= data.texts.map(plain);
  const predictions = systems.map((system) => data.systems[system].predictions[row]);
  const places = [data.sources[row], ...data.references[row], ...predictions];
  return places.some((place) => searchable[place]?.includes(query));
}

function showExamples() {
  const query = plain(controls.search.value).trim();
  const items = chosenSystems().flatMap((systems) => data.ids.map((_, row) => ({ row, systems })));
  const key = new Map([...GAP_ORDERS, ...ORDERS]).get(controls.sort.value);
  const found = items.filter((item) => matches(item, query)).sort((a, b) => key(a) - key(b));
  document.getElementById("examples").replaceChildren(...found.slice(0, limit).map(card));
  let count = `${found.length.toLocaleString("en")} of ${items.length.toLocaleString("en")} rows.`;
  if (controls.against.value) {
    const having = (sign) => found.filter((item) => sign * gap(item) > 2e-6).length;
    count += ` ${having(-1)} are worse and ${having(1)} better than in ${data.names[controls.against.value]}.`;
  }
  document.getElementById("count").textContent = count;
  controls.more.hidden = found.length <= limit;
}

function restart() {
  limit = PAGE;
  showExamples();
}

function showSummary() {
  const bodies = [...document.getElementById("summary").tBodies];
  bodies.forEach((body, system) => (body.hidden = system !== +controls.summarized.value));
}

function drawCharts() {
  drawCurve((system) => {
    controls.system.value = system;
    controls.against.value = system > 0 ? system - 1 : "";
    controls.sort.replaceChildren();
    chooseSystems();
    document.getElementById("examples-heading").scrollIntoView();
  });
  drawHistogram(chosenSystems().flat());
}

function chooseSystems(event) {
  const { system, against, sort, summarized } = controls;
  if (event?.target === against && against.value && !system.value) {
    system.value = +against.value === data.best ? everySystem.find((k) => k !== data.best) : data.best;
  }
  if (!system.value || system.value === against.value) against.value = "";
  const orders = [...(against.value ? GAP_ORDERS : []), ...ORDERS];
  if (sort.length !== orders.length) sort.replaceChildren(...orders.map(([name]) => new Option(name)));
  summarized.value = system.value || data.best;
  showSummary();
  drawHistogram(chosenSystems().flat());
  restart();
}

function offer(select, names) {
  const collator = new Intl.Collator(undefined, { numeric: true });
  const options = document.createDocumentFragment();
  for (const name of [...new Set(names)].sort(collator.compare)) options.append(new Option(name, name));
  select.append(options);
  select.parentElement.hidden = select.length === 1;
}

offer(controls.group, data.groups.filter((group) => group !== null));
offer(controls.flag, flags.flat().filter(([, rows]) => rows.size).map(([name]) => name));
controls.system.onchange = controls.against.onchange = chooseSystems;
controls.sort.onchange = controls.group.onchange = controls.flag.onchange = restart;
controls.search.oninput = restart;
controls.summarized.onchange = showSummary;
controls.more.onclick = () => {
  limit += PAGE;
  showExamples();
};
if (data.curve.length) controls.system.value = data.best;
chooseSystems();
drawCharts();
window.onresize = drawCharts;
