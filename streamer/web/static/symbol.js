// The parts of the page that speak of the selected symbol.

import {$, element, enable, facts, fill, note, table, write} from "./dom.js";
import {count, counted, duration, fixed, moment} from "./format.js";
import {outcomeOf, percent, shares, words} from "./format.js";
import {callTag, expectedMove, stateTags} from "./overview.js";

const CLASSES = ["down", "flat", "up"];
const PEERS = {micro_price: "micro-price", order_flow: "order-flow imbalance"};

export function showSymbol(name, {selected, exclusions, status}, requests, isStale) {
  $("#selected").hidden = name === null;
  write("#name", name);
  showAnswer(selected, requests.filter((request) => request.awaits_symbol));
  showButtons(isStale ? null : selected);
  facts("#facts", selected ? factsOf(selected, isStale) : []);
  fill("#exclusions", exclusions.map(exclusionItem));
  showMoves(selected, status.horizons);
}

// What the daemon says, not what this tab has asked, so it is the same in every tab.
function showAnswer(symbol, [request]) {
  const verdict = symbol?.verdict;
  let text = symbol ? "" : "No symbol has this name.";
  if (request) {
    text = `A request to ${request.action} is ${request.state} (${words(request.trigger)}).`;
  } else if (verdict) {
    const when = `${moment(verdict.clock_ns)}, ${words(verdict.trigger)}`;
    text = `Last verdict (${when}): ${outcomeOf(verdict)}. ${verdict.reason}`;
  }
  write("#answer", text);
  $("#answer").className = request ? "running" : verdict?.outcome ?? "";
}

function showButtons(symbol) {
  const hasModel = Boolean(symbol?.model);
  const mayChange = hasModel && !symbol.pinned;
  enable("#adapt", mayChange);
  enable("#rollback", mayChange && symbol.models.length > 1);
  enable("#pin", hasModel);
  enable("#exclude", hasModel);
  enable("#forget", Boolean(symbol));
  write("#pin", symbol?.pinned ? "Unpin" : "Pin");
}

function factsOf(symbol, isStale) {
  const latest = symbol.prediction;
  const prices = latest && [latest.bid, latest.ask].map((price) => Number(price.toPrecision(12)));
  const offsetMs = symbol.clock_offset_ms;
  return [
    ["State", element("span", {class: "row"}, ...stateTags(symbol, isStale))],
    ["Replica", symbol.owner ?? "none"],
    ["Latest call", latest && callTag(symbol)],
    ["Down / flat / up", latest && shares(CLASSES.map((name) => latest[`p_${name}`]))],
    ["Bid / ask", prices?.join(" / ")],
    ["Latest event (UTC)", latest && moment(latest.ts)],
    ["Model", symbol.model],
    ["Serving for", symbol.model && duration(symbol.model_age_seconds)],
    ["Model before", symbol.models.at(-2)?.model],
    ["Automation held until (UTC)", symbol.held_until_ns && moment(symbol.held_until_ns)],
    ["Events / trades", `${count(symbol.events)} / ${count(symbol.trades)}`],
    ["Books stamped after trades by", offsetMs != null && duration(offsetMs / 1e3)],
    ["A label takes", symbol.horizon_ms && duration(symbol.horizon_ms / 1e3)],
    ["Labels down / flat / up", symbol.scores.served && shares(Object.values(symbol.class_mix))],
    ["Partition", symbol.partition],
  ];
}

function exclusionItem({first_ns: first, last_ns: last}) {
  const undo = element("button", {
    "data-action": "include",
    "data-key": `${first} ${last}`,
  }, "Take back");
  const text = `Excluded from ${moment(Number(first))} to ${moment(Number(last))} `;
  return element("li", {}, text, undo);
}

function showMoves(symbol, horizons) {
  const score = (horizon, forecaster = "served") => symbol.moves[horizon]?.[forecaster] ?? {};
  table("#signal", [
    ["Horizon", "", (name) => name],
    ["Expected", "figure", (name) => expectedMove(symbol, name)],
    ["Width", "figure", (name) => fixed(symbol.prediction?.[`sigma_bps_${name}`], 3)],
    ["Error ÷ width", "figure", (name) => fixed(symbol.widths[name]?.error_sigmas, 2)],
    ["R²", "figure", (name) => percent(score(name).r2)],
    ["R² base", "figure", (name) => percent(score(name, "base").r2)],
    ["Corr.", "figure", (name) => fixed(score(name).correlation, 2)],
    ["Slope", "figure", (name) => fixed(score(name).slope, 2)],
  ], symbol ? horizons : []);
  if (!horizons.length) {
    note("#signal-note", "This base forecasts no move. The packaged one does.");
  } else if (symbol?.model) {
    const basis = `It has had ${counted(symbol.recent_labels, "label")}; the newest count most.`;
    note("#signal-note", `Live scores, F1 too, are of ${symbol.model} alone. ${basis}`);
  } else {
    note("#signal-note", "");
  }
}

export function showPeers({events, r2}) {
  const horizons = Object.keys(r2.served ?? {});
  table("#peers", [
    ["Forecaster", "wide", (name) => PEERS[name] ?? words(name)],
    ...horizons.map((horizon) => [horizon, "figure", (name) => percent(r2[name][horizon])]),
  ], events && horizons.length ? Object.keys(r2) : []);
  const basis = `On the newest ${counted(events, "stored event")}, whichever model served them.`;
  note("#peers-note", events ? `${basis} The others are fitted on the past only.` : "None yet.");
}
