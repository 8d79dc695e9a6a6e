// Draws the boxes and overlaps that docs/_ext/explorer.py computed. A box is [tensor, offset, shape], known by number.
const { colours, models } = JSON.parse(document.getElementById("explorer-data").textContent);
// Each model keeps its own pair of layouts while the other is shown.
const layouts = {
  dense: { save: { tp: 2, pp: 2, dp: 1 }, load: { tp: 4, pp: 1, dp: 1 } },
  experts: { save: { tp: 1, ep: 2, dp: 1 }, load: { tp: 1, ep: 4, dp: 1 } },
};
const VIEWS = {
  weights: { text: "the weights", model: "dense", state: "weights" },
  moments: { text: "an Adam moment, flattened over DP", model: "dense", state: "moments" },
  experts: { text: "the experts, spread by EP", model: "experts", state: "weights" },
};
const choice = { side: "load", rank: 1 };
let data; // of the model that is shown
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

function labelledRows(shape, rows) {
  if (!hasExperts(shape)) return rows;
  const names = Array.from({ length: shape[1] }, (_, expert) => element("span", {}, `expert ${expert}`));
  const layers = rows.flatMap((row, layer) => [element("span", { class: "layer" }, `layer ${layer}`), row]);
  return [element("div", { class: "by-expert" }, element("div", { class: "experts" }, ...names), ...layers)];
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
    element("p", {}, element("code", {}, shortName(tensor)), ` ${data.tensors[tensor][1].join(" × ")}`),
    ...labelledRows(data.tensors[tensor][1], rows),
  ]);
  document.querySelector(`#explorer .${side} .tensors`).replaceChildren(...labelled);
}

function summary(moves) {
  const rank = ranksOf(choice.side)[choice.rank];
  const { holds, writes } = rank[choice.state];
  const place = Object.keys(data.sizes).map((axis, index) => `${axisName(axis)} ${rank.place[index]}`);
  const who = `${choice.side === "save" ? "Saving" : "Loading"} rank ${choice.rank} (${place.join(", ")})`;
  const experts = choice.model === "experts" ? ` of ${list("expert", distinct(holds.map((box) => data.boxes[box][1][1])))}:` : ",";
  const start = `${who} holds ${count(holds.length, "box", "boxes")}${experts} ${total(holds)} values.`;
  if (!holds.length) return start;
  const partners = rankList(distinct(moves.flatMap((move) => move.ranks)));
  if (choice.side === "save") {
    const writing = writes.length ? `It writes ${count(writes.length, "chunk")}` : "It is a replica and writes nothing";
    return `${start} ${writing}. These values go to loading ${partners}.`;
  }
  const chunks = distinct(moves.map((move) => move.box));
  return `${start} It reads from ${count(chunks.length, "stored chunk")} of ${total(chunks)} values, written by ${partners}.`;
}

function table(moves) {
  const other = choice.side === "save" ? ["Loaded box", "Loaded by"] : ["Stored chunk", "Written by"];
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = moves.map(({ own, box, part, ranks }) =>
    row("td", [shortName(data.boxes[own][0]), slices(own), slices(box), rankList(ranks), slices(part)]),
  );
  return [element("thead", {}, row("th", ["Tensor", "Box held", ...other, "Overlap"])), element("tbody", {}, ...rows)];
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
  if (side === choice.side) choice.rank = Math.min(choice.rank, last);
}

function menu(label, id, options, chosen, onchange) {
  const select = element("select", { id, onchange }, ...options.map(([value, text]) => element("option", { value }, text)));
  select.value = chosen;
  return element("label", {}, `${label} `, select);
}

function controls(side) {
  const menus = Object.entries(data.sizes).map(([axis, sizes]) =>
    menu(axisName(axis), `${side}-${axis}`, sizes.map((n) => [n, n]), choice[side][axis], (event) => {
      choice[side][axis] = Number(event.target.value);
      listRanks(side);
      show();
    }),
  );
  const ranks = element("div", { class: "ranks", role: "toolbar", "aria-label": `${TITLES[side]}: ranks` });
  return element("fieldset", { class: side }, element("legend", {}, TITLES[side]), ...menus, ranks);
}

function pictures(side) {
  const onclick = ({ target }) => target.dataset.rank && pointAt(side, Number(target.dataset.rank));
  const title = side === "save" ? "Stored chunks, by writer" : "Loaded boxes, by rank";
  return element("div", { class: side }, element("strong", {}, title), element("div", { class: "tensors", onclick }));
}

function view(name) {
  const { model, state } = VIEWS[name];
  data = models[model];
  Object.assign(choice, { model, state }, layouts[model]);
  document.querySelector("#explorer .controls").replaceChildren(controls("save"), controls("load"));
  listRanks("save");
  listRanks("load");
  show();
}

const firstView = new URLSearchParams(location.search).get("show") === "experts" ? "experts" : "weights";
document.getElementById("explorer").replaceChildren(
  menu("Show", "state", Object.entries(VIEWS).map(([name, { text }]) => [name, text]), firstView, (event) => view(event.target.value)),
  element("div", { class: "sides controls" }),
  element("p", { class: "summary", "aria-live": "polite" }),
  element("div", { class: "sides" }, pictures("save"), pictures("load")),
  element("details", {}, element("summary", {}, "Every overlap, as a table"), element("div", { class: "table-wrapper" }, element("table", { class: "docutils" }))),
);
view(firstView);
