// Renders openapi.json. Its content enters the page as text, never as markup.

const LIMITS = { minimum: "at least", maximum: "at most", maxItems: "elements: at most" };

function appendElement(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function appendRow(table, tag, cells) {
  const row = appendElement(table, "tr");
  for (const cell of cells) appendElement(row, tag, cell);
}

function formatLimits(schema) {
  const constraints = schema.anyOf?.[0] ?? schema; // a nullable field is anyOf [its type, null]
  const keys = Object.keys(LIMITS).filter((key) => key in constraints);
  return keys.map((key) => `${LIMITS[key]} ${constraints[key].toLocaleString("en")}`).join(", ");
}

// Returns the fields of a write, which are in its body, in the form of a GET's parameters.
function describeWrite(operations) {
  const { description, requestBody } = operations.post ?? operations.delete;
  const schemaName = requestBody?.content["application/json"].schema.$ref.split("/").at(-1);
  if (!schemaName) return { description };
  const fields = Object.entries(openapi.components.schemas[schemaName].properties);
  const parameters = fields.map(([name, schema]) => ({ name, schema, required: true }));
  return { description, parameters };
}

const openapi = await (await fetch("openapi.json")).json();
const article = document.querySelector("article");
appendElement(article, "p", openapi.info.description);
for (const [path, operations] of Object.entries(openapi.paths)) {
  const { description, parameters } = operations.get ?? describeWrite(operations);
  appendElement(article, "h2", `${Object.keys(operations).join(", ").toUpperCase()} ${path}`);
  appendElement(article, "p", description);
  if (!parameters) continue;
  const table = appendElement(article, "table");
  appendRow(table, "th", ["Field", "Default", "Limits", "Meaning"]);
  for (const { name, required, schema } of parameters) {
    const defaultText = required ? "required" : JSON.stringify(schema.default ?? null);
    appendRow(table, "td", [name, defaultText, formatLimits(schema), schema.description]);
  }
}
