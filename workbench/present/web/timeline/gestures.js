/**
 * @file The mouse, the keyboard and touch, with Perfetto's bindings.
 *
 * Plotly handles only hovering. Its own dragging would keep a phone from scrolling, and it reports no click on a gap.
 */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Panel } from "./panel.js" */
/** @import { TimelineWidget } from "./timeline.js" */
import { html } from "../core/dom.js";
import { formatDuration } from "../core/format.js";
import { explainGap, gapAt } from "./gaps.js";

/** @typedef {{ x: number, y: number }} Point In pixels from the top left of the plot area. */

/**
 * @typedef {object} Drag
 * @property {"select" | "pan"} action
 * @property {Panel} panel
 * @property {TimeRange} range The view when the drag began.
 * @property {Map<number, number>} startXs The x at which each pointer began. A pinch has two.
 * @property {Map<number, number>} xs
 */

const MIN_DRAG_PIXELS = 4;
const MIN_PINCH_PIXELS = 20;
/** How far a click and a tap may be from a narrow bar. */
const MOUSE_REACH_PIXELS = 2;
const TOUCH_REACH_PIXELS = 8;
const PIXELS_PER_WHEEL_LINE = 30;
const WHEEL_PIXELS_PER_DOUBLING = 200;
/** One press of a key zooms by this factor, or pans by this share of the view. A held key takes smaller steps. */
const KEY_ZOOM = 1.5;
const KEY_PAN = 0.2;
const HELD_KEY_STEP = 0.25;

