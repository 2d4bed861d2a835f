// The newest verdicts and rejects.

import {element, note, table, tag} from "./dom.js";
import {count, fixed, moment, outcomeOf, words} from "./format.js";

const LONG_MESSAGE = 400;  // characters, beyond which an example is folded away

export function showVerdicts(verdicts) {
  const gain = ({gain, standard_error: error}) =>
    (gain === null ? "–" : `${fixed(gain, 4)} ± ${fixed(error, 4)}`);
  table("#verdicts", [
    ["Time (UTC)", "", (each) => moment(each.clock_ns)],
    ["Symbol", "name", (each) => each.symbol],
    ["Trigger", "labelled", (each) => words(each.trigger)],
    ["Outcome", "", (each) => tag(each.dry_run ? "" : each.outcome, outcomeOf(each))],
    ["Reason", "prose", (each) => each.reason],
    ["Gain in loss", "figure", gain],
  ], verdicts);
  const terms = "The gain is the serving model's loss less the candidate's, with its standard error, "
    + "on events that neither has trained on. The loss covers the moves and the classes.";
  note("#verdicts-note", verdicts.length ? terms : "None yet.");
}

export function showRejects(groups) {
  const symbols = ({symbols, more_symbols: more}) =>
    (symbols.join(", ") || "unknown") + (more ? ` and ${count(more)} more` : "");
  table("#rejects", [
    ["Reason", "", (each) => words(each.reason)],
    ["Lately of", "name", symbols],
    ["Count", "figure", (each) => count(each.count)],
    ["Newest (UTC)", "labelled", (each) => moment(each.newest?.ts)],
    ["Example", "prose", (each) => (each.newest ? example(each.newest) : "None is in the store.")],
  ], groups);
  note("#rejects-note", groups.length ? "Counted since the store began." : "None.");
}

function example({detail, topic, partition, offset, value, near_fault: near}) {
  const place = topic === null ? `row ${offset}` : `${topic}/${partition} at ${offset}`;
  const cause = `${detail} (${place})`;
  const whole = element("code", {}, value);
  if (value.length <= LONG_MESSAGE) return [cause, whole];
  const summary = element("summary", {}, `The message, ${count(value.length)} characters`);
  return [cause, element("code", {}, near && `…${near}…`), element("details", {}, summary, whole)];
}
