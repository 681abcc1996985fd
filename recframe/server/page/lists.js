// The list for the current visitor and rules, or two variants' lists side by side.

import { createView, fetchItems, fetchJson, server } from "./api.js";
import {
  $, createItemRow, formatNumber, getLabel, setOptions, setRows, showMessage,
} from "./dom.js";
import { readRules } from "./rules.js";
import { createActions } from "./search.js";
import { readMapping, readState, setValues } from "./state.js";

const MAX_VALUE_LENGTH = 80;
const SIDES = ["left", "right"]; // each is the id of a variant's selector, and its key in the state

function createRequest(fields) {
  const state = readState();
  const request = { ...fields, user: state.get("user") || null, preview: true }; // no experiment counts a preview
  if (state.has("like")) return ["similar", { ...request, item: state.get("like"), together: state.has("together") }];
  const attributes = readMapping("attribute");
  return ["recommend", {
    ...request,
    history: state.getAll("history"),
    ...(state.has("cart") && { cart: state.getAll("cart") }),
    ...(attributes.size && { attributes: Object.fromEntries(attributes) }),
    explain: true,
  }];
}

function formatTitle(getItem) {
  const state = readState();
  if (state.has("like")) {
    return `${state.has("together") ? "Bought together with" : "More like"} ${getLabel(getItem(state.get("like")))}`;
  }
  if (state.has("user")) return `For user ${state.get("user")}`;
  return state.has("history") || state.has("cart") ? "For this history" : "With no history";
}

function formatValue(value) {
  const text = typeof value === "number" ? formatNumber(value) : [value].flat().join(", ") || "none";
  return text.length > MAX_VALUE_LENGTH ? `${text.slice(0, MAX_VALUE_LENGTH)}…` : text;
}

function describeItem(item, getItem) {
  const facts = [item.name && item.item, item.score !== null && `score ${item.score.toFixed(2)}`];
  const values = Object.entries(getItem(item.item).values ?? {}).map(([name, value]) => `${name}: ${formatValue(value)}`);
  const reasons = (item.because ?? []).map((id) => (id === item.item ? "this item itself" : getLabel(getItem(id))));
  return [[...facts, ...values].filter(Boolean).join(" · "), reasons.length && `Because of ${reasons.join("; ")}`];
}

async function loadLists() {
  const { fields, columns } = readRules();
  const [path, request] = createRequest(fields);
  const isComparison = $("lists").classList.contains("comparison");
  const variants = isComparison ? SIDES.map((id) => $(id).value) : [null];
  const responses = await Promise.all(variants.map((variant) => fetchJson(path, { ...request, ...(variant && { variant }) })));
  const items = responses.flatMap((response) => response.items);
  const ids = [...items.flatMap((item) => [item.item, ...(item.because ?? [])]), ...readState().getAll("like")];
  const categories = server.info.columns.filter((name) => name === "category" && !columns.includes(name));
  return { responses, getItem: await fetchItems(ids, [...categories, ...columns]) };
}

function showResponses({ responses, getItem }) {
  const [first, second] = responses;
  const createRows = (response, other) =>
    (response?.items ?? []).map((item) => {
      const details = describeItem(item, getItem);
      if (!other) return createItemRow(item, details, ...createActions(item));
      const otherRank = other.items.findIndex((entry) => entry.item === item.item) + 1;
      const row = createItemRow(item, [...details, otherRank ? `Rank ${otherRank} in ${other.variant}` : `Not in ${other.variant}`]);
      row.classList.toggle("exclusive", !otherRank);
      return row;
    });
  setRows($("list"), createRows(first, second), $("title"));
  setRows($("other-list"), createRows(second, first), $("title"));

  const hasNoHistory = !["user", "history", "cart", "like", "attribute"].some((key) => readState().has(key));
  const notices = new Set(responses.flatMap((response) => response.notices));
  if (hasNoHistory && !readState().has("filter")) notices.clear();
  if (hasNoHistory) notices.add("This is what a new visitor gets.");
  if (!first.items.length) notices.add("No item is left.");
  if (second) notices.add(`${$("list").children.length - $("list").querySelectorAll(".exclusive").length} of ${first.items.length} items are in both lists.`);
  else if (first.variant) notices.add(`Variant ${first.variant} answered.`);
  $("title").textContent = formatTitle(getItem);
  $("notices").textContent = [...notices].join(" ");
  showMessage("list-error", "");
}

// A failure empties the lists, so that a stale list is never shown for new rules.
export function clearLists(message = "") {
  for (const id of ["list", "other-list"]) setRows($(id), [], $("title"));
  $("title").textContent = "No list";
  $("notices").textContent = "";
  showMessage("list-error", message);
}

const showLoadedLists = createView($("lists"), loadLists, showResponses, clearLists);

export function showLists(isComparison) {
  const [state, names] = [readState(), server.info.variants.map((variant) => variant.name)];
  for (const [index, id] of SIDES.entries()) {
    setOptions($(id), names);
    $(id).value = names.includes(state.get(id)) ? state.get(id) : names[index];
    $(id).closest("label").hidden = !isComparison;
  }
  $("lists").classList.toggle("comparison", isComparison);
  $("back").hidden = !state.has("like");
  showLoadedLists();
}

for (const id of SIDES) $(id).onchange = () => setValues({ [id]: $(id).value });
$("back").onclick = () => {
  $("title").focus();
  setValues({ like: null, together: null });
};
