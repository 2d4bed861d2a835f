// The parts of the page that speak of the whole daemon.

import {$, element, enable, facts, fill, note, table, tag, write} from "./dom.js";
import {basisPoints, count, counted, duration, f1, moment, percent, words} from "./format.js";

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

export function showHorizons(horizons) {
  const menu = $("#horizon");
  menu.hidden = !horizons.length;
  if ([...menu.options].map((option) => option.value).join() === horizons.join()) return;
  menu.replaceChildren(...horizons.map((name) => new Option(`${name} ahead`, name)));
  menu.value = horizons.includes("1s") ? "1s" : horizons[0];
}

// A symbol's state and flags. While the daemon does not answer, no state is known.
export function stateTags(symbol, isStale) {
  const reason = symbol.drop_reason?.replaceAll("_", " ");
  const flagTag = (flag) => (flag === "all_dropped" ? tag(flag, `all dropped: ${reason}`) : tag(flag));
  return [tag(isStale ? "unknown" : symbol.state), ...symbol.flags.map(flagTag)];
}

// The latest call. It has a colour only while it is current.
export function callTag({prediction, state}) {
  if (!prediction) return "–";
  return tag(state === "live" ? prediction.direction : "", prediction.direction);
}

// The latest expected move, which is greyed once it is no longer current.
export function expectedMove({prediction, state}, horizon) {
  const text = basisPoints(prediction?.[`expected_bps_${horizon}`]);
  return element("span", {class: state === "live" ? "" : "past"}, text);
}

export function showSymbols({status, matching, total}, selected, isStale) {
  const horizon = $("#horizon").value;
  const nameButton = ({symbol}) => element("button", {class: "link", "data-key": symbol}, symbol);
  const r2 = (forecaster) => (each) => percent(each.moves[horizon]?.[forecaster].r2);
  const moveColumns = [
    ["Expected", "figure", (each) => expectedMove(each, horizon)],
    ["R²", "figure", r2("served")],
    ["R² base", "figure", r2("base")],
  ];
  const columns = [
    ["Symbol", "name", nameButton],
    ["State", "", (each) => stateTags(each, isStale)],
    ["Call", "labelled", callTag],
    ...(horizon ? moveColumns : []),
    ["F1", "figure", (each) => f1(each.scores.served)],
    ["F1 base", "figure", (each) => f1(each.scores.base)],
    ["F1 naive", "figure", (each) => f1(each.scores.naive)],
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
  const scores = "Scores are recent, and start again when a symbol's model changes.";
  const text = `${part && `${part}${matches}. `}${scores} Naive: ${status.naive}.`;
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
