// What the page asks the daemon, and when.

import {confirmAction} from "./actions.js";
import {get, storedToken, storeToken} from "./api.js";
import {showChart} from "./chart.js";
import {$} from "./dom.js";
import {showForecast} from "./forecast.js";
import {moment} from "./format.js";
import {showRejects, showVerdicts} from "./history.js";
import * as whole from "./overview.js";
import {StoredPart} from "./parts.js";
import {showPeers, showSymbol} from "./symbol.js";

const POLL_MS = 1000;
const PANEL_PIXELS = 300;  // of the panel must be on the screen, or a choice scrolls to it

const linked = new URLSearchParams(location.search);  // what a reload or a link keeps
let selected = linked.get("symbol") || null;
let only = null;  // the state or flag to which the table is narrowed
let pointsAtAdapt = location.hash === "#adapt";
let overview = null;
let heardMs = null;
let newestAsk = 0;
let shownProgress = "";  // of the open requests

const ofSelected = (path) => () => (overview.selected ? get(path, {symbol: selected}) : null);
const loadVerdicts = () => get("v1/verdicts", {
  symbol: $("#own").checked ? selected : null,
  skipped: $("#skipped").checked,
  limit: 50,
});
const loadRequests = () => get("v1/requests", {symbol: selected});
const loadForecasts = () => {
  const horizon = $("#horizon").value;
  return overview.selected && horizon ? get("v1/forecasts", {symbol: selected, horizon}) : null;
};
const forecast = new StoredPart("forecast", POLL_MS, loadForecasts, showForecast);
const chart = new StoredPart("chart", 5000, ofSelected("v1/scores"), showChart);
const peers = new StoredPart("peers", 30_000, ofSelected("v1/peers"), showPeers);
const verdicts = new StoredPart("verdicts", 5000, loadVerdicts, showVerdicts);
const requests = new StoredPart("requests", POLL_MS / 4, loadRequests, showRequests);
const rejects = new StoredPart("rejects", 3000, () => get("v1/rejects"), showRejects);

async function refresh(options = {}) {
  const ask = ++newestAsk;
  const query = {symbol: selected, search: $("#search").value.trim(), order: $("#order").value};
  const [{value, reason: error}] = await Promise.allSettled([
    get("v1/overview", {...query, only, ...options}),
  ]);
  if (ask !== newestAsk) return;
  if (error) return showFailure(error);

  const decided = (each) => each?.selected?.verdict?.decided_ns;
  if (decided(value) !== decided(overview)) verdicts.hurry();
  if (value.status.summary !== overview?.status.summary) rejects.hurry();
  overview = value;
  heardMs = Date.now();
  selected ??= overview.selected?.symbol ?? null;
  $("#login").hidden = true;
  $("#content").hidden = false;
  whole.showSummary(overview.status);
  show(false);
  if (pointsAtAdapt && overview.selected) pointAtAdapt();
  for (const part of [forecast, requests, chart, peers, verdicts, rejects]) part.refreshIfDue();
}

function showRequests(open) {
  const progress = open.map((request) => `${request.id} ${request.answered}`).join();
  if (progress !== shownProgress) verdicts.hurry();
  shownProgress = progress;
  whole.showRequests(open);
  showSymbol(selected, overview, open, document.body.classList.contains("stale"));
}

function show(isStale) {
  document.body.classList.toggle("stale", isStale);
  whole.showTotals(overview, isStale);
  whole.showCounts(isStale ? {} : overview.status.counts, only);
  whole.showHorizons(overview.status.horizons, linked.get("horizon"));
  whole.showSymbols(overview, selected, isStale);
  whole.showReplicas(overview.status.replicas, isStale);
  showSymbol(selected, overview, requests.content ?? [], isStale);
}

const redraw = () => show(document.body.classList.contains("stale"));

