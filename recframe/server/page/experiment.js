// The experiment's report: its verdict, a table of the variants, and a plot of the lift by day.

import { createView, fetchJson } from "./api.js";
import { $, createElement, formatNumber, showMessage } from "./dom.js";

const PLOT = { width: 640, height: 240, left: 56, right: 16, top: 12, bottom: 28 };

function formatPercent(value, signDisplay = "auto") {
  return value.toLocaleString("en", { style: "percent", maximumFractionDigits: 1, signDisplay });
}

function createEstimateCell(value, interval, signDisplay) {
  if (value === null) return createElement("td", {}, "–");
  const format = (number) => (number === null ? "unbounded" : formatPercent(number, signDisplay));
  return createElement("td", {}, format(value), createElement("small", {}, interval?.map(format).join(" to ") ?? ""));
}

function createVariantRow(variant, report) {
  const role = variant.name === report.control ? "control" : variant.result;
  const facts = [variant.model, `${formatPercent(variant.share)} of users`, role].filter(Boolean).join(" · ");
  const cells = [variant.clicks, variant.conversions].flatMap((outcome) => [
    createEstimateCell(outcome.rate, outcome.interval),
    createEstimateCell(outcome.lift, outcome.lift_interval, "exceptZero"),
  ]);
  const name = createElement("th", { scope: "row" }, variant.name, createElement("small", {}, facts));
  return createElement("tr", {}, name, createElement("td", {}, formatNumber(variant.users)), ...cells);
}

function createShape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Plots one variant's lift over the control, and its interval, as they were on each day.
function createPlot(name, report) {
  const { width, height, left, right, top, bottom } = PLOT;
  const days = report.days
    .map((day) => ({ date: day.date, ...day.variants.find((variant) => variant.name === name) }))
    .filter((day) => day.lift_interval && day.lift !== null);
  if (days.length < 2) return [];
  const getBounds = (day) => [day.lift_interval[0], day.lift_interval[1] ?? Infinity];
  // Early intervals are wide or unbounded, so the last day sets the scale. No lift is below -100%.
  const lastWidth = Math.min(1, 3 * Math.max(...getBounds(days.at(-1)).map(Math.abs)));
  const [low, high] = [-lastWidth, Math.max(lastWidth, 2 * days.at(-1).lift)];
  const [start, end] = [days[0], days.at(-1)].map((day) => Date.parse(day.date));
  const getX = (day) => left + ((width - left - right) * (Date.parse(day.date) - start)) / (end - start);
  const getY = (lift) => top + ((height - top - bottom) * (high - Math.max(low, Math.min(high, lift)))) / (high - low);
  const getPoints = (getLift) => days.map((day) => `${getX(day)},${getY(getLift(day))}`);
  const band = [...getPoints((day) => getBounds(day)[0]), ...getPoints((day) => getBounds(day)[1]).reverse()];
  const caption = `Lift of ${name} over ${report.control} in ${report.metric}, with its interval, by day`;
  const createLabel = (x, y, anchor, text) => createShape("text", { x, y, "text-anchor": anchor }, text);
  const plot = createShape(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption },
    createShape("polygon", { points: band.join(" ") }),
    createShape("line", { x1: left, x2: width - right, y1: getY(0), y2: getY(0) }),
    createShape("polyline", { points: getPoints((day) => day.lift).join(" ") }),
    ...[low, 0, high].map((lift) => createLabel(left - 6, getY(lift) + 4, "end", formatPercent(lift, "exceptZero"))),
    createLabel(left, height - 6, "start", days[0].date),
    createLabel(width - right, height - 6, "end", days.at(-1).date),
  );
  return createElement("figure", {}, createElement("figcaption", {}, caption), plot);
}

export const showExperiment = createView(
  $("experiment"),
  () => fetchJson("experiment"),
  (report) => {
    const method = `Each rate is the share of users with one or more. The ${formatPercent(report.confidence)} intervals stay valid however often you look.`;
    const split = report.split.ok ? "Users are split as planned." : "Users are not split as planned.";
    $("verdict").textContent = report.summary;
    $("method").textContent = [method, split, ...report.notices].join(" ");
    $("variants").replaceChildren(...report.variants.map((variant) => createVariantRow(variant, report)));
    $("plots").replaceChildren(...report.variants.flatMap((variant) => createPlot(variant.name, report)));
    $("report").hidden = false;
    showMessage("experiment-error", "");
  },
  (message) => {
    $("report").hidden = true;
    showMessage("experiment-error", message);
  },
);

$("refresh").onclick = showExperiment;
