// The page's state is the URL's fragment, so that reloading, sharing and Back all keep it.
// A browser does not send the fragment to the server.

export const readState = () => new URLSearchParams(location.hash.slice(1));

// Applies `change` to the state, as a new entry of the browser's history.
export function updateState(change) {
  const state = readState();
  change(state);
  if (String(state) !== String(readState())) history.pushState(null, "", `#${state}`);
  dispatchEvent(new PopStateEvent("popstate"));
}

// Sets each key. An empty value deletes it.
export function setValues(values) {
  updateState((state) => {
    for (const [key, value] of Object.entries(values)) {
      state.delete(key);
      for (const element of [value].flat()) if (element) state.append(key, element);
    }
  });
}

export function removeValue(key, index) {
  setValues({ [key]: readState().getAll(key).toSpliced(index, 1) });
}

// A mapping is stored as one `key=VALUE:NAME` for each entry. A NAME may contain any character.
export function readMapping(key) {
  const parseEntry = (text) => text.match(/^([^:]*):(.*)$/s)?.slice(1);
  const entries = readState().getAll(key).map(parseEntry).filter(Boolean);
  return new Map(entries.map(([value, name]) => [name, value.replaceAll("%3A", ":").replaceAll("%25", "%")]));
}

// Sets one entry of a mapping. An empty value deletes it.
export function setEntry(key, name, value) {
  const mapping = readMapping(key).set(name, String(value));
  const formatEntry = ([name, value]) => value && `${value.replaceAll("%", "%25").replaceAll(":", "%3A")}:${name}`;
  setValues({ [key]: [...mapping].map(formatEntry) });
}
