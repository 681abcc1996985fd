// The item search, and the buttons of an item's row.

import { createView, fetchJson, formatUrl, server } from "./api.js";
import { $, createButton, createElement, createItemRow, debounce, getLabel, onSubmit, setRows } from "./dom.js";
import { readMapping, readState, setEntry, setValues } from "./state.js";

export function createActions(item) {
  const id = item.item;
  const append = (key, values) => setValues({ [key]: values, like: null, together: null });
  const showSimilar = (together) => {
    $("title").focus();
    setValues({ like: id, together, view: readState().get("view") === "compare" && "compare" });
  };
  const actions = {
    Add: () => append("history", [...readState().getAll("history"), id]),
    Cart: () => append("cart", [...new Set(readState().getAll("cart")).add(id)]),
    Pin: () => setEntry("pin", id, readMapping("pin").get(id) ?? findFreeRank()),
    ...(server.info.vectors && { "More like this": () => showSimilar(null) }),
    "Bought together": () => showSimilar("1"),
  };
  return Object.entries(actions).map(([text, callback]) => createButton(text, getLabel(item), callback));
}

function findFreeRank() {
  const ranks = new Set(readMapping("pin").values());
  let rank = 1;
  while (ranks.has(String(rank))) rank++;
  return rank;
}

export const showSearchResults = createView(
  $("found"),
  () => fetchJson(formatUrl("items", { q: $("words").value })),
  ({ items }) => {
    const rows = items.map((item) => createItemRow(item, [item.name && item.item], ...createActions(item)));
    if (!rows.length) rows.push(createElement("li", { className: "hint" }, "No item has that name or id."));
    setRows($("found"), rows, $("words"));
  },
  () => $("found").replaceChildren(),
);

onSubmit("search", showSearchResults);
$("words").oninput = debounce(showSearchResults);
