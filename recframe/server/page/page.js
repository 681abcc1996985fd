// Connects to the server, shows the view that the state names, and reconnects after a failure.

import { createView, fetchJson, server } from "./api.js";
import { $, formatCount, onSubmit, showMessage } from "./dom.js";
import { showExperiment } from "./experiment.js";
import { clearLists, showLists } from "./lists.js";
import { createRuleFields, showRules } from "./rules.js";
import { showSearchResults } from "./search.js";
import { readState, setValues } from "./state.js";
import { createAttributeFields, showVisitor } from "./visitor.js";

const RETRY_INTERVAL_SECONDS = 3;
let retryTimer;

function showState() {
  if (!server.info.model) return;
  const buttons = [...$("views").children];
  const current = buttons.find((button) => !button.hidden && button.value === readState().get("view")) ?? buttons[0];
  for (const button of buttons) button.ariaPressed = String(button === current);
  $("workspace").hidden = current.value === "experiment";
  $("experiment").hidden = current.value !== "experiment";
  if (current.value === "experiment") return showExperiment();
  showVisitor();
  showRules();
  showLists(current.value === "compare");
}

function describeServer(info) {
  const runs = info.variants.map((variant) => `${variant.name}: ${variant.model} in ${variant.run}`);
  return [
    ...(runs.length ? runs : [`${info.model} in ${info.run}`]),
    formatCount(info.items, "item"),
    info.users && formatCount(info.users, "user"),
    info.synthetic && "synthetic data",
    info.approximate && "approximate lists",
  ].filter(Boolean).join(" · ");
}

const connect = createView(
  $("failure"),
  () => fetchJson("info"),
  (info) => {
    const wasHidden = document.querySelector("main").hidden;
    clearTimeout(retryTimer);
    server.info = info;
    $("about").textContent = describeServer(info);
    $("failure").hidden = $("login").hidden = true;
    $("pick").hidden = !info.users && !info.store;
    $("views").hidden = info.variants.length < 2;
    $("compare-view").hidden = info.variants.length < 2;
    $("experiment-view").hidden = !info.experiment;
    document.querySelector("main").hidden = false;
    createRuleFields();
    createAttributeFields();
    showSearchResults();
    showState();
    if (wasHidden) $("words").focus();
  },
  (message) => message && server.onUnavailable({ message }),
);

server.onUnavailable = ({ message, needsToken }) => {
  clearTimeout(retryTimer);
  clearLists();
  showMessage("error", needsToken ? message : `${message} Trying again…`);
  $("failure").hidden = !message;
  $("retry").hidden = needsToken;
  if (needsToken) {
    document.querySelector("main").hidden = true;
    $("login").hidden = false;
    $("token").select();
  } else {
    retryTimer = setTimeout(connect, RETRY_INTERVAL_SECONDS * 1000);
  }
};

onSubmit("login", () => {
  server.token = $("token").value.trim(); // kept in memory only
  connect();
});
for (const button of $("views").children) button.onclick = () => setValues({ view: button.value });
$("retry").onclick = connect;
addEventListener("popstate", showState);
connect();
