// Whom a list is for: a stored user, the items added since, the cart and the attributes.

import { createView, fetchItems, fetchJson, formatUrl, server } from "./api.js";
import {
  $, createButton, createElement, createItemRow, debounce, formatCount, getLabel, onSubmit, setOptions, setRows,
  showMessage,
} from "./dom.js";
import { readMapping, readState, removeValue, setEntry, setValues } from "./state.js";

const PAGE_SIZE = 50; // of GET /history

const readOffset = () => Math.max(0, Number.parseInt(readState().get("offset")) || 0);
const describeUnknownUser = (user) => `No user has the id “${user}”.`;

const showUsers = createView(
  $("users"),
  () => fetchJson(formatUrl("users", { q: $("user").value })),
  ({ users }) => setOptions($("users"), users),
);

const pickUser = createView(
  $("pick"),
  async () => {
    const user = $("user").value.trim();
    if (user) await fetchJson(formatUrl("history", { user }));
    return user;
  },
  (user) => setValues({ user, offset: null, like: null, together: null }),
  (message, status) => {
    if (!message) return;
    const user = $("user").value.trim();
    setValues({ user: null, offset: null });
    $("user").value = user;
    showMessage("user-error", status === 404 ? describeUnknownUser(user) : message);
  },
);

const showStoredHistory = createView(
  $("stored"),
  async () => {
    const [user, offset] = [readState().get("user"), readOffset()];
    return user && { user, offset, ...(await fetchJson(formatUrl("history", { user, offset }))) };
  },
  (page) => {
    $("stored").hidden = !page;
    if (!page) return;
    const { user, offset, items, events } = page;
    $("stored-title").textContent = `User ${user} has ${formatCount(events, "event")}`;
    $("stored-items").replaceChildren(...items.toReversed().map((item) => createItemRow(item, [])));
    $("stored-items").scrollTop = 0;
    $("pages").hidden = events <= PAGE_SIZE && !offset;
    $("page-range").textContent = `${offset + 1} to ${offset + items.length}, newest first`;
    $("newer").ariaDisabled = String(!offset);
    $("older").ariaDisabled = String(offset + items.length >= events);
    if (offset) $("stored").open = true;
  },
  (message, status) => {
    $("stored").hidden = true;
    showMessage("user-error", status === 404 ? describeUnknownUser(readState().get("user")) : message);
  },
);

const showAddedItems = createView(
  $("added"),
  () => fetchItems([...readState().getAll("history"), ...readState().getAll("cart")]),
  (getItem) => {
    for (const key of ["history", "cart"]) {
      const rows = readState().getAll(key).map(getItem).map((item, index) =>
        createItemRow(item, [], createButton("Remove", getLabel(item), () => removeValue(key, index))),
      );
      setRows($(key), rows, $("words"));
    }
    $("empty").hidden = readState().has("history");
    $("cart-title").hidden = !readState().has("cart");
  },
);

export function createAttributeFields() {
  const fields = Object.entries(server.info.attributes ?? {}).map(([name, values]) => {
    const field = values
      ? createElement("select", {}, new Option("Not given", ""), ...values.map((value) => new Option(value, value)))
      : createElement("input", { type: "number", step: "any", placeholder: "Not given" });
    Object.assign(field, { name, onchange: () => setEntry("attribute", name, field.value) });
    return createElement("label", {}, name, field);
  });
  $("attributes").replaceChildren(...fields);
}

export function showVisitor() {
  const [state, attributes] = [readState(), readMapping("attribute")];
  $("user").value = state.get("user") ?? "";
  showMessage("user-error", "");
  for (const field of $("attributes").querySelectorAll("[name]")) field.value = attributes.get(field.name) ?? "";
  $("clear").hidden = !["user", "history", "cart", "attribute"].some((key) => state.has(key));
  showStoredHistory();
  showAddedItems();
}

for (const [id, step] of [["newer", -PAGE_SIZE], ["older", PAGE_SIZE]]) {
  $(id).onclick = () => $(id).ariaDisabled === "true" || setValues({ offset: Math.max(0, readOffset() + step) });
}
onSubmit("pick", pickUser);
$("user").oninput = $("user").onfocus = debounce(showUsers);
$("clear").onclick = () => {
  $("words").focus();
  setValues({ user: null, offset: null, history: null, cart: null, attribute: null });
};
