// Elements and formatting. Everything from the server enters the page as text, never as markup.

export const $ = (id) => document.getElementById(id);
export const getLabel = (item) => item.name || item.item;
export const formatNumber = (number) => number.toLocaleString("en", { maximumFractionDigits: 3 });
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The second click of a double click is ignored: by then another row may be under the pointer.
export function createButton(text, subject, callback) {
  const onclick = (event) => event.detail > 1 || callback();
  return createElement("button", { type: "button", ariaLabel: `${text}: ${subject}`, onclick }, text);
}

export function createItemRow(item, details, ...buttons) {
  const name = createElement("span", { className: "name" }, getLabel(item));
  const lines = details.filter(Boolean).map((line) => createElement("small", {}, line));
  const text = createElement("div", { className: "item" }, name, ...lines);
  return createElement("li", {}, text, createElement("div", { className: "actions" }, ...buttons));
}

export function setOptions(element, values) {
  const selected = element.value;
  element.replaceChildren(...values.map((value) => new Option(value, value, false, value === selected)));
}

export function showMessage(id, message) {
  $(id).textContent = message;
  $(id).hidden = !message;
}

// Replaces the rows of `list`, which is one tab stop: the arrow keys move between its buttons.
// The focus keeps its position, or goes to `fallback` if no button is left.
export function setRows(list, rows, fallback) {
  const grid = rows.map((row) => [...row.querySelectorAll("button")]).filter((row) => row.length);
  const focusedRow = [...list.children].findIndex((row) => row.contains(document.activeElement));
  const focusedColumn = [...(list.children[focusedRow]?.querySelectorAll("button") ?? [])].indexOf(
    document.activeElement,
  );
  const clamp = (array, index) => array[Math.max(0, Math.min(index, array.length - 1))];
  const setTabStop = (target) => grid.flat().forEach((button) => (button.tabIndex = button === target ? 0 : -1));
  const focusButton = (row, column) => clamp(clamp(grid, row), column).focus();
  for (const [row, buttons] of grid.entries()) {
    for (const [column, button] of buttons.entries()) {
      button.onfocus = () => setTabStop(button);
      button.onkeydown = (event) => {
        const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
        if (!step || event.altKey || event.metaKey) return;
        event.preventDefault();
        focusButton(row + step[0], column + step[1]);
      };
    }
  }
  list.replaceChildren(...rows);
  setTabStop(grid[0]?.[0]);
  if (focusedRow >= 0) grid.length ? focusButton(focusedRow, focusedColumn) : fallback.focus();
}

export function onSubmit(id, callback) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    callback();
  };
}

export function debounce(callback) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, 150);
  };
}
