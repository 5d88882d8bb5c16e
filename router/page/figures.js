// The row of figures, and the list of events.

import { byId, count, duration, make, meter, percent, plural, shape } from "./dom.js";

const SECONDS = 60;

function sparkline(values) {
  const top = Math.max(...values, Number.MIN_VALUE);
  const points = values.flatMap((value, index) =>
    value === null ? [] : [`${SECONDS - values.length + index},${1 - value / top}`],
  );
  const path = shape("path", { d: points.length ? `M${points.join("L")}h0` : "" });
  return shape("svg", { viewBox: `0 0 ${SECONDS - 1} 1`, preserveAspectRatio: "none" }, path);
}

function figure(name, value, note, picture) {
  const parts = [make("small", "", name), make("b", "", value), make("small", "", note)];
  parts[2].title = note;
  return make("div", "card figure", ...parts, picture);
}

function latency(name, values) {
  const [last, known] = [values.findLast((value) => value !== null), values.filter((value) => value !== null)];
  const note = known.length ? `at most ${duration(Math.max(...known))}` : "none in the last minute";
  return figure(name, known.length ? duration(last) : "–", note, sparkline(values));
}

function roundTrip(parts) {
  if (!parts) return figure("Round trip to experts", "–", "none in the last minute", meter([]));
  const total = parts[0] + parts[1] + parts[2];
  const shares = parts.map((part) => part / total);
  const note = `${percent(shares[0])} network, ${percent(shares[1])} queue`;
  return figure("Round trip to experts", duration(total), note, meter(shares, "parts"));
}

function balance(layers) {
  const known = layers.map((layer) => layer.balance).filter((value) => value !== null);
  if (!known.length) return figure("Balance", "–", "no tokens on expert nodes", meter([]));
  const mean = known.reduce((sum, value) => sum + value) / known.length;
  return figure("Balance", mean.toFixed(2), `worst layer ${Math.min(...known).toFixed(2)}`, meter([mean], "calm"));
}

function copies(status, layers) {
  const held = layers.flatMap((layer) => layer.holders).filter((holders) => holders.length).length;
  const pending = status.pending_copies ? `, ${count(status.pending_copies)} loading` : "";
  const picture = meter([held / Math.max(status.total_shards, 1)], "calm");
  const value = status.total_shards ? count(status.min_replicas) : "–";
  return figure("Fewest copies of a shard", value, plural(status.total_shards, "shard") + pending, picture);
}

function contexts(fetched, recomputed) {
  const total = (values) => count(values.reduce((sum, value) => sum + value, 0));
  return figure("Tokens fetched, last minute", total(fetched), `${total(recomputed)} computed again`, sparkline(fetched));
}

// Most clusters have no expert cache, so this figure shows only while one is in use.
function expertCache(rates) {
  const known = rates.filter((rate) => rate !== null);
  if (!known.length) return [];
  return [figure("Expert cache hit rate", percent(known.at(-1)), `at least ${percent(Math.min(...known))}`, sparkline(rates))];
}

export function showFigures(status, { history, layers }) {
  const series = (name) => history.slice(-SECONDS).map((moment) => moment[name]);
  const [tokens, generated] = [series("tokens_per_second"), series("generated_per_second")];
  const note = `${count(generated.at(-1) ?? 0)} generated here`;
  byId("figures").replaceChildren(
    figure("Tokens per second", count(tokens.at(-1) ?? 0), note, sparkline(tokens)),
    latency("Time to first token", series("first_token_seconds")),
    latency("Time between tokens", series("inter_token_seconds")),
    roundTrip(series("dispatch_seconds").findLast(Boolean)),
    contexts(series("fetched_tokens"), series("recomputed_tokens")),
    ...expertCache(series("expert_cache_hit_rate")),
    balance(layers),
    copies(status, layers),
  );
}

function tell({ kind, gained, dropped }) {
  const moves = [gained && `took ${plural(gained, "shard")}`, dropped && `gave up ${plural(dropped, "shard")}`];
  const carrying = (shards) => (shards ? ` with ${plural(shards, "shard")}` : "");
  const told = {
    joined: [`joined${carrying(gained)}`, "good"],
    draining: ["is draining", "warn"],
    left: ["has gone", ""],
    lost: [`was lost${carrying(dropped)}`, "bad"],
    moved: [moves.filter(Boolean).join(", "), ""],
    elected: ["is the controller", ""],
    etcd_lost: ["etcd does not answer", "bad"],
    etcd_back: ["etcd is back", "good"],
  };
  return told[kind] ?? [kind, ""];
}

export function showEvents(events) {
  const item = (event) => {
    const [text, mood] = tell(event);
    const time = make("time", "", new Date(1000 * event.time).toLocaleTimeString([], { hourCycle: "h23" }));
    return make("li", "", time, make("span", "", `${event.node} `, make("span", mood, text)));
  };
  byId("events").replaceChildren(...events.map(item));
}