function showFailure(error) {
  if (overview) show(true);
  if (error.status === 401) {
    const asking = "This daemon asks for its token. It is kept for this tab only.";
    const refused = `That token was refused: ${error.message}.`;
    whole.showBanner(storedToken() ? "critical" : "notice", storedToken() ? refused : asking);
    $("#login").hidden = false;
    $("#content").hidden = true;
    return;
  }
  const cause = error.fromDaemon ? `cannot be read: ${error.message}` : "does not answer";
  const age = heardMs ? ` What you see is from ${moment(heardMs * 1e6)} UTC.` : "";
  whole.showBanner("critical", `The daemon ${cause}.${age}`);
}

// The button gets no focus, so that a stray key cannot press it.
function pointAtAdapt() {
  pointsAtAdapt = false;
  $("#adapt").classList.add("pointed");
  // The charts above it come later, and would push it off the screen. The user's first move wins.
  const layout = new ResizeObserver(() => $("#adapt").scrollIntoView({block: "center"}));
  layout.observe(document.body);
  for (const move of ["wheel", "pointerdown", "keydown"]) {
    addEventListener(move, () => layout.disconnect(), {once: true});
  }
}

function remember(name, value) {
  linked.set(name, value);
  history.replaceState(null, "", `?${linked}`);
}

// `row` is the symbol's status as the table has it. The panel shows that until the daemon answers,
// and never anything of the symbol before.
function select(row) {
  selected = row.symbol;
  remember("symbol", selected);
  overview = {...overview, selected: row, lately: {}, exclusions: []};
  $("#adapt").classList.remove("pointed");
  for (const part of [forecast, requests, chart, peers]) part.reset();
  if ($("#own").checked) verdicts.reset();
  redraw();
  $("#name").focus({preventScroll: true});
  const {top} = $("#panel").getBoundingClientRect();
  if (top > innerHeight - PANEL_PIXELS) $("#panel").scrollIntoView();
  refresh();
}

// Select the symbol that has the name searched for, or else the only one that matches.
async function selectMatch() {
  const search = $("#search").value.trim();
  const found = await get("v1/overview", {search, only}).catch(() => null);
  const first = found?.status.symbols[0];
  if (!first) return;
  if (found.matching === 1 || first.symbol.toLowerCase() === search.toLowerCase()) select(first);
}

$("#symbols").onclick = ({target}) => {
  const name = target.closest("tr")?.querySelector("[data-key]")?.dataset.key;
  const row = overview.status.symbols.find((each) => each.symbol === name);
  if (row) select(row);
};
$("#symbols").onkeydown = (event) => {
  const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
  if (!step) return;
  event.preventDefault();
  const names = [...$("#symbols").querySelectorAll("[data-key]")];
  names[names.indexOf(event.target) + step]?.focus();
  redraw();
};
$("#counts").onclick = ({target}) => {
  if (!target.dataset.key) return;
  only = only === target.dataset.key ? null : target.dataset.key;
  refresh();
};
document.addEventListener("click", ({target}) => {
  if (!target.dataset.action || target.ariaDisabled === "true") return;
  if (document.body.classList.contains("stale")) return;
  $("#adapt").classList.remove("pointed");
  confirmAction(target, overview, () => {
    for (const part of [forecast, requests, chart, verdicts]) part.hurry();
    refresh({fresh: true});
  });
});
for (const control of ["#search", "#order"]) $(control).oninput = () => refresh();
$("#search").onkeydown = ({key}) => {
  if (key === "Enter") selectMatch();
};
$("#horizon").oninput = () => {
  remember("horizon", $("#horizon").value);
  forecast.reset();
  redraw();
  refresh();
};
for (const control of ["#own", "#skipped"]) {
  $(control).onchange = () => {
    verdicts.reset();
    verdicts.refreshIfDue();
  };
}
$("#login").onsubmit = (event) => {
  event.preventDefault();
  storeToken($("#token").value.trim());
  $("#token").value = "";
  refresh();
};
addEventListener("resize", () => {
  for (const part of [forecast, chart]) if (part.content) part.show(part.content);
});

// A hidden tab asks nothing. One that waits for a token goes on, as the daemon may drop the need.
async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}
document.addEventListener("visibilitychange", () => document.hidden || refresh());
poll();
