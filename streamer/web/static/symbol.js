// The parts of the page that speak of the selected symbol.

import {$, element, enable, facts, fill, note, table, tag, write} from "./dom.js";
import {count, counted, duration, f1, fixed, moment, outcomeOf} from "./format.js";
import {percent, price, shares, width, words} from "./format.js";
import {callTag, expectedMove, qualityTag, stateTags} from "./overview.js";

const CLASSES = ["down", "flat", "up"];
const PEERS = {micro_price: "micro-price", order_flow: "order-flow imbalance"};
const QUALITIES = {
  ok: "nothing is known to be amiss",
  odd_book: "the quotes are so far apart that the mid is no price",
  after_gap: "the feed has just had a gap",
  warming_up: "it has seen few outcomes of this symbol yet",
  trades_stopped: "trades no longer come, so it goes by the books alone",
};
const SIGNAL_TONES = {flowing: "well", stopped: "warning"};

export function showSymbol(name, {selected, lately, exclusions, status}, requests, isStale) {
  const horizon = $("#horizon").value;
  $("#selected").hidden = name === null;
  write("#name", name);
  fill("#state", selected ? stateTags(selected, isStale) : []);
  fill("#grounds", Object.entries(selected?.grounds ?? {}).map(groundItem));
  fill("#latest", selected?.prediction && horizon ? latestForecast(selected, horizon, isStale) : []);
  write("#lately", lately[horizon]);
  $("#plots").hidden = !selected || !horizon;
  showMoves(selected, status.horizons);
  fill("#own-signals", selected ? signalTags(selected.signals) : []);
  showAnswer(selected, requests.filter((request) => request.awaits_symbol));
  showButtons(isStale ? null : selected);
  facts("#facts", selected ? factsOf(selected) : []);
  fill("#exclusions", exclusions.map(exclusionItem));
  facts("#calls", selected ? callsOf(selected) : []);
  note("#calls-note", "Macro-F1 is from 0 to 100, and counts each class alike. "
    + `The naive rule is to ${status.naive}.`);
}

function groundItem([flag, ground]) {
  return element("li", {class: flag}, element("b", {}, `${words(flag)}: `), ground);
}

function latestForecast(symbol, horizon, isStale) {
  const latest = symbol.prediction;
  const when = isStale ? `at ${moment(latest.ts)} UTC` : `${duration(symbol.age_seconds)} ago`;
  const sigma = width(latest[`sigma_bps_${horizon}`]);
  const mid = price((latest.bid + latest.ask) / 2);
  return [
    element("b", {}, expectedMove(symbol, horizon)),
    ` ${sigma} expected in ${horizon}, from a mid of ${mid}, ${when}. Quality `,
    qualityTag(symbol),
    element("span", {class: "note"}, ` ${QUALITIES[latest.quality]}`),
  ];
}

function signalTags(signals) {
  const tags = Object.entries(signals).map(([name, state]) =>
    tag(SIGNAL_TONES[state] ?? "", `${name}: ${words(state)}`));
  const none = "None has come. Your own alpha or another venue's price can join the forecast.";
  return tags.length ? tags : [element("span", {class: "note"}, none)];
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

function factsOf(symbol) {
  const latest = symbol.prediction;
  const offsetMs = symbol.clock_offset_ms;
  return [
    ["Model", symbol.model],
    ["Serving for", symbol.model && duration(symbol.model_age_seconds)],
    ["Model before", symbol.models.at(-2)?.model],
    ["Automation held until (UTC)", symbol.held_until_ns && moment(symbol.held_until_ns)],
    ["Bid / ask", latest && `${price(latest.bid)} / ${price(latest.ask)}`],
    ["Latest event (UTC)", latest && moment(latest.ts)],
    ["Events / trades", `${count(symbol.events)} / ${count(symbol.trades)}`],
    ["From stamp to arrival", symbol.delay_seconds !== null && duration(symbol.delay_seconds)],
    ["Books stamped after trades by", offsetMs !== null && duration(offsetMs / 1e3)],
    ["Replica", symbol.owner ?? "none"],
    ["Partition", symbol.partition],
  ];
}

function callsOf(symbol) {
  const {prediction: latest, scores} = symbol;
  const f1s = ["served", "base", "naive"].map((name) => f1(scores[name]));
  return [
    ["Latest call", latest && callTag(symbol)],
    ["Chance of down / flat / up", latest && shares(CLASSES.map((name) => latest[`p_${name}`]))],
    ["It looks ahead by about", symbol.horizon_ms && duration(symbol.horizon_ms / 1e3)],
    ["Lately down / flat / up", scores.served && shares(Object.values(symbol.class_mix))],
    ["Macro-F1 served / base / naive", scores.served && f1s.join(" / ")],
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
    ["Width", "figure", (name) => width(symbol.prediction?.[`sigma_bps_${name}`])],
    ["Error ÷ width", "figure", (name) => fixed(symbol.widths[name]?.error_sigmas, 2)],
    ["R²", "figure", (name) => percent(score(name).r2)],
    ["R² base", "figure", (name) => percent(score(name, "base").r2)],
    ["Corr.", "figure", (name) => fixed(score(name).correlation, 2)],
    ["Slope", "figure", (name) => fixed(score(name).slope, 2)],
  ], symbol ? horizons : []);
  $("#signal-terms").hidden = !symbol || !horizons.length;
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
  const rules = "The micro-price weighs the best quotes by their sizes. Order-flow imbalance sums "
    + "their recent changes. The desk regression joins such signals. All are fitted on the past.";
  note("#peers-note", events ? `${basis} ${rules}` : "None yet.");
}
