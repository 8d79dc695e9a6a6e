// Draws the boxes and overlaps that docs/_ext/explorer.py computed. A box is [tensor, offset, shape], known by number.
const { colours, models } = JSON.parse(document.getElementById("explorer-data").textContent);
const DEFAULT_LAYOUTS = {
  dense: { save: { tp: 2, pp: 2, dp: 1 }, load: { tp: 4, pp: 1, dp: 1 } },
  experts: { save: { tp: 1, ep: 2, dp: 1 }, load: { tp: 1, ep: 4, dp: 1 } },
};
const layouts = structuredClone(DEFAULT_LAYOUTS); // each model keeps its own pair while the other is shown
const VIEWS = {
  weights: { text: "the weights", model: "dense", state: "weights" },
  moments: { text: "an Adam moment, divided by DP", model: "dense", state: "moments" },
  experts: { text: "the experts, divided by EP", model: "experts", state: "weights" },
};
const choice = {}; // the view, its model and state, the two layouts, and the side and number of the chosen rank
let data; // of the model that is shown
let pause; // the timer of a coming update of the address
const TITLES = { save: "Saved on", load: "Loaded on" };
const PANEL = { width: 78, gap: 6, rowHeight: { dense: 1.25, experts: 2 } };

function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "g", "rect"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const ranksOf = (side) => data.layouts[Object.values(choice[side]).join()];
const colour = (rank) => colours[rank % colours.length];
const shortName = (tensor) => data.tensors[tensor][0].split(".").at(-2);
const size = (box) => data.boxes[box][2].reduce((a, b) => a * b, 1);
const total = (boxes) => boxes.reduce((sum, box) => sum + size(box), 0).toLocaleString("en");
const count = (number, one, many = `${one}s`) => `${number} ${number === 1 ? one : many}`;
const distinct = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);
const list = (noun, numbers) => `${noun}${numbers.length === 1 ? "" : "s"} ${numbers.join(", ")}`;
const rankList = (ranks) => list("rank", ranks);
const axisName = (axis) => (choice.model === "experts" && axis !== "ep" ? "expert " : "") + axis.toUpperCase();

function slices(box) {
  const [, offset, shape] = data.boxes[box];
  return `[${offset.map((start, axis) => `${start}:${start + shape[axis]}`).join(", ")}]`;
}

// For each box of a side, the ranks that write it (when saving) or hold it (when loading).
function owners(side) {
  const byBox = new Map();
  ranksOf(side).forEach((rank, number) => {
    for (const box of rank[choice.state][side === "save" ? "writes" : "holds"]) {
      byBox.set(box, [...(byBox.get(box) ?? []), number]);
    }
  });
  return byBox;
}

// Each overlap between a box of the chosen rank and a box on the other side.
function transfers() {
  const others = owners(choice.side === "save" ? "load" : "save");
  return ranksOf(choice.side)[choice.rank][choice.state].holds.flatMap((own) =>
    data.overlaps[own].filter(([box]) => others.has(box)).map(([box, part]) => ({ own, box, part, ranks: others.get(box) })),
  );
}

function rectangle(box, rank, className) {
  const [tensor, offset, shape] = data.boxes[box];
  const scale = PANEL.width / data.tensors[tensor][1].at(-1);
  const panel = offset.at(-3) ?? 0; // a layer, or an expert
  return element("rect", {
    x: panel * (PANEL.width + PANEL.gap) + offset.at(-1) * scale,
    y: offset.at(-2) * PANEL.rowHeight[choice.model],
    width: shape.at(-1) * scale,
    height: shape.at(-2) * PANEL.rowHeight[choice.model],
    fill: colour(rank),
    class: className,
    "data-rank": rank,
  });
}

const hasExperts = (shape) => shape.length === 4; // [layer, expert, row, column]

// A tensor is one row of panels. With an expert axis, it is a row for each layer.
function emptyRows(shape) {
  const viewBox = `-1 -1 ${4 * (PANEL.width + PANEL.gap)} ${shape.at(-2) * PANEL.rowHeight[choice.model] + 2}`;
  return Array.from({ length: hasExperts(shape) ? shape[0] : 1 }, () => element("svg", { viewBox, "aria-hidden": true }));
}

// Names the panels: layers from left to right, or else experts from left to right and layers from top to bottom.
function labelledRows(shape, rows) {
  const names = (noun, length) =>
    element("div", { class: "names" }, ...Array.from({ length }, (_, number) => element("span", {}, `${noun} ${number}`)));
  if (!hasExperts(shape)) return shape.length === 3 ? [names("layer", shape[0]), ...rows] : rows;
  const layers = rows.flatMap((row, layer) => [element("span", { class: "layer" }, `layer ${layer}`), row]);
  return [element("div", { class: "by-expert" }, names("expert", shape[1]), ...layers)];
}

