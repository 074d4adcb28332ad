// Which examples are shown. The controls hold that, and the address is a copy of them.
const PAGE = 100;
const byId = (id) => document.getElementById(id);
const controls = Object.fromEntries(
  ["measure", "system", "against", "sort", "group", "flag", "search", "summarized"].map((id) => [id, byId(id)]),
);
const everySystem = data.names.map((_, system) => system);
const collator = new Intl.Collator("en", { numeric: true });
const naturally = (a, b) => a - b || collator.compare(a, b);
let limit = PAGE;
let lastChanged; // the control that made the newest entry in the history
let searchable; // the texts as the search reads them, made on first use

// Each order has a name, the figure that it goes by, and a comparison.
const by = (key) => (a, b) => key(a) - key(b);
const GAP_ORDERS = [
  ["largest loss", "gap", by(gap)],
  ["largest gain", "gap", by((item) => -gap(item))],
  ["largest gap", "gap", by((item) => -Math.abs(gap(item)))],
];
const ORDERS = [
  ...[...new Set([charted(), ...data.titles.keys()])].flatMap((k) => [
    [`lowest ${data.titles[k]}`, k, by(({ row, systems }) => value(systems[0], row, k))],
    [`highest ${data.titles[k]}`, k, by(({ row, systems }) => -value(systems[0], row, k))],
  ]),
  ["example", "id", (a, b) => naturally(data.ids[a.row], data.ids[b.row])],
];

// The chosen systems: each on its own, or two together.
function chosenSystems() {
  const [a, b] = [controls.system.selectedIndex - 1, controls.against.selectedIndex - 1];
  return a < 0 ? everySystem.map((system) => [system]) : [b < 0 ? [a] : [a, b]];
}

function matches({ row, systems }, pattern) {
  const { group, flag } = controls;
  if (group.selectedIndex > 0 && data.groups[row] !== group.value) return false;
  if (flag.value && !systems.some((system) => flagsOf(system, row).includes(flag.value))) return false;
  if (!pattern) return true;
  searchable ??= data.texts.map(plain);
  const predictions = systems.map((system) => data.systems[system].predictions[row]);
  const texts = [data.sources[row], ...data.references[row], ...predictions].map((place) => searchable[place]);
  return [plain(data.ids[row]), ...texts].some((text) => text?.search(pattern) >= 0);
}

// The counts are over all examples, and then over the rows found if those are fewer.
function countOf(found, listed) {
  const [[a, b]] = chosenSystems();
  const flag = controls.flag.value;
  const all = `Of all ${plural(data.total, "example")}`;
  const n = (count) => count.toLocaleString("en");
  let text = `${n(found.length)} of ${n(listed)} rows.`;
  if (b !== undefined) {
    const [worse, better] = [[a, b], [b, a]].map(([x, y]) => data.systems[x].worse[data.charts.indexOf(charts)][y]);
    const having = (sign) => n(found.filter((item) => sign * gap(item) > data.noise).length);
    text += ` ${all}, ${n(worse)} are worse and ${n(better)} better than in ${data.names[b]}.`;
    if (found.length < data.total) text += ` These rows hold ${having(-1)} and ${having(1)} of them.`;
  }
  if (flag && data.ids.length < data.total) {
    const counts = chosenSystems().flat().map((k) => [data.systems[k].flagged[flag], data.names[k]]);
    const named = counts.filter(([count]) => count).map(([count, name]) => `${n(count)} in ${name}`);
    text += ` ${all}, the flag marks ${named.join("; ") || "none"}.`;
  }
  return text;
}

function drawCharts() {
  drawCurve(controls.system.selectedIndex - 1, (system) => {
    controls.system.selectedIndex = system + 1;
    controls.against.selectedIndex = system;
    controls.sort.replaceChildren(); // back to the first order
    change(controls.system);
    byId("examples-heading").scrollIntoView();
  });
  drawHistogram(chosenSystems().flat());
}

