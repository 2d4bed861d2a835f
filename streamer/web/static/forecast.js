// The selected symbol's newest forecasts beside what then happened, as two plots on one time axis.
//
// The forecast is drawn as a move and not as a price. As a price it would hug the mid, and look
// right even if it knew nothing.

import {$, element, fill, note} from "./dom.js";
import {basisPoints, count, counted, moment, percent, price} from "./format.js";

const MID = {top: 24, bottom: 112};
const MOVE = {top: 150, bottom: 318};
const SHOWN_SHARE = 0.98;  // of the moves fit the scale, so that one wild move flattens nothing

export function showForecast(trace) {
  const forecasts = trace.forecasts.filter((each) => each.expected_bps !== null);
  if (forecasts.length < 2) {
    fill("#forecast", []);
    note("#forecast-note", "The chart begins once a few forecasts have been stored.");
    return;
  }
  const time = timeScale(forecasts);
  fill("#forecast", [
    ...timeAxis(time),
    ...midPlot(forecasts, time),
    ...movePlot(forecasts, time, trace.horizon),
  ]);
  note("#forecast-note", tally(trace, forecasts.length));
}

function tally({matured, within_band: within, moved, right_way: right}, drawn) {
  if (!matured) return "No forecast in this stretch has a scored outcome yet.";
  const way = moved
    ? `The mid moved after ${count(moved)}, and the forecast had the sign right for `
      + `${percent(right / moved, 0)} of those.`
    : "The mid moved after none of them.";
  return `This stretch has ${counted(matured, "forecast")} with a known outcome, and `
    + `${percent(within / matured, 0)} ended inside the band. ${way} `
    + `The chart draws ${count(drawn)}.`;
}

function timeScale(forecasts) {
  const longest = Math.max(...forecasts.map((each) => price(each.mid).length));
  const [left, right] = [Math.max(12 + 7 * longest, 48), $("#forecast").clientWidth - 8];
  const [first, last] = [forecasts[0].ts, forecasts.at(-1).ts];
  const x = (ts) => left + (right - left) * (ts - first) / (last - first || 1);
  return {left, right, first, last, x};
}

const scale = ({top, bottom}, low, high) => (value) =>
  bottom - (bottom - top) * (Math.min(Math.max(value, low), high) - low) / (high - low);
const label = (x, y, anchor, text) => element("text", {x, y, "text-anchor": anchor}, text);
const heading = ({top}, text) => element("text", {class: "heading", x: 0, y: top - 12}, text);

function timeAxis({left, right, first, last}) {
  const y = MOVE.bottom + 20;
  return [
    label(left, y, "start", moment(first).slice(11)),
    label(right, y, "end", `${moment(last).slice(11)} UTC`),
  ];
}

function gridLine({left, right}, y, text, kind = "") {
  return [
    element("path", {class: kind, d: `M${left} ${y}H${right}`}),
    label(left - 6, y + 4, "end", text),
  ];
}

// The forecasts in unbroken runs, so that no line crosses a gap.
function runsOf(forecasts) {
  const runs = new Map(forecasts.map((each) => [each.run, []]));
  for (const each of forecasts) runs.get(each.run).push(each);
  return [...runs.values()];
}

function midPlot(forecasts, time) {
  const mids = forecasts.map((each) => each.mid);
  const [low, high] = [Math.min(...mids), Math.max(...mids)];
  const y = low < high ? scale(MID, low, high) : () => (MID.top + MID.bottom) / 2;
  const steps = (run) => `M${time.x(run[0].ts)} ${y(run[0].mid)}`
    + run.map((each) => `H${time.x(each.ts)}V${y(each.mid)}`).join("");
  return [
    heading(MID, "Mid: halfway between the best bid and ask"),
    ...[...new Set([low, high])].flatMap((value) => gridLine(time, y(value), price(value))),
    element("path", {class: "mid", d: runsOf(forecasts).map(steps).join("")}),
  ];
}

function movePlot(forecasts, time, horizon) {
  const reach = reachOf(forecasts);
  const y = scale(MOVE, -reach, reach);
  const edge = (run, sigmas) => run.map((each) =>
    `${time.x(each.ts)} ${y(each.expected_bps + sigmas * each.sigma_bps)}`);
  const band = (run) => `M${[...edge(run, 1), ...edge(run, -1).reverse()].join("L")}Z`;
  const line = (run) => `M${edge(run, 0).join("L")}`;
  const dot = (each) => element("circle", {
    class: Math.abs(each.move_bps) > reach ? "outcome beyond" : "outcome",
    cx: time.x(each.ts),
    cy: y(each.move_bps),
    r: time.right < 600 ? 1.5 : 2.2,
  }, element("title", {}, describe(each)));
  const runs = runsOf(forecasts);
  return [
    heading(MOVE, `Move of the mid over the next ${horizon}, in bp`),
    ...gridLine(time, y(reach), `+${reach}`),
    ...gridLine(time, y(-reach), `-${reach}`),
    element("path", {class: "band", d: runs.map(band).join("")}),
    ...gridLine(time, y(0), "0", "zero"),
    element("path", {class: "expected", d: runs.map(line).join("")}),
    ...forecasts.filter((each) => each.move_bps !== null).map(dot),
  ];
}

// How far the scale of moves reaches on each side of zero, rounded up to two digits.
function reachOf(forecasts) {
  const size = (each) =>
    Math.max(Math.abs(each.move_bps), Math.abs(each.expected_bps) + each.sigma_bps);
  const sizes = forecasts.map(size).sort((one, other) => one - other);
  const reach = sizes[Math.floor(SHOWN_SHARE * (sizes.length - 1))] || 1;
  const step = 10 ** (Math.floor(Math.log10(reach)) - 1);
  return Number((step * Math.ceil(reach / step)).toPrecision(2));
}

function describe({ts, expected_bps: expected, move_bps: move}) {
  return `${moment(ts)}: expected ${basisPoints(expected)}, moved ${basisPoints(move)}`;
}