function shapeInWords(shape) {
  const axes = ["layer", ...(hasExperts(shape) ? ["expert"] : []), "row", "column"].slice(-shape.length);
  return shape.map((length, axis) => count(length, axes[axis])).join(" × ");
}

function drawSide(side, moves) {
  const pictures = data.tensors.map(([, shape]) => emptyRows(shape));
  const add = (box, rank, className) => {
    const [tensor, offset] = data.boxes[box];
    pictures[tensor][offset.at(-4) ?? 0].append(rectangle(box, rank, className));
  };
  for (const [box, ranks] of owners(side)) add(box, ranks[0], "stored");
  if (side === choice.side) {
    for (const box of ranksOf(side)[choice.rank][choice.state].holds) add(box, choice.rank, "held");
  } else {
    for (const move of moves) add(move.part, move.ranks[0], "part");
    for (const box of distinct(moves.map((move) => move.box))) add(box, 0, "touched");
  }
  const labelled = pictures.flatMap((rows, tensor) => [
    element("p", {}, element("code", {}, shortName(tensor)), " ", element("span", {}, shapeInWords(data.tensors[tensor][1]))),
    ...labelledRows(data.tensors[tensor][1], rows),
  ]);
  document.querySelector(`#explorer .${side} .tensors`).replaceChildren(...labelled);
}

function summary(moves) {
  const rank = ranksOf(choice.side)[choice.rank];
  const { holds, writes } = rank[choice.state];
  const place = Object.keys(data.sizes).map((axis, index) => `${axisName(axis)} rank ${rank.place[index]}`);
  const who = `${choice.side === "save" ? "Saving" : "Loading"} rank ${choice.rank} (${place.join(", ")})`;
  const experts = choice.model === "experts" ? ` of ${list("expert", distinct(holds.map((box) => data.boxes[box][1][1])))}` : "";
  const start = `${who} holds ${count(holds.length, "box", "boxes")}${experts}, with ${total(holds)} values in all.`;
  if (!holds.length) return start;
  const partners = rankList(distinct(moves.flatMap((move) => move.ranks)));
  if (choice.side === "save") {
    const writing = writes.length ? `It writes ${count(writes.length, "chunk")}` : "It is a replica and writes nothing";
    return `${start} ${writing}. These values go to loading ${partners}.`;
  }
  const chunks = distinct(moves.map((move) => move.box));
  return `${start} It reads those values out of ${count(chunks.length, "stored chunk")} (${total(chunks)} values), written by saving ${partners}.`;
}

function table(moves) {
  const other = choice.side === "save" ? ["Loaded box", "Loaded by"] : ["Stored chunk", "Written by"];
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = moves.map(({ own, box, part, ranks }) =>
    row("td", [shortName(data.boxes[own][0]), slices(own), slices(box), rankList(ranks), slices(part)]),
  );
  const caption = element("caption", {}, "Boxes are written as slices of the whole tensor, with start:stop for each axis.");
  return [caption, element("thead", {}, row("th", ["Tensor", "Box held", ...other, "Overlap"])), element("tbody", {}, ...rows)];
}

function show() {
  const moves = transfers();
  for (const side of ["save", "load"]) {
    drawSide(side, moves);
    document.querySelectorAll(`#explorer .${side} .ranks button`).forEach((button, rank) => {
      const chosen = side === choice.side && rank === choice.rank;
      button.setAttribute("aria-pressed", chosen);
      // One tab stop for each side; the arrow keys move inside it.
      button.tabIndex = (side === choice.side ? chosen : rank === 0) ? 0 : -1;
    });
  }
  document.querySelector("#explorer .summary").textContent = summary(moves);
  document.querySelector("#explorer table").replaceChildren(...table(moves));
}

function pointAt(side, rank) {
  if (side === choice.side && rank === choice.rank) return;
  Object.assign(choice, { side, rank });
  show();
  // Pointing adds nothing to the history. It waits for a pause, because browsers limit how often the address may change.
  clearTimeout(pause);
  pause = setTimeout(updateAddress, 150);
}

