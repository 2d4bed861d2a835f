// Figures and times as text.

const NONE = "–";
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

export const words = (name) => name.replaceAll("_", " ");
export const count = (number) => number.toLocaleString("en-US");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const fixed = (value, digits) => (value == null ? NONE : value.toFixed(digits));
export const price = (value) => String(Number(value.toPrecision(12)));
export const f1 = (score) => fixed(score && 100 * score.macro_f1, 1);
export const shares = (values) => values.map((each) => `${(100 * each).toFixed(0)}%`).join(" / ");

export function percent(share, digits = 1) {
  return share == null ? NONE : `${(100 * share).toFixed(digits)}%`;
}

export const width = (sigma) => (sigma == null ? NONE : `±${sigma.toFixed(3)} bp`);

export function basisPoints(value) {
  return value == null ? NONE : `${value > 0 ? "+" : ""}${value.toFixed(3)} bp`;
}

export function moment(ns) {
  return ns ? new Date(ns / 1e6).toISOString().slice(0, 19).replace("T", " ") : NONE;
}

export function duration(seconds) {
  const [size, unit] = UNITS.find(([size]) => Math.abs(seconds) >= 0.995 * size) ?? [1e-3, "ms"];
  return `${Number((seconds / size).toPrecision(2))} ${unit}`;
}

export const outcomeOf = (verdict) => (verdict.dry_run ? "dry run: " : "") + words(verdict.outcome);
