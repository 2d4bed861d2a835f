// The operator's actions. Each is confirmed first, and sends what the confirmation showed.

import {post} from "./api.js";
import {$, enable, write} from "./dom.js";
import {moment} from "./format.js";

// Each gives its button's label, the question, what will happen, and the request.
const ACTIONS = {
  adapt: ({selected: {symbol, model}}) => ({
    label: "Adapt",
    question: `Adapt ${symbol} now?`,
    consequence: `A fresh adapter is trained. It replaces ${model} only if the gate finds it `
      + "better. The base returns if it beats both. If the model changes first, nothing is done.",
    path: "v1/adaptations",
    body: () => ({symbols: [symbol], expected_model: model}),
  }),

  rollback: ({selected: {symbol, model, models}}) => ({
    label: "Roll back",
    question: `Roll ${symbol} back?`,
    consequence: `${models.at(-2).model} will serve in place of ${model}, and automation will `
      + "leave the symbol alone for a while. If the model changes first, nothing is done.",
    path: "v1/rollbacks",
    body: () => ({symbol, expected_model: model, to_model: models.at(-2).model}),
  }),

  pin: ({selected: {symbol, model, pinned}}) => ({
    label: pinned ? "Unpin" : "Pin",
    question: `${pinned ? "Unpin" : "Pin"} ${symbol}?`,
    consequence: pinned
      ? "Its model may change again, by itself or on request."
      : `It keeps its model, now ${model}, even against Adapt and Roll back, until it is unpinned.`,
    path: "v1/pins",
    body: () => ({symbol, pinned: !pinned, expected_model: model}),
  }),

  pause: ({status: {paused}}) => ({
    label: paused ? "Resume" : "Pause",
    question: `${paused ? "Resume" : "Pause"} adaptation?`,
    consequence: paused
      ? "Models will change by themselves again, on every replica."
      : "No model will change by itself, on any replica, and a poor adapter will not be withdrawn. "
        + "Predictions go on, and Adapt and Roll back still work.",
    path: "v1/pause",
    body: () => ({paused: !paused}),
  }),

  exclude: ({selected: {symbol}}) => ({
    label: "Exclude",
    question: `Exclude a stretch of ${symbol}?`,
    consequence: "Its events between these times are left out of training and scores, and its "
      + "recent scores start again. The model that serves stays. This can be taken back.",
    needsStretch: true,
    path: "v1/exclusions",
    body: () => ({
      symbol,
      first_ns: enteredNs("#first"),
      last_ns: enteredNs("#last"),
      force: $("#force").checked,
    }),
  }),

  include: ({selected: {symbol}}, button) => {
    const [first, last] = button.dataset.key.split(" ");
    return {
      label: "Take back",
      question: `Take this exclusion of ${symbol} back?`,
      consequence: `Its events from ${moment(Number(first))} to ${moment(Number(last))} UTC will `
        + "count in training and scores again.",
      path: "v1/exclusions",
      body: () => ({symbol, first_ns: first, last_ns: last, excluded: false}),
    };
  },

  forget: ({selected: {symbol}}) => ({
    label: "Forget",
    question: `Forget ${symbol}?`,
    consequence: "Its window, scores, adapters and pin are dropped for good, and it leaves this "
      + "page. Its stored rows stay. If it gets events again, it starts on the base.",
    path: "v1/forget",
    body: () => ({symbols: [symbol]}),
  }),
};

// As text, since a number of JavaScript cannot hold every time in nanoseconds.
const enteredNs = (input) => String(BigInt($(input).valueAsNumber) * 1_000_000n);

export function confirmAction(button, overview, onDone) {
  const action = ACTIONS[button.dataset.action](overview, button);
  write("#question", action.question);
  write("#consequence", action.consequence);
  write("#confirm", action.label);
  write("#refusal", "");
  enable("#confirm", true);
  $("#stretch").hidden = !action.needsStretch;
  $("#stretch").disabled = !action.needsStretch;
  const latestNs = overview.selected?.prediction?.ts ?? overview.status.clock_ns;
  $("#first").value = "";
  $("#force").checked = false;
  $("#last").valueAsNumber = 1000 * Math.ceil(latestNs / 1e9);
  $("#cancel").onclick = () => $("#confirmation").close();
  $("#confirmation form").onsubmit = (event) => {
    event.preventDefault();
    if ($("#confirm").ariaDisabled !== "true") send(action, onDone);
  };
  $("#confirmation").showModal();
}

async function send({path, body}, onDone) {
  enable("#confirm", false);
  try {
    await post(path, body());
    $("#confirmation").close();
  } catch (error) {
    const unanswered = "No answer came. Close this to see whether the request arrived.";
    write("#refusal", error.fromDaemon ? `Refused: ${error.message}.` : unanswered);
    enable("#confirm", true);
  }
  onDone();
}
