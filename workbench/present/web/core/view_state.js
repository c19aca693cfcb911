/** @file A widget's zoom, selection and so on. They survive a redraw in memory, and a reload in the URL's fragment. */

/**
 * For each key, the values that differ from their defaults.
 * @type {Map<string, object>}
 */
const savedChanges = new Map();

/** @template {object} Values */
export class ViewState {
  #key;
  #defaults;

  /**
   * Restore the state that was saved under `key`, if there is one.
   * @param {string} key
   * @param {Values} defaults
   */
  constructor(key, defaults) {
    this.#key = key;
    this.#defaults = new Map(Object.entries(defaults));
    /** @type {Readonly<Values>} */
    this.values = { ...defaults, ...(savedChanges.get(key) ?? readFragment()[key]) };
    this.#save();
  }

  /** @param {Partial<Values>} changes */
  update(changes) {
    this.values = { ...this.values, ...changes };
    this.#save();
  }

  #save() {
    const changedEntries = Object.entries(this.values).filter(
      ([name, value]) => JSON.stringify(value) !== JSON.stringify(this.#defaults.get(name)),
    );
    const changes = Object.fromEntries(changedEntries);
    savedChanges.set(this.#key, changes);

    const states = readFragment();
    if (changedEntries.length > 0) {
      states[this.#key] = changes;
    } else {
      delete states[this.#key];
    }
    writeFragment(states);
  }
}

/** Reload when the user follows a link that differs only in its view state. A browser would not do so by itself. */
export function reloadWhenLinkedViewChanges() {
  window.addEventListener("hashchange", () => {
    if (location.hash.includes("view=")) location.reload();
  });
}

/** @returns {Record<string, object>} The states in the URL's fragment, by key. */
function readFragment() {
  const json = fragmentParameter("view");
  try {
    return { ...JSON.parse(json ?? "{}") };
  } catch {
    return {}; // The link was cut short or edited by hand.
  }
}

/** @param {Record<string, object>} states */
function writeFragment(states) {
  setFragmentParameter("view", Object.keys(states).length === 0 ? null : JSON.stringify(states));
}

/** @param {string} name */
export function fragmentParameter(name) {
  return new URLSearchParams(location.hash.slice(1)).get(name);
}

/**
 * Change one parameter of the URL's fragment, without adding to the browser's history.
 * @param {string} name
 * @param {string | null} value Null removes it.
 */
export function setFragmentParameter(name, value) {
  // A notebook's iframe has no URL.
  if (location.protocol === "about:" || fragmentParameter(name) === value) return;
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (value === null) {
    parameters.delete(name);
  } else {
    parameters.set(name, value);
  }
  const fragment = parameters.size === 0 ? "" : `#${parameters}`;
  history.replaceState(history.state, "", location.href.split("#")[0] + fragment);
}
