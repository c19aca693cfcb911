/** @file The base class of everything interactive in a view. */

import { Channel } from "./channel.js";

/** An event on `window` that makes every widget check its size at once. */
export const LAYOUT_EVENT = "lw-layout";

/**
 * A widget owns one element. core/mounting.js takes it through its life:
 *
 *   1. `new Widget(node, payload)` sets up its state, and changes nothing on the page.
 *   2. `onMount()` draws it for the first time, and adds its listeners.
 *   3. `onResize()` redraws it, whenever its width has changed or, if it has `data-fills-height`, its height.
 *   4. `onDispose()` frees what it holds, after its element has left the document.
 *
 * Listeners on `channel`, and those added with `signal`, are removed automatically before step 4.
 */
export class Widget {
  #lifetime = new AbortController();
  #size = "";
  #resizeObserver = new ResizeObserver(() => this.#checkSize());

  /** @param {HTMLElement} node */
  constructor(node) {
    this.node = node;
    this.signal = this.#lifetime.signal;
    this.channel = new Channel(node, this.signal);
  }

  async mount() {
    this.#size = this.#measure();
    await this.onMount();
    if (this.signal.aborted) return;

    const checkSize = () => this.#checkSize();
    this.#resizeObserver.observe(this.node);
    // A ResizeObserver reports too late for printing.
    matchMedia("print").addEventListener("change", checkSize, { signal: this.signal });
    window.addEventListener(LAYOUT_EVENT, checkSize, { signal: this.signal });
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

  /** Whether the page decides its height, as on a slide. Otherwise its content does. */
  get fillsHeight() {
    return this.node.hasAttribute("data-fills-height");
  }

  #measure() {
    return `${this.node.clientWidth}×${this.fillsHeight ? this.node.clientHeight : "auto"}`;
  }

  #checkSize() {
    const size = this.#measure();
    const isVisible = this.node.clientWidth > 0;
    if (!isVisible || size === this.#size) return;
    this.#size = size;
    this.onResize();
  }
}
