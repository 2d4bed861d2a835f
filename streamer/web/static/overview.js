// The parts of the page that speak of the whole daemon.

import {$, element, enable, facts, fill, note, table, tag, write} from "./dom.js";
import {basisPoints, count, counted, duration, f1, moment} from "./format.js";
import {percent, width, words} from "./format.js";

export function showBanner(severity, sentence, details = []) {
  $("#banner").className = severity;
  write("#summary", sentence);
  fill("#problems", details);
  document.title = `${["critical", "warning"].includes(severity) ? "(!) " : ""}lob-streamer`;
}

export function showSummary({summary, problems}) {
  const worst = problems.find((each) => each.severity !== "notice");
  const details = problems.map(({severity, text, detail}) =>
    element("li", {}, tag(severity), ` ${text}. `, element("span", {class: "note"}, detail)));
  showBanner(worst?.severity ?? "well", summary, details);
}

export function showTotals({status, events}, isStale) {
  const owned = status.partitions.filter((partition) => partition.owner);
  const dueSeconds = (status.next_adaptation_ns - status.clock_ns) / 1e9;
  const due = status.next_adaptation_ns ? `in ${duration(dueSeconds)}` : "off";
  const lag = owned.reduce((sum, partition) => sum + (partition.lag ?? 0), 0);
  facts("#totals", [
    ["Clock (UTC)", moment(status.clock_ns)],
    ["Events", count(events)],
    ["Lag (messages)", status.connected && !isStale ? count(lag) : "unknown"],
    ["Base", status.base],
    ["Next adaptation", status.paused ? "paused" : due],
  ]);
  $("#pause").hidden = false;
  write("#pause", status.paused ? "Resume" : "Pause");
  enable("#pause", !isStale);
}

// A button for each state and flag that some symbol has, and for the chosen one even if none has.
export function showCounts(counts, chosen) {
  const shown = Object.entries(counts).filter(([name, number]) => number || name === chosen);
  fill("#counts", shown.map(([name, number]) => element(
    "button",
    {class: `tag ${name}`, "data-key": name, "aria-pressed": name === chosen},
    `${count(number)} ${words(name)}`,
  )));
}

export function showHorizons(horizons, wanted) {
  const menu = $("#horizon");
  menu.hidden = !horizons.length;
  if ([...menu.options].map((option) => option.value).join() === horizons.join()) return;
  menu.replaceChildren(...horizons.map((name) => new Option(`${name} ahead`, name)));
  menu.value = [wanted, "1s", horizons[0]].find((name) => horizons.includes(name));
}

// A symbol's state and flags. While the daemon does not answer, no state is known.
export function stateTags(symbol, isStale) {
  const flagTag = (flag) => {
    const made = tag(flag);
    made.title = symbol.grounds[flag];
    if (flag === "all_dropped") made.append(`: ${words(symbol.drop_reason)}`);
    if (flag === "late") made.append(` by ${duration(symbol.delay_seconds)}`);
    return made;
  };
  return [tag(isStale ? "unknown" : symbol.state), ...symbol.flags.map(flagTag)];
}

const isCurrent = ({state, flags}) => state === "live" && !flags.includes("late");

// The latest call. It has a colour only while it is current.
export function callTag(symbol) {
  const call = symbol.prediction?.direction;
  return call ? tag(isCurrent(symbol) ? call : "", call) : "–";
}

// The latest expected move, which is greyed once it is no longer current.
export function expectedMove(symbol, horizon) {
  const text = basisPoints(symbol.prediction?.[`expected_bps_${horizon}`]);
  return element("span", {class: isCurrent(symbol) ? "" : "past"}, text);
}

export function qualityTag({prediction}) {
  if (!prediction) return "–";
  return tag(prediction.quality === "ok" ? "" : "warning", words(prediction.quality));
}

export function showSymbols({status, matching, total}, selected, isStale) {
  const horizon = $("#horizon").value;
  // The table is one stop for the Tab key, and the arrow keys move within it.
  const names = status.symbols.map((each) => each.symbol);
  const focused = $("#symbols :focus")?.dataset.key;
  const stop = [focused, selected, names[0]].find((name) => names.includes(name));
  const nameButton = ({symbol}) => element(
    "button", {class: "link", "data-key": symbol, tabindex: symbol === stop ? 0 : -1}, symbol);
  const age = ({age_seconds: seconds}) => (seconds === null || isStale ? "–" : duration(seconds));
  const r2 = (forecaster) => (each) => percent(each.moves[horizon]?.[forecaster].r2);
  const moveColumns = [
    [`Expected in ${horizon}`, "figure", (each) => expectedMove(each, horizon)],
    ["Width", "figure", (each) => width(each.prediction?.[`sigma_bps_${horizon}`])],
    ["R²", "figure", r2("served")],
    ["R² base", "figure", r2("base")],
  ];
  const columns = [
    ["Symbol", "name", nameButton],
    ["State", "", (each) => stateTags(each, isStale)],
    ...(horizon ? moveColumns : [["Call", "labelled", callTag]]),
    ["Age", "figure", age],
    ["Quality", "labelled", qualityTag],
    ["F1", "figure", (each) => f1(each.scores.served)],
    ["F1 base", "figure", (each) => f1(each.scores.base)],
    ["Model", "wide", (each) => each.model || "–"],
  ];
  if (status.replicas.length > 1) {
    columns.push(["Replica", "labelled", (each) => each.owner ?? "none"]);
  }
  const marked = ({symbol}) => ({"aria-current": symbol === selected});
  table("#symbols", columns, status.symbols, marked);

  const shown = status.symbols.length;
  const part = shown < total ? `Showing ${count(shown)} of ${counted(total, "symbol")}` : "";
  const matches = shown < matching && matching < total ? `; ${count(matching)} match` : "";
  const terms = "Age is that of the latest forecast. The other terms are explained below.";
  const text = `${part && `${part}${matches}. `}${terms}`;
  note("#shown", total ? text : "No book has arrived yet.");
}

export function showRequests(requests) {
  const symbols = ({first_symbols: names, symbols}) =>
    names.join(", ") + (symbols > names.length ? ` and ${count(symbols - names.length)} more` : "");
  table("#requests", [
    ["Request", "", (each) => each.action + (each.dry_run ? " (dry run)" : "")],
    ["By", "labelled", (each) => words(each.trigger)],
    ["Symbols", "prose", symbols],
    ["State", "", (each) => tag(each.state)],
    ["Answered", "figure", (each) => `${count(each.answered)} of ${count(each.symbols)}`],
    ["Age", "figure", (each) => duration(each.age_seconds)],
  ], requests);
  note("#requests-note", requests.length ? "" : "None is open.");
}

export function showReplicas(replicas, isStale) {
  table("#replicas", [
    ["Replica", "name", (each) => each.name + (each.is_answering ? " (this page)" : "")],
    ["State", "", (each) => tag(isStale ? "unknown" : each.state)],
    ["Partitions", "prose", (each) => each.partitions.join(", ") || "none"],
    ["Symbols", "figure", (each) => count(each.symbols)],
    ["Heard (UTC)", "figure", (each) => moment(each.heard_ns)],
  ], replicas);
}
