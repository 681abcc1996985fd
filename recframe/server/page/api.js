// Requests to the server, and the views that show their results.

const TIMEOUT_SECONDS = 10;
const MAX_IDS_PER_REQUEST = 100; // they are sent in the URL

export const server = { token: "", info: {}, onUnavailable: null };

// The server cannot be used for now: it does not answer, is overloaded, or needs its token.
export class UnavailableError extends Error {
  constructor(message, needsToken = false) {
    super(message);
    this.needsToken = needsToken;
  }
}

export async function fetchJson(path, body) {
  // A header holds bytes, so the token is sent as UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(server.token));
  let response, content;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_SECONDS * 1000),
    });
    content = await response.json();
  } catch (error) {
    const cause = error.name === "TimeoutError" ? `did not answer within ${TIMEOUT_SECONDS} seconds` : "does not answer";
    throw new UnavailableError(`The server ${cause}.`);
  }
  if (response.status === 401) throw new UnavailableError(server.token && "That is not the token.", true);
  if (response.status === 503) throw new UnavailableError(content.error);
  if (!response.ok) throw Object.assign(new Error(content.error), { status: response.status });
  return content;
}

// An array value is repeated for each element.
export function formatUrl(path, parameters) {
  const pairs = Object.entries(parameters).flatMap(([key, value]) => [value].flat().map((element) => [key, element]));
  return `${path}?${new URLSearchParams(pairs)}`;
}

// Returns a function from each of `ids` to its item, with its name and its values in `columns`.
export async function fetchItems(ids, columns = []) {
  const pendingIds = [...new Set(ids)];
  const items = new Map();
  while (pendingIds.length) {
    const url = formatUrl("items", { ids: pendingIds.splice(0, MAX_IDS_PER_REQUEST), columns });
    for (const item of (await fetchJson(url)).items) items.set(item.item, item);
  }
  return (id) => items.get(id) ?? { item: id };
}

// Returns a function that loads and shows a view, and marks `element` as busy meanwhile. Responses
// can arrive out of order, so only the latest call's is shown.
export function createView(element, load, show, showError = () => {}) {
  let latestCallId = 0;
  return async () => {
    const callId = ++latestCallId;
    element.ariaBusy = "true";
    const [result] = await Promise.allSettled([load()]);
    if (callId !== latestCallId) return;
    element.ariaBusy = "false";
    if (result.status === "fulfilled") return show(result.value);
    const isUnavailable = result.reason instanceof UnavailableError;
    showError(isUnavailable ? "" : result.reason.message, result.reason.status);
    if (isUnavailable) server.onUnavailable(result.reason);
  };
}
