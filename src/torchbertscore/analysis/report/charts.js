// The curve and the histogram. They are drawn in pixels, so that labels keep their size on a phone.
const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#db2777", "#475569"];
let charts = data.charts[0]; // those of the measure that is charted and compared

function draw(parent, tag, attributes, text = "") {
  const shape = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return parent.appendChild(shape);
}

// About `count` round numbers from `low` to `high`, as labels.
function ticks(low, high, count, finest = 0) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(finest, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const found = [];
  const digits = Math.max(0, Math.ceil(-Math.log10(step) - 1e-9));
  for (let k = Math.ceil(low / step); k * step <= high; k++) found.push((k * step).toFixed(digits));
  return found;
}

// Clears the chart, draws its axes, and returns the functions from values to pixels.
function axes(svg, [left, right], [bottom, top], title, finest) {
  const [width, height] = [svg.clientWidth, svg.clientHeight];
  const x = (value) => 52 + ((width - 76) * (value - left)) / (right - left);
  const y = (value) => height - 36 - ((height - 56) * (value - bottom)) / (top - bottom);
  svg.replaceChildren();
  for (const tick of ticks(bottom, top, height / 45, finest.y)) {
    draw(svg, "path", { class: "grid", d: `M46 ${y(tick)}H${width - 18}` });
    draw(svg, "text", { x: 40, y: y(tick) + 4, "text-anchor": "end" }, tick);
  }
  for (const tick of ticks(left, right, width / 80, finest.x)) {
    draw(svg, "text", { x: x(tick), y: height - 19, "text-anchor": "middle" }, tick);
  }
  draw(svg, "text", { x: x((left + right) / 2), y: height - 2, "text-anchor": "middle" }, title);
  return [x, y];
}

function drawCurve(chosen, onClick) {
  const svg = document.getElementById("curve");
  if (!svg) return;
  const points = charts.curve.map(([step, mean, ...interval]) => ({ step, mean, interval }));
  const best = points.findIndex(({ mean }) => points.every((other) => other.mean <= mean));
  const steps = [points[0].step, Math.max(points.at(-1).step, points[0].step + 1)];
  const bounds = points.flatMap((point) => point.interval);
  const range = [Math.min(...bounds) - 0.001, Math.max(...bounds) + 0.001];
  const [x, y] = axes(svg, steps, range, "training step", { x: 1 });
  const along = (value) => points.map((point) => `${x(point.step)},${y(value(point))}`);
  const band = [...along((p) => p.interval[0]), ...along((p) => p.interval[1]).reverse()];
  draw(svg, "polygon", { class: "band", points: band.join(" ") });
  draw(svg, "polyline", { class: "line", points: along((p) => p.mean).join(" ") });
  const centres = points.map((point) => [x(point.step), y(point.mean)]);
  const labels = points.map((point, system) => `${data.names[system]}: ${point.mean.toFixed(4)}`);
  const dots = centres.map(([cx, cy], system) => {
    if (system === best) draw(svg, "text", { x: cx, y: cy - 12, "text-anchor": "middle" }, "best");
    const r = Math.min(5, 1.5 + svg.clientWidth / points.length / 4);
    const dot = draw(svg, "circle", { cx, cy, r, tabindex: 0, role: "button", "aria-label": labels[system] });
    dot.setAttribute("class", system === chosen ? "point chosen" : "point");
    dot.onkeydown = (event) => event.key === "Enter" && onClick(system);
    return dot;
  });
  // Dots overlap on a dense curve, so the pointer goes by distance and not by what lies on top.
  const tooltip = draw(svg, "title", {});
  const nearest = ({ clientX, clientY }) => {
    const { left, top } = svg.getBoundingClientRect();
    const distances = centres.map(([cx, cy]) => Math.hypot(left + cx - clientX, top + cy - clientY));
    return distances.indexOf(Math.min(...distances));
  };
  let pressed; // a click's own coordinates are rounded
  svg.onpointerdown = (event) => (pressed = nearest(event));
  svg.onclick = (event) => onClick(pressed ?? nearest(event));
  svg.onpointermove = (event) => {
    const near = nearest(event);
    tooltip.textContent = labels[near];
    dots.forEach((dot, system) => dot.classList.toggle("near", system === near));
  };
}

function drawHistogram(systems) {
  const svg = document.getElementById("histogram");
  const legend = document.getElementById("legend");
  const { edges, counts, clipped } = charts;
  // Of more systems than colours, the best is drawn, and others from the first to the last.
  const spread = COLOURS.slice(1).map((_, k, { length }) => Math.round((k * (systems.length - 1)) / (length - 1)));
  const shown = systems.filter((system, k) => systems.length <= COLOURS.length || system === data.best || spread.includes(k));
  const tallest = Math.max(...shown.flatMap((system) => counts[system]));
  const title = charts.title + (clipped ? " (the first bar includes all below it)" : "");
  const [x, y] = axes(svg, [edges[0], edges.at(-1)], [0, tallest], title, { y: 1 });
  legend.replaceChildren();
  shown.forEach((system, k) => {
    const bars = counts[system].map((count, bin) => `V${y(count)}H${x(edges[bin + 1])}`).join("");
    const colours = { stroke: COLOURS[k], fill: COLOURS[k], "fill-opacity": 0.25 / shown.length };
    draw(svg, "path", { d: `M${x(edges[0])} ${y(0)}${bars}V${y(0)}`, "stroke-width": 1.5, ...colours });
    const entry = draw(legend, "span", {});
    draw(entry, "b", { style: `color: ${COLOURS[k]}` }, "\u25a0 ");
    entry.append(data.names[system]);
  });
  if (shown.length < systems.length) {
    const kind = charts.curve.length ? "epochs" : "systems";
    draw(legend, "i", {}, `Drawn are ${shown.length} of ${systems.length} ${kind}. Choose another below to see its own.`);
  }
}
