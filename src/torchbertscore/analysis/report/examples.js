// The card of one example. Users' texts reach the page as text nodes only.
const flags = data.systems.map((system) =>
  Object.entries(system.flags).map(([name, rows]) => [name, new Set(rows)]),
);

const charted = () => data.titles.indexOf(charts.title);
const value = (system, row, measure = charted()) => data.systems[system].values[measure][row];
const flagsOf = (system, row) => flags[system].filter(([, rows]) => rows.has(row)).map(([name]) => name);
// An item is one row under one system, or under two that are compared.
const gap = ({ row, systems: [a, b] }) => value(a, row) - value(b, row);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat(2)) if (child) made.append(child);
  return made;
}

// Invisible characters, and the optional vowel marks of Arabic and Hebrew.
const IGNORED = /\p{Default_Ignorable_Code_Point}|(?=\p{M})[\u0591-\u06ed\u08d3-\u08ff]|\u0640/gu;

// A text as the search reads it. Each character changes on its own, so a match can be traced back.
function plain(text) {
  return text
    .normalize("NFKD")
    .toLowerCase()
    .replace(IGNORED, "")
    .replace(/\u03c2/g, "\u03c3")
    .replace(/[\u2018\u2019\u02bc`]/g, "'")
    .replace(/[\u201c\u201d\u201e]/g, '"');
}

function patternOf(text) {
  const escaped = plain(text).trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return escaped && new RegExp(escaped.replace(/\s+/g, "\\s+"), "g");
}

// Wraps stretches of a text, also where they run over several coloured tokens. `find` gives their
// starts and ends in the text as `fold` changes it.
function markStretches(parent, className, fold, find) {
  const whole = fold(parent.textContent);
  const isMarked = new Uint8Array(whole.length);
  for (const [start, end] of find(whole)) isMarked.fill(1, start, end);
  if (!isMarked.includes(1)) return;
  const walker = document.createTreeWalker(parent, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  let [place, isInside] = [0, false];
  for (const node of nodes) {
    const runs = [""]; // by turns outside and inside a stretch
    for (const character of node.data) {
      const { length } = fold(character);
      // What `fold` drops goes with the character before it, but a stretch ends in no space.
      if (length) isInside = isMarked.subarray(place, (place += length)).includes(1);
      else if (!character.trim()) isInside &&= isMarked[place] === 1;
      if (isInside === (runs.length % 2 === 1)) runs.push("");
      runs[runs.length - 1] += character;
    }
    node.replaceWith(element("span", "", runs.map((run, k) => (k % 2 ? element("mark", className, run) : run))));
  }
}

function markMatches(parent, pattern) {
  const find = (whole) => [...whole.matchAll(pattern)].map(({ index, 0: match }) => [index, index + match.length]);
  markStretches(parent, "found", plain, find);
}

// The sentences lie in the prediction in their order, without its formatting, so only letters and
// digits are compared. Going from the end keeps a sentence from being taken for its heading.
function markUnsupported(prediction, sentences) {
  const letters = (text) => plain(text).replace(/[^\p{L}\p{N}]/gu, "");
  markStretches(prediction, "unsupported", letters, function* (whole) {
    let end = whole.length;
    for (const [value, place] of [...sentences].reverse()) {
      const own = letters(data.texts[place]);
      const start = whole.slice(0, end).lastIndexOf(own);
      if (start < 0) continue;
      if (value < data.weak) yield [start, start + own.length];
      end = start;
    }
  });
}

function textOf(place, side = "", shades = []) {
  const text = data.texts[place];
  const tail = data.tails[place] ?? "";
  const head = text.slice(0, text.length - tail.length);
  const coloured = shades.flatMap(([token, opacity, title, isUnknown], k) => {
    const word = token.replace(/^\p{White_Space}+/u, "");
    const mark = Object.assign(element("mark", isUnknown ? "unknown" : "", word), { title });
    mark.style.setProperty("--opacity", opacity);
    return [k > 0 && token.slice(0, token.length - word.length), mark];
  });
  const scored = shades.length ? [coloured, tail && head.slice(head.trimEnd().length)] : head;
  const parts = text.trim() ? [scored, tail && element("span", "unscored", tail)] : [element("i", "", "(empty)")];
  return Object.assign(element("div", `text ${side}`, ...parts), { dir: "auto" });
}

const folded = (count, noun, ...content) =>
  count && element("details", "", element("summary", "", plural(count, noun)), ...content);

// The prediction's sentences beside their evidence, the least supported first.
function sentencesOf(sentences) {
  const distinct = [...new Map(sentences.map((each) => [each[1], each])).values()]; // a loop counts once
  const rows = distinct.sort((a, b) => a[0] - b[0]).map(([value, place, ...evidence]) => {
    const side = (label, places) => element("div", "", element("div", "aside", label), places.map((p) => textOf(p)));
    const own = side(`${data.sentenceTitle} ${value.toFixed(2)}`, [place]);
    return element("div", `claim ${value < data.weak ? "weak" : ""}`, own, side(evidence.length ? "evidence" : "no evidence", evidence));
  });
  const others = rows.splice(Math.max(1, distinct.filter(([value]) => value < data.weak).length));
  return [rows, folded(others.length, "other sentence", others)];
}

// `sortedBy` is the number of a measure, "gap" or "id".
function card(item, sortedBy) {
  const { row, systems } = item;
  const isPair = systems.length > 1;
  const list = element("dl", "");
  const add = (label, ...content) => list.append(element("dt", "", label), element("dd", "", ...content));
  const shades = (system) => data.systems[system].shades[row];
  const badges = (system) => flagsOf(system, row).map((name) => element("span", "flag", name));
  const figure = (system, k) => `${data.titles[k]}\u00a0${value(system, row, k).toFixed(4)}`;
  if (data.sources[row] !== null) add("source", textOf(data.sources[row]));

  // Each system's best reference, coloured against the first prediction that it is best for.
  const best = systems.map((system) => data.systems[system].best[row]);
  for (const place of new Set(best)) {
    const own = systems.filter((_, k) => best[k] === place);
    const system = own.find(shades) ?? own[0];
    const whose = shades(system) ? "coloured against" : own.length < systems.length && "best for";
    const note = isPair && whose && element("div", "aside", `${whose} ${data.names[system]}`);
    const label = data.references[row].length > 1 ? "best reference" : "reference";
    add(label, textOf(place, "reference", shades(system)?.[1]), note);
  }
  const others = data.references[row].filter((place) => !best.includes(place)).map((place) => textOf(place));
  const note = element("div", "aside", "Precision, recall and F1 each take their own best reference.");
  list.lastChild.append(folded(others.length, "other reference", others, note) || "");
  for (const system of systems) {
    const { predictions, sentences } = data.systems[system];
    const prediction = textOf(predictions[row], "prediction", shades(system)?.[0]);
    markUnsupported(prediction, sentences[row] ?? []);
    const figures = data.titles.map((_, k) => [k > 0 && " \u00b7 ", figure(system, k)]);
    add(
      data.names.length > 1 ? data.names[system] : "prediction",
      prediction,
      isPair && badges(system),
      element("span", "figures", figures, !shades(system) && element("i", "uncoloured", " \u00b7 not coloured")),
      ...sentencesOf(sentences[row] ?? []),
    );
  }

  const trend = !isPair || Math.abs(gap(item)) < 5e-5 ? "" : gap(item) < 0 ? "loss" : "gain";
  const change = isPair && `${charts.title} ${trend === "gain" ? "+" : ""}${gap(item).toFixed(4)}`;
  const part = (key, className, text) => element("span", className + (key === sortedBy ? " headline" : ""), text);
  const measure = typeof sortedBy === "number" ? sortedBy : charted();
  const header = element(
    "header",
    "",
    sortedBy !== "gap" && part(measure, "", figure(systems[0], measure)),
    isPair && part("gap", trend, [sortedBy !== "gap" && "gap in ", change]),
    part("id", "id", ["example ", element("span", "label", data.ids[row])]),
    data.groups[row] !== null && element("span", "group", data.groups[row]),
    !isPair && badges(systems[0]),
  );
  return element("article", "example", header, list);
}
