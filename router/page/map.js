// The nodes: as a map, and as a table.

import { byId, count, make, meter, percent, plural, shape, size } from "./dom.js";

/** More expert nodes than this are drawn as squares. */
const MOST_LABELLED_NODES = 21;
/** The nodes' elements. They are kept from one drawing to the next, and with them the focus. */
const cars = new Map();
let drawnRails;

/** The node whose shards the heat map picks out. */
export let selected = null;

function condition(node, status) {
  if (node.problem) return ["in trouble", "bad"];
  if (node.state !== "serving") return [node.state, "warn"];
  return [node.id === status.controller ? "controller" : "serving", ""];
}

function summary(node, status) {
  const [state, mood] = condition(node, status);
  if (mood || node.role === "router") return state;
  if (node.role === "track") return plural(node.sequences, "sequence");
  return [plural(node.shards, "shard"), node.preemptible && "spot", node.zone].filter(Boolean).join(" · ");
}

function car(node, status, busy, redraw) {
  const element = cars.get(node.id) ?? make("button", "");
  cars.set(node.id, element);
  element.onclick = () => {
    selected = selected === node.id || !node.shards ? null : node.id;
    redraw();
  };
  element.className = `car ${condition(node, status)[1]}`;
  element.title = `${node.id} (${node.name}): ${summary(node, status)}, ${percent(busy)} busy`;
  element.ariaPressed = selected === node.id;
  element.style.setProperty("--busy", percent(busy));
  const load = node.role === "router" ? [] : [meter([busy])];
  element.replaceChildren(make("b", "", node.id), make("small", "", summary(node, status)), ...load);
  return element;
}

/** Joins every node of one column to every row of the next, at a junction between them. */
function drawRails(columns, isFlowing) {
  const origin = byId("map").getBoundingClientRect();
  const boxes = columns.map((column) => [...column.children].map((child) => child.getBoundingClientRect()));
  const [middle, level] = [origin.height / 2, (box) => Math.round(box.top + box.height / 2 - origin.top)];
  const curve = (x1, y1, x2, y2) => `M${x1},${y1}C${(x1 + x2) / 2},${y1} ${(x1 + x2) / 2},${y2} ${x2},${y2}`;
  let d = "";
  for (const [from, to] of [boxes.slice(0, 2), boxes.slice(1)].filter((pair) => pair.every((b) => b.length))) {
    const [start, end] = [from[0].right - origin.left, to[0].left - origin.left];
    const junction = start + ((end - start) * from.length) / (from.length + Math.min(to.length, 2 * from.length));
    const rows = new Map(to.map((box) => [level(box), box.left - origin.left]));
    for (const box of from) d += curve(start, level(box), junction, middle);
    for (const [y, last] of rows) d += `${curve(junction, middle, end, y)}H${last}`;
  }
  if (drawnRails === d + isFlowing) return;
  drawnRails = d + isFlowing;
  byId("rails").replaceChildren(shape("path", { d }), ...(isFlowing ? [shape("path", { d, class: "flow" })] : []));
}

function memory(node, pace) {
  if (node.role === "expert" && node.memory_bytes) {
    return [meter([node.shard_bytes / node.memory_bytes], "calm"), `${size(node.shard_bytes)} of ${size(node.memory_bytes)}`];
  }
  const used = pace?.kv_cache_usage ?? null;
  return used === null ? [] : [meter([used], "calm"), `${percent(used)} of the KV cache`];
}

function row(node, status, pace) {
  const [state, mood] = condition(node, status);
  return make(
    "tr",
    "",
    make("td", "", node.id),
    make("td", "", node.name),
    make("td", "", [node.host, node.zone].filter(Boolean).join(" · ")),
    make("td", "", node.device),
    make("td", mood, state),
    make("td", "", ...(pace ? [meter([pace.busy]), percent(pace.busy)] : [])),
    make("td", "number", pace ? count(pace.tokens_per_second) : ""),
    make("td", "number", node.shards ? count(node.shards) : ""),
    make("td", "", ...memory(node, pace)),
  );
}

export function showNodes(status, activity, redraw) {
  const ids = new Set(status.nodes.map((node) => node.id));
  for (const id of cars.keys()) if (!ids.has(id)) cars.delete(id);
  if (!ids.has(selected)) selected = null;
  const columns = ["router", "track", "expert"].map((role) => {
    const [column, nodes] = [byId(`${role}s`), status.nodes.filter((node) => node.role === role)];
    // A track group's members stand together, and so do the nodes of a zone.
    const place = (node) => `${node.lead} ${node.rank} ${node.zone}`;
    nodes.sort((a, b) => place(a).localeCompare(place(b)));
    const wanted = nodes.map((node) => car(node, status, activity.nodes[node.id]?.busy ?? 0, redraw));
    const isSame = wanted.length === column.children.length && wanted.every((e, i) => e === column.children[i]);
    if (!isSame) column.replaceChildren(...wanted);
    column.classList.toggle("crowded", role === "expert" && nodes.length > MOST_LABELLED_NODES);
    return column;
  });
  drawRails(columns, activity.history.at(-1)?.tokens_per_second > 0);
  byId("nodes").replaceChildren(...status.nodes.map((node) => row(node, status, activity.nodes[node.id])));
}
