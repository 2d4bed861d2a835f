// What the page asks the daemon, and when.

import {confirmAction} from "./actions.js";
import {get, storedToken, storeToken} from "./api.js";
import {showChart} from "./chart.js";
import {$} from "./dom.js";
import {moment} from "./format.js";
import {showRejects, showVerdicts} from "./history.js";
import * as whole from "./overview.js";
import {StoredPart} from "./parts.js";
import {showPeers, showSymbol} from "./symbol.js";

const POLL_MS = 1000;

let selected = new URLSearchParams(location.search).get("symbol") || null;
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
  $("#actions").inert = false;
  $("#login").hidden = true;
  $("#content").hidden = false;
  whole.showSummary(overview.status);
  show(false);
  if (pointsAtAdapt && overview.selected) pointAtAdapt();
  for (const part of [requests, chart, peers, verdicts, rejects]) part.refreshIfDue();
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
  whole.showHorizons(overview.status.horizons);
  whole.showSymbols(overview, selected, isStale);
  whole.showReplicas(overview.status.replicas, isStale);
  showSymbol(selected, overview, requests.content ?? [], isStale);
}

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
  $("#adapt").scrollIntoView({block: "center"});
}

function select(symbol) {
  selected = symbol;
  history.replaceState(null, "", `?${new URLSearchParams({symbol})}`);
  $("#adapt").classList.remove("pointed");
  for (const part of [requests, chart, peers]) part.reset();
  if ($("#own").checked) verdicts.reset();
  $("#actions").inert = true;  // they would still act on the symbol selected before
  refresh();
}

$("#symbols").onclick = ({target}) => {
  const name = target.closest("tr")?.querySelector("[data-key]");
  if (name) select(name.dataset.key);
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
    for (const part of [requests, chart, verdicts]) part.hurry();
    refresh({fresh: true});
  });
});
for (const control of ["#search", "#order", "#horizon"]) $(control).oninput = () => refresh();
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
addEventListener("resize", () => chart.content && showChart(chart.content));

// A hidden tab asks nothing, and nor does one that waits for a token.
async function poll() {
  try {
    if (!document.hidden && $("#login").hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}
document.addEventListener("visibilitychange", () => document.hidden || refresh());
poll();
