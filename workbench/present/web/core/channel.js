/** @file Messages between the widgets of one view. */

/**
 * What the user has chosen to highlight. A kernel is in focus if it meets every condition that is given.
 * @typedef {object} Focus
 * @property {string} name What to call it in the timeline's toolbar.
 * @property {string} [layer]
 * @property {[first: number, last: number]} [sites] A range of call sites, which number the layer calls in order.
 * @property {[first: number, last: number][]} [siteRanges] The parts of `sites` that count, in a repeated block.
 * @property {number[]} [operations]
 */

/**
 * @typedef {object} GraphSelection
 * @property {Focus | null} focus
 * @property {number | null} site The call site of the kernel whose details are open.
 * @property {string} [layer] That kernel's layer.
 */

/** @typedef {[fromUs: number, toUs: number]} TimeRange */

/**
 * Each message's name, and what it carries.
 * @typedef {object} Messages
 * @property {Focus | null} focus Any widget asks for a new focus, or for none.
 * @property {GraphSelection} selection The timeline, which owns the selection, reports it to the others.
 * @property {(number | null)[]} running The call sites of the kernels under the player's cursor.
 * @property {TimeRange} zoom The timeline is to show this range.
 */

/** Connects a widget to the others in the nearest `.lw-linked` element or, if there is none, in the view. */
export class Channel {
  #signal;

  /**
   * @param {HTMLElement} node The widget's element.
   * @param {AbortSignal} signal Removes the listeners when it is aborted.
   */
  constructor(node, signal) {
    this.container = node.closest(".lw-linked, .lw") ?? node;
    this.#signal = signal;
  }

  /**
   * Call every listener for a message, the sender's own included, before returning.
   * @template {keyof Messages} Name
   * @param {Name} name
   * @param {Messages[Name]} detail
   */
  send(name, detail) {
    this.container.dispatchEvent(new CustomEvent(`lw-${name}`, { detail }));
  }

  /**
   * @template {keyof Messages} Name
   * @param {Name} name
   * @param {(detail: Messages[Name]) => unknown} listener
   */
  on(name, listener) {
    const unwrap = (/** @type {Event} */ event) => listener(/** @type {CustomEvent} */ (event).detail);
    this.container.addEventListener(`lw-${name}`, unwrap, { signal: this.#signal });
  }
}
