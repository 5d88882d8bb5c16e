// The heat map: a row for each layer, a column for each expert, and the layers' balance beside it.

import { byId } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [44, 64, 18, 28];
const HEIGHT = 264;
/** The colour is full at this multiple of the mean. */
const RANGE = 4;
const HINT = "point at a cell, or choose a node above";
const canvas = byId("heat");
let shown;
let pointer;

/** Resolves a colour through an element, since a canvas takes no CSS variables. */
function colour(name) {
  canvas.style.color = `var(--${name})`;
  return getComputedStyle(canvas).color;
}

function ramp() {
  const [none, hot] = ["raised", "hot"].map((name) => colour(name).match(/\d+/g).map(Number));
  return (load) => `rgb(${none.map((channel, i) => channel + Math.min(1, load / RANGE) * (hot[i] - channel))})`;
}

function drawCells(context, { layers, holders }, selected, cell) {
  const [heat, gone, chosen] = [ramp(), colour("gone"), holders.indexOf(selected)];
  const gap = Math.min(cell.width, cell.height) > 7 ? 1 : 0;
  // Cells end on whole pixels, or thin cells would blur into each other.
  const snap = (at) => Math.round(at * devicePixelRatio) / devicePixelRatio;
  layers.forEach((layer, row) => {
    const [top, bottom] = [row, row + 1].map((at) => snap(TOP + at * cell.height));
    layer.loads.forEach((load, expert) => {
      const [left, right] = [expert, expert + 1].map((at) => snap(LEFT + at * cell.width));
      const held = layer.holders[expert];
      context.globalAlpha = chosen < 0 || held.includes(chosen) ? 1 : 0.1;
      context.fillStyle = held.length ? heat(load) : gone;
      context.fillRect(left, top, right - left - gap, bottom - top - gap);
    });
  });
  context.globalAlpha = 1;
}

function drawBalance(context, layers, cell, left) {
  const [line, cold, length] = [colour("line"), colour("cold"), RIGHT - 12];
  const thickness = Math.min(6, Math.max(1, cell.height - 2));
  layers.forEach(({ balance }, row) => {
    for (const [fill, share] of [[line, 1], [cold, balance ?? 0]]) {
      context.fillStyle = fill;
      context.fillRect(left, TOP + (row + 0.5) * cell.height - thickness / 2, share * length, thickness);
    }
  });
}

function drawLabels(context, layers, cell, experts, right) {
  const [heat, bottom] = [ramp(), TOP + layers.length * cell.height + 18];
  const write = (text, x, y, textAlign) => Object.assign(context, { textAlign }).fillText(text, x, y);
  const stride = (room, needed) => 2 ** Math.max(0, Math.ceil(Math.log2(needed / room)));
  for (let step = 0; step < 96; step++) {
    context.fillStyle = heat((RANGE * step) / 95);
    context.fillRect(LEFT + 12 + step, bottom - 4, 1.5, 8);
  }
  context.fillStyle = colour("gone");
  context.fillRect(right - 8, bottom - 4, 8, 8);
  Object.assign(context, { fillStyle: colour("dim"), font: "11px system-ui, sans-serif", textBaseline: "middle" });
  write("0", LEFT, bottom, "left");
  write(`${RANGE}× the layer's mean`, LEFT + 114, bottom, "left");
  write("no copy", right - 14, bottom, "right");
  write("layer", 0, TOP - 10, "left");
  write("balance", right + 12, TOP - 10, "left");
  for (let expert = 0; expert < experts; expert += stride(cell.width, 34)) {
    write(expert, LEFT + (expert + 0.5) * cell.width, TOP - 10, "center");
  }
  for (let row = 0; row < layers.length; row += stride(cell.height, 16)) {
    const { track, layer } = layers[row];
    write(layers.at(-1).track ? `${track}.${layer}` : layer, LEFT - 8, TOP + (row + 0.5) * cell.height, "right");
  }
}

function describeCell() {
  const { layers, holders, cell } = shown;
  const layer = pointer && layers[Math.floor((pointer.y - TOP) / cell.height)];
  const expert = pointer && Math.floor((pointer.x - LEFT) / cell.width);
  if (!layer) return HINT;
  const name = `${layers.at(-1).track ? `track ${layer.track}, ` : ""}layer ${layer.layer}`;
  if (!(expert in layer.loads)) {
    return `${name}: balance ${layer.balance?.toFixed(2) ?? "–"}, gate entropy ${layer.entropy?.toFixed(2) ?? "–"}`;
  }
  const nodes = layer.holders[expert].map((place) => holders[place]).join(", ");
  return `${name}, expert ${expert}: ${layer.loads[expert]}×, on ${nodes || "no node"}`;
}

export function showHeat(activity, selected) {
  const { layers } = activity;
  byId("routing").hidden = !layers.length;
  if (!layers.length) return;
  const experts = Math.max(...layers.map((layer) => layer.loads.length));
  const right = canvas.clientWidth - RIGHT;
  const cell = { width: (right - LEFT) / experts, height: Math.max(2, Math.round(HEIGHT / layers.length)) };
  const height = TOP + layers.length * cell.height + BOTTOM;
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  drawCells(context, activity, selected, cell);
  drawBalance(context, layers, cell, right + 12);
  drawLabels(context, layers, cell, experts, right);
  shown = { ...activity, cell };
  byId("cell").textContent = describeCell();
}

for (const type of ["pointermove", "pointerleave"]) {
  canvas.addEventListener(type, (event) => {
    pointer = type === "pointermove" ? { x: event.offsetX, y: event.offsetY } : null;
    if (shown) byId("cell").textContent = describeCell();
  });
}