function show() {
  charts = data.charts[controls.measure.selectedIndex];
  for (const title of document.querySelectorAll(".charted")) title.textContent = charts.title;
  const pattern = patternOf(controls.search.value);
  const items = chosenSystems().flatMap((systems) => data.ids.map((_, row) => ({ row, systems })));
  const [, sortedBy, compare] = [...GAP_ORDERS, ...ORDERS].find(([name]) => name === controls.sort.value);
  const found = items.filter((item) => matches(item, pattern)).sort(compare);
  byId("examples").replaceChildren(...found.slice(0, limit).map((item) => card(item, sortedBy)));
  for (const text of pattern ? document.querySelectorAll("dd > .text, dd > details > .text, .label") : []) {
    markMatches(text, pattern);
    const first = text.querySelector(".found");
    if (first) text.closest("details")?.setAttribute("open", "");
    if (first && text.textContent.length > 400) text.scrollTop = first.offsetTop - 48;
  }
  byId("count").textContent = countOf(found, items.length);
  byId("more").hidden = found.length <= limit;
  [...byId("summary").tBodies].forEach((body, k) => (body.hidden = k !== controls.summarized.selectedIndex));
  drawCharts();
}

// Makes the other controls fit the chosen systems.
function followSystems() {
  const { system, against, sort, summarized } = controls;
  if (!system.selectedIndex || system.selectedIndex === against.selectedIndex) against.selectedIndex = 0;
  const orders = [...(against.selectedIndex ? GAP_ORDERS : []), ...ORDERS];
  if (sort.length !== orders.length) {
    sort.replaceChildren(...orders.map(([name]) => new Option(name)));
    if (!against.selectedIndex) sort.value = `lowest ${controls.measure.value}`;
  }
  summarized.selectedIndex = system.selectedIndex ? system.selectedIndex - 1 : data.best;
}

// Each change is a step for Back, but a word that is typed is one step, and more rows are none.
function change(control) {
  const { measure, system, against, sort, search, summarized } = controls;
  const isMore = control === byId("more");
  if (control === against && against.selectedIndex && !system.selectedIndex) {
    system.selectedIndex = 1 + [data.best, ...everySystem].find((k) => k !== against.selectedIndex - 1);
  }
  if (control === system || control === against) followSystems();
  if (control === measure && !against.selectedIndex) sort.value = `lowest ${measure.value}`;
  if (control !== summarized) limit = isMore ? limit + PAGE : PAGE;
  byId("unfound").hidden = true;
  show();
  const isSet = (c) => c === sort || c === summarized || (c === search ? c.value : c.selectedIndex > 0);
  const address = new URLSearchParams(Object.values(controls).filter(isSet).map((c) => [c.id, c.value]));
  if (limit > PAGE) address.set("rows", limit);
  const isStep = !isMore && !(control === search && lastChanged === search) && `#${address}` !== location.hash;
  history[isStep ? "pushState" : "replaceState"](null, "", `#${address}`);
  lastChanged = control;
}

function followAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  const unfound = [];
  const choose = (id, otherwise = 0) => {
    const found = [...controls[id].options].findLastIndex((option) => option.value === address.get(id));
    if (found < 0 && address.has(id)) unfound.push(`${id} "${address.get(id)}"`);
    controls[id].selectedIndex = found < 0 ? otherwise : found;
  };
  choose("system", charts.curve.length && !address.has("sort") ? data.best + 1 : 0);
  for (const id of ["against", "measure"]) choose(id);
  controls.sort.replaceChildren(); // back to the first order
  followSystems();
  for (const id of ["group", "flag"]) choose(id);
  for (const id of ["sort", "summarized"]) choose(id, controls[id].selectedIndex);
  controls.search.value = address.get("search") ?? "";
  limit = Math.max(PAGE, +address.get("rows") || 0);
  lastChanged = null;
  byId("unfound").textContent = `The link asks for ${unfound.join(" and ")}, which this report does not have.`;
  byId("unfound").hidden = !unfound.length;
  show();
}

function offer(select, names) {
  const options = document.createDocumentFragment();
  for (const name of names) options.append(new Option(name, name));
  select.append(options);
  if (names.length === 0) select.parentElement.hidden = true;
}

offer(controls.measure, data.charts.map(({ title }) => title));
for (const id of ["system", "against", "summarized"]) offer(controls[id], data.names);
offer(controls.group, [...new Set(data.groups)].filter((group) => group !== null).sort(naturally));
offer(controls.flag, flags[0].map(([name]) => name).filter((name) => data.systems.some((s) => s.flagged[name])));
for (const control of Object.values(controls)) {
  control[control === controls.search ? "oninput" : "onchange"] = () => change(control);
}
byId("more").onclick = () => change(byId("more"));
window.onhashchange = followAddress;
window.onresize = drawCharts;
followAddress();
if (location.hash) byId("examples-heading").scrollIntoView();
