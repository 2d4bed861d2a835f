// The selected symbol's macro-F1 over time.

import {$, element, fill, note} from "./dom.js";
import {count, moment} from "./format.js";

const FORECASTERS = ["naive", "base", "served"];  // the last is drawn on top
const GRID = 10;  // points of F1 between two lines

export function showChart(points) {
  if (!points.length) {
    fill("#chart", []);
    note("#chart-note", "The first point comes after a thousand scored events.");
    return;
  }
  const scale = scaleFor(points);
  const lines = FORECASTERS.flatMap((name) => series(points, name, scale));
  fill("#chart", [...axes(points, scale), ...changesOfModel(points, scale), ...lines]);
  const most = Math.max(...points.map((point) => point.events));
  const size = `A point is up to ${count(most)} scored events of one model.`;
  note("#chart-note", `${size} Dashes mark changes of model.`);
}

function scaleFor(points) {
  const values = points.flatMap((point) => FORECASTERS.map((name) => 100 * point[name]));
  const low = GRID * Math.floor(Math.min(...values) / GRID);
  const high = Math.max(GRID * Math.ceil(Math.max(...values) / GRID), low + GRID);
  const box = {left: 30, right: $("#chart").clientWidth - 6, top: 10, bottom: 178};
  return {
    ...box,
    low,
    high,
    x: (place) => box.left + (box.right - box.left) * (place + 0.5) / points.length,
    y: (value) => box.bottom - (box.bottom - box.top) * (value - low) / (high - low),
  };
}

const minute = (ns) => moment(ns).slice(0, -3);
const label = (x, y, anchor, text) => element("text", {x, y, "text-anchor": anchor}, text);

function axes(points, {left, right, bottom, low, high, y}) {
  const parts = [
    label(left, bottom + 18, "start", minute(points[0].ts)),
    label(right, bottom + 18, "end", minute(points.at(-1).ts)),
  ];
  for (let value = low; value <= high; value += GRID) {
    parts.push(element("path", {d: `M${left} ${y(value)}H${right}`}));
    parts.push(label(left - 6, y(value) + 4, "end", value));
  }
  return parts;
}

function changesOfModel(points, {x, top, bottom}) {
  return points.flatMap(({model}, place) => {
    if (!place || model === points[place - 1].model) return [];
    const line = {class: "change", d: `M${x(place - 0.5)} ${top}V${bottom}`};
    return [element("path", line, element("title", {}, `${model} from here`))];
  });
}

function series(points, name, {x, y}) {
  const line = points.map((point, place) => `${x(place)} ${y(100 * point[name])}`).join("L");
  const end = {cx: x(points.length - 1), cy: y(100 * points.at(-1)[name])};
  return [
    element("path", {class: `series ${name}`, d: `M${line}`}),
    element("circle", {class: name, r: 3, ...end}),
  ];
}
