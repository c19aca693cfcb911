/** @file The base class of everything interactive in a view. */

import { Channel } from "./channel.js";

/** An event on `window` that makes every widget check its width at once. */
export const LAYOUT_EVENT = "lw-layout";

/**
 * A widget owns one element. core/mounting.js takes it through its life:
 *
 *   1. `new Widget(node, payload)` sets up its state, and changes nothing on the page.
 *   2. `onMount()` draws it for the first time, and adds its listeners.
 *   3. `onResize()` redraws it, whenever its width has changed.
 *   4. `onDispose()` frees what it holds, after its element has left the document.
 *
 * Listeners on `channel`, and those added with `signal`, are removed automatically before step 4.
 */
export class Widget {
  #lifetime = new AbortController();
  #width = 0;
  #resizeObserver = new ResizeObserver(() => this.#checkWidth());

  /** @param {HTMLElement} node */
  constructor(node) {
    this.node = node;
    this.signal = this.#lifetime.signal;
    this.channel = new Channel(node, this.signal);
  }

  async mount() {
    this.#width = this.node.clientWidth;
    await this.onMount();
    if (this.signal.aborted) return;

    const checkWidth = () => this.#checkWidth();
    this.#resizeObserver.observe(this.node);
    // A ResizeObserver reports too late for printing.
    matchMedia("print").addEventListener("change", checkWidth, { signal: this.signal });
    window.addEventListener(LAYOUT_EVENT, checkWidth, { signal: this.signal });
  }

  dispose() {
    this.#lifetime.abort();
    this.#resizeObserver.disconnect();
    this.onDispose();
  }

  /** @returns {void | Promise<void>} */
  onMount() {}

  onResize() {}

  onDispose() {}

  #checkWidth() {
    const width = this.node.clientWidth; // This is 0 while the element is hidden or detached.
    if (width === 0 || width === this.#width) return;
    this.#width = width;
    this.onResize();
  }
}