function listRanks(side) {
  const last = ranksOf(side).length - 1;
  const buttons = ranksOf(side).map((_, rank) => {
    const point = () => pointAt(side, rank);
    const step = (event) => {
      const next = { ArrowLeft: rank - 1, ArrowUp: rank - 1, ArrowRight: rank + 1, ArrowDown: rank + 1, Home: 0, End: last }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      buttons[next]?.focus();
    };
    const label = `${side === "save" ? "Saving" : "Loading"} rank ${rank}`;
    const events = { onfocus: point, onclick: point, onpointermove: point, onkeydown: step };
    return element("button", { type: "button", style: `background: ${colour(rank)}`, "aria-label": label, ...events }, rank);
  });
  document.querySelector(`#explorer .${side} .ranks`).replaceChildren(...buttons);
  document.querySelector(`#explorer .${side} .count`).textContent = `${count(last + 1, "rank")}, numbered from 0:`;
  if (side === choice.side) choice.rank = Math.min(choice.rank, last);
}

// Each use of a menu is one step in the history.
function menu(label, id, options, chosen, choose) {
  const onchange = (event) => {
    updateAddress();
    choose(event.target.value);
    history.pushState(null, "", address());
  };
  // With autocomplete, Back would make the browser put its own remembered choice in the menu.
  const select = element("select", { id, onchange, autocomplete: "off" });
  select.append(...options.map(([value, text]) => element("option", { value }, text)));
  select.value = chosen;
  return element("label", {}, `${label} `, select);
}

function controls(side) {
  const menus = Object.entries(data.sizes).map(([axis, sizes]) =>
    menu(`${axisName(axis)} size`, `${side}-${axis}`, sizes.map((n) => [n, n]), choice[side][axis], (value) => {
      choice[side][axis] = Number(value);
      listRanks(side);
      show();
    }),
  );
  const ranks = element("div", { class: "ranks", role: "toolbar", "aria-label": `${TITLES[side]}: ranks` });
  return element("fieldset", { class: side }, element("legend", {}, TITLES[side]), ...menus, element("p", { class: "count" }), ranks);
}

function pictures(side) {
  const onclick = ({ target }) => target.dataset.rank && pointAt(side, Number(target.dataset.rank));
  const title = side === "save" ? "Stored chunks, by saving rank" : "Boxes in memory, by loading rank";
  return element("div", { class: side }, element("strong", {}, title), element("div", { class: "tensors", onclick }));
}

function view(name) {
  const { model, state } = VIEWS[name];
  data = models[model];
  Object.assign(choice, { view: name, model, state }, layouts[model]);
  document.getElementById("state").value = name;
  document.querySelector("#explorer .controls").replaceChildren(controls("save"), controls("load"));
  listRanks("save");
  listRanks("load");
  show();
}

// The address holds the whole choice: ?show=weights&save=tp2-pp2-dp1&load=tp4-pp1-dp1&rank=load-1
const layoutName = (layout) => Object.entries(layout).map(([axis, size]) => axis + size).join("-");

function address() {
  const { view, save, load, side, rank } = choice;
  return `?show=${view}&save=${layoutName(save)}&load=${layoutName(load)}&rank=${side}-${rank}${location.hash}`;
}

function updateAddress() {
  clearTimeout(pause);
  history.replaceState(null, "", address());
}

// Whatever the address lacks, or names wrongly, gets its default.
function followAddress() {
  clearTimeout(pause);
  const query = new URLSearchParams(location.search);
  const name = Object.hasOwn(VIEWS, query.get("show")) ? query.get("show") : "weights";
  const { model } = VIEWS[name];
  const axes = Object.keys(models[model].sizes);
  const offered = Object.keys(models[model].layouts).map((sizes) =>
    Object.fromEntries(sizes.split(",").map((size, index) => [axes[index], Number(size)])),
  );
  for (const side of ["save", "load"]) {
    const layout = offered.find((each) => layoutName(each) === query.get(side));
    layouts[model][side] = { ...(layout ?? DEFAULT_LAYOUTS[model][side]) };
  }
  const [, side, rank] = query.get("rank")?.match(/^(save|load)-(\d+)$/) ?? [];
  const exists = side && Number(rank) < Object.values(layouts[model][side]).reduce((a, b) => a * b);
  Object.assign(choice, exists ? { side, rank: Number(rank) } : { side: "load", rank: 1 });
  view(name);
}

document.getElementById("explorer").replaceChildren(
  menu("Show", "state", Object.entries(VIEWS).map(([name, { text }]) => [name, text]), "weights", view),
  element("div", { class: "sides controls" }),
  element("p", { class: "summary", "aria-live": "polite" }),
  element("div", { class: "sides" }, pictures("save"), pictures("load")),
  element("details", {}, element("summary", {}, "Every overlap, as a table"), element("div", { class: "overlaps" }, element("table", { class: "docutils" }))),
);
addEventListener("popstate", followAddress);
followAddress();
