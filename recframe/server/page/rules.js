// The rules of a list: their form, the rules in use, and the request fields that they become.

import { createView, fetchItems, fetchJson, formatUrl, server } from "./api.js";
import {
  $, createButton, createElement, debounce, formatNumber, getLabel, onSubmit, setOptions, setRows, showMessage,
} from "./dom.js";
import { readMapping, readState, removeValue, setEntry, setValues } from "./state.js";

const MAX_LISTED_VALUES = 12;
const COMPARISON = /^ *([<>]|!?=|(not )?in ).*[^\s=]/;
const OPTION_FIELDS = ["k", "diversity", "max_repeats"]; // each is the id of its input
const MAPPING_RULES = {
  boost: (name, weight) => `Boost ${name} by ${weight}`,
  max_per: (name, count) => `At most ${count} per ${name}`,
  pin: (name, rank) => `Pin ${name} at ${rank}`,
};

// Returns a message that names the input by its label, or "" if its value is valid.
function validateNumber(input) {
  if (input.validity.valid) return "";
  const { min, max, step, labels } = input;
  const bounds = max ? `from ${min} to ${max}` : `of ${min} or more`;
  return `“${labels[0].firstChild.data.trim()}” must be a ${step === "any" ? "" : "whole "}number ${bounds}.`;
}

// Returns the longest column name that `filter` compares: a name may itself contain an operator.
function findFilterColumn(filter) {
  const isCompared = (name) => filter.startsWith(name) && COMPARISON.test(filter.slice(name.length));
  return server.info.columns.filter(isCompared).toSorted((a, b) => b.length - a.length)[0];
}

// Returns the rules as request fields, and the columns that they name.
export function readRules() {
  const filters = readState().getAll("filter");
  const fields = { filters };
  for (const id of OPTION_FIELDS) {
    if (validateNumber($(id))) throw new Error(validateNumber($(id)));
    if ($(id).value && !$(id).closest("label").hidden) fields[id] = $(id).valueAsNumber;
  }
  for (const key of Object.keys(MAPPING_RULES)) {
    const entries = [...readMapping(key)].map(([name, value]) => [name, Number(value)]);
    if (entries.length) fields[key] = Object.fromEntries(entries);
  }
  const unknownFilter = filters.find((filter) => !findFilterColumn(filter));
  if (unknownFilter) throw new Error(`The filter “${unknownFilter}” compares no column of this model. Remove it.`);
  const columns = [...filters.map(findFilterColumn), ...readMapping("boost").keys(), ...readMapping("max_per").keys()];
  return { fields, columns: [...new Set(columns)] };
}

const showValues = createView(
  $("values-hint"),
  async () => {
    const [column, type] = [$("rule-column").value, $("rule-type").value];
    if (type === "pin" || !column) return null;
    const q = type === "filter" ? $("rule-value").value.split(",").at(-1) : "";
    const [all, matching] = await Promise.all(["", q].map((q) => fetchJson(formatUrl("values", { column, q }))));
    return { ...all, suggestions: matching.values };
  },
  (content) => {
    const { range, values = [], distinct = 0, suggestions = [] } = content ?? {};
    const names = values.slice(0, MAX_LISTED_VALUES).map(({ value, items }) => `${value} (${formatNumber(items)})`);
    if (distinct > names.length) names.push(`and ${formatNumber(distinct - names.length)} more: type to search`);
    const text = range ? `from ${range.map(formatNumber).join(" to ")}` : names.join(", ") || "none";
    $("values-hint").textContent = content ? `Values: ${text}.` : "";
    const prefix = $("rule-value").value.replace(/[^,]*$/, "");
    setOptions($("values"), suggestions.map(({ value }) => prefix + value));
  },
);

function showRuleFields() {
  for (const label of $("rule").querySelectorAll("[data-rules]")) {
    label.hidden = !label.dataset.rules.split(" ").includes($("rule-type").value);
  }
  showMessage("rule-error", "");
  showValues();
}

// Returns the rule of the form as request fields, and the function that adds it to the state.
function parseRuleForm() {
  const [type, column] = [$("rule-type").value, $("rule-column").value];
  if (type === "filter") {
    const value = $("rule-value").value.trim();
    if (!value) throw new Error("“Value” is empty. Enter what to compare the column with.");
    const filter = `${column} ${$("rule-operator").value} ${value}`;
    const apply = () => setValues({ filter: [...new Set(readState().getAll("filter")).add(filter)] });
    return { fields: { filters: [filter] }, apply };
  }
  const [input, name] = [$(`rule-${type}`), type === "pin" ? $("rule-item").value.trim() : column];
  if (validateNumber(input)) throw new Error(validateNumber(input));
  if (!name) throw new Error("“Item id” is empty. Enter an id, or press Pin beside an item.");
  return { fields: { [type]: { [name]: input.valueAsNumber } }, apply: () => setEntry(type, name, input.valueAsNumber) };
}

const addRule = createView(
  $("rule"),
  async () => {
    const { fields, apply } = parseRuleForm();
    const [pinnedId] = Object.keys(fields.pin ?? {});
    if (pinnedId && !(await fetchJson(formatUrl("items", { ids: pinnedId }))).items.length) {
      throw new Error(`No item has the id “${pinnedId}”.`);
    }
    await fetchJson("recommend", { history: [], preview: true, ...fields }); // throws if the rule is invalid
    return apply;
  },
  (apply) => {
    $("rule-value").value = $("rule-item").value = "";
    showMessage("rule-error", "");
    apply();
  },
  (message) => showMessage("rule-error", message),
);

const showActiveRules = createView(
  $("active-rules"),
  () => fetchItems(readMapping("pin").keys()),
  (getItem) => {
    const rules = readState().getAll("filter").map((filter, index) => [filter, () => removeValue("filter", index)]);
    for (const [key, describe] of Object.entries(MAPPING_RULES)) {
      for (const [name, value] of readMapping(key)) {
        rules.push([describe(key === "pin" ? getLabel(getItem(name)) : name, value), () => setEntry(key, name, "")]);
      }
    }
    const rows = rules.map(([text, remove]) => {
      const button = createButton("Remove the rule", text, remove);
      button.textContent = `${text} ✕`;
      return createElement("li", {}, button);
    });
    setRows($("active-rules"), rows, $("rule-type"));
  },
);

export function createRuleFields() {
  const { columns } = server.info;
  setOptions($("rule-column"), columns.toSorted((a, b) => (a === "name") - (b === "name"))); // few rules use names
  $("diversity").closest("label").hidden = !server.info.vectors;
  $("max_repeats").closest("label").hidden = !server.info.repeats;
  showRuleFields();
}

export function showRules() {
  for (const id of OPTION_FIELDS) $(id).value = readState().get(id) ?? $(id).defaultValue;
  $("amount").value = $("diversity").value;
  showActiveRules();
}

for (const id of OPTION_FIELDS) {
  $(id).onchange = () => {
    const message = validateNumber($(id));
    showMessage("option-error", message);
    if (!message) setValues({ [id]: $(id).value !== $(id).defaultValue && $(id).value });
  };
}
onSubmit("rule", addRule);
$("rule-type").onchange = $("rule-column").onchange = showRuleFields;
$("rule-value").oninput = debounce(showValues);
$("diversity").oninput = () => ($("amount").value = $("diversity").value);
