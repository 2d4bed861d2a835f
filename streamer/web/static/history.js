// The newest verdicts and rejects.

import {element, note, table, tag} from "./dom.js";
import {count, f1, moment, outcomeOf, words} from "./format.js";

export function showVerdicts(verdicts) {
  table("#verdicts", [
    ["Time (UTC)", "", (each) => moment(each.clock_ns)],
    ["Symbol", "name", (each) => each.symbol],
    ["Trigger", "labelled", (each) => words(each.trigger)],
    ["Outcome", "", (each) => tag(each.dry_run ? "" : each.outcome, outcomeOf(each))],
    ["Reason", "prose", (each) => each.reason],
    ["F1 candidate", "figure", (each) => f1(each.candidate)],
    ["F1 serving", "figure", (each) => f1(each.serving)],
  ], verdicts);
  note("#verdicts-note", verdicts.length ? "" : "None yet.");
}

export function showRejects(groups) {
  const place = ({topic, partition, offset}) =>
    (topic === null ? `row ${offset}` : `${topic}/${partition} at ${offset}`);
  const example = ({newest}) =>
    [`${newest.detail} (${place(newest)})`, element("code", {}, newest.value)];
  table("#rejects", [
    ["Reason", "", (each) => words(each.reason)],
    ["Symbol", "name", (each) => each.symbol ?? "unknown"],
    ["Count", "figure", (each) => count(each.count)],
    ["Newest (UTC)", "labelled", (each) => moment(each.newest.ts)],
    ["Example", "prose", example],
  ], groups);
  const total = groups.reduce((sum, group) => sum + group.count, 0);
  note("#rejects-note", total ? `Of the newest ${count(total)} in the store.` : "None.");
}