export class Gestures {
  #band = html("div", { class: "lw-band", hidden: true });
  #tooltip = html("div", { class: "lw-gap-tooltip lw-screen", hidden: true });
  elements = [this.#band, this.#tooltip];
  #timeline;
  #plot;
  /** @type {Drag | null} */
  #drag = null;
  #hasDragged = false;
  #reachPixels = MOUSE_REACH_PIXELS;
  /** @type {number | null} Where the mouse is, if it is over the plot. */
  #hoverX = null;

  /**
   * @param {TimelineWidget} timeline
   * @param {HTMLElement} plot
   */
  constructor(timeline, plot) {
    this.#timeline = timeline;
    this.#plot = plot;
  }

  listen() {
    const plot = this.#plot;
    const { signal } = this.#timeline;
    for (const name of ["mousedown", "touchstart"]) {
      plot.addEventListener(name, (event) => event.stopPropagation(), { capture: true, passive: true });
    }
    plot.addEventListener("pointerdown", (event) => this.#onPointerDown(event));
    plot.addEventListener("pointermove", (event) => this.#onPointerMove(event));
    plot.addEventListener("pointerup", (event) => this.#onPointerUp(event));
    plot.addEventListener("pointercancel", () => this.#endDrag()); // The browser has begun to scroll.
    plot.addEventListener("pointerleave", () => {
      this.#hoverX = null;
      this.#tooltip.hidden = true;
    });
    plot.addEventListener("click", (event) => this.#onClick(event));
    plot.addEventListener("dblclick", () => this.#timeline.setRange(null));
    plot.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    window.addEventListener("keydown", (event) => this.#onKeyDown(event), { signal });
  }

  /**
   * @param {MouseEvent} event
   * @returns {Point}
   */
  #pointOf({ clientX, clientY }) {
    const { left, top } = this.#plot.getBoundingClientRect();
    const { margin } = this.#timeline.geometry;
    return { x: clientX - left - margin.l, y: clientY - top - margin.t };
  }

  /**
   * Return the time at an x, or at the nearest edge of the plot area.
   * @param {number} x
   */
  #timeAt(x, [fromUs, toUs] = this.#timeline.range) {
    return fromUs + Math.min(Math.max(x / this.#timeline.geometry.plotWidth, 0), 1) * (toUs - fromUs);
  }

  /** @param {PointerEvent} event */
  #onPointerDown(event) {
    if (event.button !== 0) return;
    const { x, y } = this.#pointOf(event);
    const isTouch = event.pointerType === "touch";
    const xs = new Map(event.isPrimary ? [] : this.#drag?.xs).set(event.pointerId, x);
    this.#drag = {
      action: isTouch || event.shiftKey ? "pan" : "select",
      panel: this.#timeline.geometry.panelAt(y),
      range: this.#timeline.range,
      startXs: new Map(xs),
      xs,
    };
    this.#hasDragged = xs.size > 1;
    this.#reachPixels = isTouch ? TOUCH_REACH_PIXELS : MOUSE_REACH_PIXELS;
    this.#plot.setPointerCapture(event.pointerId);
  }

  /** @param {PointerEvent} event */
  #onPointerMove(event) {
    const point = this.#pointOf(event);
    const drag = this.#drag;
    if (event.pointerType !== "touch") this.#hoverX = point.x;
    if (!drag?.xs.has(event.pointerId)) return this.#describeGap(point);

    drag.xs.set(event.pointerId, point.x);
    const [startX] = drag.startXs.values();
    this.#hasDragged ||= Math.abs(point.x - startX) >= MIN_DRAG_PIXELS;
    if (!this.#hasDragged) return;
    this.#tooltip.hidden = true;
    if (drag.action === "pan") {
      this.#follow(drag);
    } else {
      this.#showBand(drag.panel, startX, point.x);
    }
  }

  /** @param {PointerEvent} event */
  #onPointerUp(event) {
    const drag = this.#drag;
    this.#endDrag();
    if (drag?.action !== "select" || !this.#hasDragged) return;
    const [startX] = drag.startXs.values();
    const timesUs = [startX, this.#pointOf(event).x].map((x) => Number(this.#timeAt(x).toFixed(3)));
    this.#timeline.select(drag.panel, { range: [Math.min(...timesUs), Math.max(...timesUs)] });
  }

  #endDrag() {
    this.#drag = null;
    this.#band.hidden = true;
  }

  /**
   * Keep the time that was under each pointer under it. One pointer pans, and two also zoom.
   * @param {Drag} drag
   */
  #follow({ range: [fromUs, toUs], startXs, xs }) {
    const [startA, startB = startA] = startXs.values();
    const [a, b = a] = xs.values();
    const spread = (/** @type {number} */ pixels) => Math.max(Math.abs(pixels), MIN_PINCH_PIXELS);
    const { plotWidth } = this.#timeline.geometry;
    const lengthUs = ((toUs - fromUs) * spread(startB - startA)) / spread(b - a);
    const anchorUs = fromUs + ((startA + startB) / 2 / plotWidth) * (toUs - fromUs);
    const startUs = anchorUs - ((a + b) / 2 / plotWidth) * lengthUs;
    this.#timeline.moveTo([startUs, startUs + lengthUs]);
  }

  /**
   * @param {Panel} panel
   * @param {number} startX
   * @param {number} x
   */
  #showBand(panel, startX, x) {
    const { geometry } = this.#timeline;
    const { lanesTop, stripBottom } = geometry.boxOf(panel);
    const left = Math.max(Math.min(startX, x), 0);
    const right = Math.min(Math.max(startX, x), geometry.plotWidth);
    Object.assign(this.#band.style, {
      left: `${geometry.margin.l + left}px`,
      width: `${Math.max(right - left, 0)}px`,
      top: `${geometry.margin.t + lanesTop}px`,
      height: `${stripBottom - lanesTop}px`,
    });
    this.#band.replaceChildren(html("span", {}, formatDuration(this.#timeAt(right) - this.#timeAt(left))));
    this.#band.hidden = false;
  }

  /**
   * Return the bar or the gap at a point.
   * @param {Point} point
   */
  #targetAt({ x, y }) {
    const { geometry, range, bars } = this.#timeline;
    const row = geometry.rowAt(y);
    if (!row || x < 0 || x > geometry.plotWidth) return {};
    const timeUs = this.#timeAt(x);
    const reachUs = (this.#reachPixels * (range[1] - range[0])) / geometry.plotWidth;
    const inRow = bars.filter(({ kernel }) => kernel.panel === row.panel && kernel.lane === row.lane);
    const bar =
      inRow.findLast(({ startUs, endUs }) => startUs <= timeUs && timeUs <= endUs) ??
      inRow.find(({ startUs, endUs }) => Math.abs((startUs + endUs) / 2 - timeUs) <= reachUs);
    return bar ? { bar } : { gap: gapAt(row.panel, row.lane, timeUs), timeUs };
  }

  /** @param {Point} point */
  #describeGap(point) {
    const { gap } = this.#targetAt(point);
    this.#tooltip.hidden = !gap;
    if (!gap) return;
    const { margin, width } = this.#timeline.geometry;
    const heading = html("b", {}, `Idle for ${formatDuration(gap.endUs - gap.startUs)}`);
    this.#tooltip.replaceChildren(heading, `: ${explainGap(gap).cause}`);
    this.#tooltip.style.left = `${Math.max(Math.min(margin.l + point.x + 12, width - this.#tooltip.offsetWidth), 0)}px`;
    this.#tooltip.style.top = `${margin.t + point.y + 16}px`;
  }

  /** @param {MouseEvent} event */
  #onClick(event) {
    if (this.#hasDragged) return;
    this.#tooltip.hidden = true;
    const { bar, gap, timeUs } = this.#targetAt(this.#pointOf(event));
    if (bar) {
      this.#timeline.openBar(bar);
    } else if (gap) {
      this.#timeline.select(gap.panel, { gap: { lane: gap.lane, timeUs: Number(timeUs.toFixed(3)) } });
    } else {
      this.#timeline.clearSelection();
    }
  }

  /**
   * Ctrl+wheel zooms, as does a touchpad's pinch, which browsers report in the same way. A sideways wheel pans.
   * @param {WheelEvent} event
   */
  #onWheel(event) {
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : PIXELS_PER_WHEEL_LINE;
    const { deltaX, deltaY } = event;
    if (event.ctrlKey || event.metaKey) {
      this.#zoom(2 ** ((unit * deltaY) / WHEEL_PIXELS_PER_DOUBLING), this.#pointOf(event).x);
    } else if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) {
      this.#pan((unit * (deltaX || deltaY)) / this.#timeline.geometry.plotWidth);
    } else {
      return; // The page scrolls.
    }
    event.preventDefault();
  }

  /** @param {KeyboardEvent} event */
  #onKeyDown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.#hasKeyboard(event.target)) return;
    const step = event.repeat ? HELD_KEY_STEP : 1;
    const anchorX = this.#hoverX ?? this.#timeline.geometry.plotWidth / 2;
    /** @type {Record<string, () => unknown>} By the key's position, so that they form a cross on any keyboard. */
    const actions = {
      KeyW: () => this.#zoom(KEY_ZOOM ** -step, anchorX),
      KeyS: () => this.#zoom(KEY_ZOOM ** step, anchorX),
      KeyA: () => this.#pan(-KEY_PAN * step),
      KeyD: () => this.#pan(KEY_PAN * step),
      KeyF: () => this.#timeline.zoomToSelection(),
      Digit0: () => this.#timeline.setRange(null),
      Escape: () => this.#timeline.clearSelection(),
      Comma: () => this.#timeline.selectNeighbour(-1),
      Period: () => this.#timeline.selectNeighbour(1),
    };
    if (!Object.hasOwn(actions, event.code)) return;
    event.preventDefault();
    actions[event.code]();
  }

  /**
   * Keys go to the timeline under the mouse or else to the one with the focus, unless the user is typing.
   * @param {EventTarget | null} target
   */
  #hasKeyboard(target) {
    if (!(target instanceof HTMLElement)) return false;
    if (target.isContentEditable || target.matches("input:not([type=checkbox], [type=range]), textarea")) return false;
    const { node } = this.#timeline;
    const hovered = document.querySelector("[data-widget=timeline]:hover");
    return hovered ? hovered === node : node.contains(target) && !target.matches("select");
  }

  /**
   * @param {number} factor Below 1 zooms in.
   * @param {number} anchorX The point that stays where it is.
   */
  #zoom(factor, anchorX) {
    this.#tooltip.hidden = true;
    this.#timeline.moveTo(this.#timeline.scaledRange(factor, this.#timeAt(anchorX)));
  }

  /** @param {number} share Of the view's length. */
  #pan(share) {
    const [fromUs, toUs] = this.#timeline.range;
    this.#tooltip.hidden = true;
    this.#timeline.moveTo([fromUs + share * (toUs - fromUs), toUs + share * (toUs - fromUs)]);
  }
}
