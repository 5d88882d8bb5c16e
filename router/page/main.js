// Asks the router every second, and hands the answers to the page's parts.

import { call, hasKey, setKey } from "./api.js";
import { setModel } from "./chat.js";
import { byId, make, plural } from "./dom.js";
import { showEvents, showFigures } from "./figures.js";
import { showHeat } from "./heat.js";
import { selected, showNodes } from "./map.js";

const PAUSE_MS = 1000;
const PATIENCE_MS = 5000;
const main = document.querySelector("main");
let latest;

function showState(text, mood, problems) {
  Object.assign(byId("state"), { textContent: text, className: `pill ${mood}` });
  // Unchanged problems are left alone, or a screen reader would hear the same alert every second.
  if (byId("problems").textContent === problems.join("")) return;
  byId("problems").replaceChildren(...problems.map((problem) => make("li", "", problem)));
}

function survives({ survives }) {
  const counts = [
    [survives.expert_nodes, "expert node"],
    [survives.track_groups, "track group"],
    [survives.routers, "router"],
  ];
  const names = counts.filter(([number]) => number).map(([number, noun]) => plural(number, noun));
  return names.length ? `survives losing ${names.join(", ")}` : "no node to spare";
}

function draw() {
  if (!latest) return;
  const [status, activity] = latest;
  byId("model").textContent = `${status.model} · ${status.weights}`;
  byId("survives").textContent = status.ready ? survives(status) : "";
  setModel(status.model);
  showFigures(status, activity);
  showNodes(status, activity, draw);
  showEvents(activity.events);
  showHeat(activity, selected);
}

function showHealth(status) {
  const problems = [
    status.waiting_for && `The cluster is waiting for ${status.waiting_for}.`,
    status.etcd_outage && `No answer from ${status.etcd_outage}. The last placement stands.`,
    status.allow_mixed_numerics && "Mixed numerics are allowed: answers may depend on the node.",
    ...status.nodes.map((node) => node.problem && `${node.id} is ${node.problem}`),
  ].filter(Boolean);
  const [text, mood] = !status.ready ? ["not ready", "bad"] : ["ready", problems.length ? "warn" : "good"];
  showState(text, mood, problems);
}

async function refresh() {
  try {
    const read = async (path) => (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    latest = await Promise.all(["v1/cluster", "v1/cluster/activity"].map(read));
  } catch (error) {
    if (error.status !== 401) {
      main.className = "stale";
      showState("no answer", "bad", [`The router does not answer: ${error.message}`]);
      return true;
    }
    [main.hidden, byId("login").hidden] = [true, false];
    byId("refusal").textContent = hasKey() ? "That key is wrong." : "It is kept until this tab closes.";
    byId("key").focus();
    showState("locked", "warn", []);
    return false;
  }
  [main.hidden, main.className] = [false, ""];
  showHealth(latest[0]);
  draw();
  return true;
}

async function follow() {
  byId("login").hidden = true;
  while (document.hidden || (await refresh())) {
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  event.target.reset();
  follow();
});
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
follow();
