/** @file The strip above the timeline that shows all of it in miniature, with a frame around the part in view. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { TimelineWidget } from "./timeline.js" */
import { html, svg } from "../core/dom.js";

const BIN_COUNT = 300;
/** As shares of a band. The least keeps brief work visible in a trace that is mostly idle. */
const MIN_HEIGHT = 0.15;
const MAX_HEIGHT = 0.85;
/** Within this distance of the frame's edge, a drag resizes the frame. */
const EDGE_PIXELS = 6;
const MIN_DRAG_PIXELS = 3;

export class Overview {
  #activity = svg("svg", { preserveAspectRatio: "none" });
  #frame = html("div", { class: "lw-overview-frame" });
  #strip = html(
    "div",
    { class: "lw-overview-strip", title: "Drag the frame or its edges, or drag elsewhere to choose what to show" },
    this.#activity,
    this.#frame,
  );
  #label = html("span", { class: "lw-muted" }, "overview");
  element = html("div", { class: "lw-overview lw-screen" }, this.#label, this.#strip);
  #timeline;
  /** @type {TimeRange | null} The time that the strip covers. */
  #extent = null;
  /** @type {{ x: number, rangeAt: (x: number) => TimeRange, hasMoved: boolean } | null} */
  #drag = null;

  /** @param {TimelineWidget} timeline */
  constructor(timeline) {
    this.#timeline = timeline;
    this.#strip.addEventListener("pointerdown", (event) => this.#onPointerDown(event));
    this.#strip.addEventListener("pointermove", (event) => this.#onPointerMove(event));
    this.#strip.addEventListener("pointerup", (event) => this.#onPointerUp(event));
    this.#strip.addEventListener("lostpointercapture", () => {
      this.#drag = null;
    });
    this.#strip.addEventListener("dblclick", () => timeline.setRange(null));
  }

  update() {
    const { range, defaultRange, fullRange, geometry } = this.#timeline;
    // A long eager step would squash the others, so the strip covers it only when the view has gone that far.
    const extent = range[0] >= defaultRange[0] && range[1] <= defaultRange[1] + 1e-3 ? defaultRange : fullRange;
    if (extent !== this.#extent && !this.#drag) this.#drawActivity(extent);
    this.#label.style.width = `${geometry.margin.l}px`;
    this.#strip.style.marginRight = `${geometry.margin.r}px`;
    const [left, right] = range.map((us) => Math.min(Math.max(this.#shareAt(us), 0), 1));
    this.#frame.style.left = `${100 * left}%`;
    this.#frame.style.width = `${100 * (right - left)}%`;
  }

  /**
   * Draw a band for each panel but the host's, whose height is the number of running kernels.
   * @param {TimeRange} extent
   */
  #drawActivity(extent) {
    this.#extent = extent;
    const panels = this.#timeline.panels.filter(({ isHost }) => !isHost);
    const bands = panels.map((panel, index) => {
      const counts = panel.meanConcurrency(extent, BIN_COUNT);
      const peak = Math.max(...counts, 1);
      const heights = counts.map((count) => count && Math.max((MAX_HEIGHT * count) / peak, MIN_HEIGHT));
      const steps = heights.map((height, bin) => `V${(index + 1 - height).toFixed(2)}H${bin + 1}`);
      return svg("path", { d: `M0,${index + 1}${steps.join("")}V${index + 1}Z` });
    });
    this.#activity.setAttribute("viewBox", `0 0 ${BIN_COUNT} ${panels.length}`);
    this.#activity.replaceChildren(...bands);
  }

  /** @param {number} us */
  #shareAt(us) {
    const [fromUs, toUs] = this.#extent ?? this.#timeline.defaultRange;
    return (us - fromUs) / (toUs - fromUs);
  }

  /** @param {number} clientX */
  #timeAt(clientX) {
    const [fromUs, toUs] = this.#extent ?? this.#timeline.defaultRange;
    const { left, width } = this.#strip.getBoundingClientRect();
    return fromUs + Math.min(Math.max((clientX - left) / width, 0), 1) * (toUs - fromUs);
  }

  /** @param {PointerEvent} event */
  #onPointerDown({ clientX, pointerId, button }) {
    if (button !== 0) return;
    this.#strip.setPointerCapture(pointerId);
    this.#drag = { x: clientX, rangeAt: this.#dragFrom(clientX), hasMoved: false };
  }

  /**
   * Return the function that gives the view for each position of a drag that starts here.
   * @param {number} startX
   * @returns {(x: number) => TimeRange}
   */
  #dragFrom(startX) {
    const [fromUs, toUs] = this.#timeline.range;
    const { left, right, width } = this.#frame.getBoundingClientRect();
    /** @type {(fixedUs: number) => (x: number) => TimeRange} */
    const stretchFrom = (fixedUs) => (x) => [Math.min(fixedUs, this.#timeAt(x)), Math.max(fixedUs, this.#timeAt(x))];
    if (width > 3 * EDGE_PIXELS && Math.abs(startX - left) <= EDGE_PIXELS) return stretchFrom(toUs);
    if (width > 3 * EDGE_PIXELS && Math.abs(startX - right) <= EDGE_PIXELS) return stretchFrom(fromUs);
    const showsEverything = width >= this.#strip.clientWidth - 1;
    if (showsEverything || startX < left - EDGE_PIXELS || startX > right + EDGE_PIXELS) {
      return stretchFrom(this.#timeAt(startX));
    }
    return (x) => this.#movedTo(fromUs + this.#timeAt(x) - this.#timeAt(startX));
  }

  /**
   * Return a view of the present length that starts at a time, or as near to it as the strip allows.
   * @param {number} startUs
   * @returns {TimeRange}
   */
  #movedTo(startUs) {
    const { range, defaultRange } = this.#timeline;
    const [firstUs, lastUs] = this.#extent ?? defaultRange;
    const lengthUs = range[1] - range[0];
    const fromUs = Math.max(Math.min(startUs, lastUs - lengthUs), firstUs);
    return [fromUs, fromUs + lengthUs];
  }

  /** @param {PointerEvent} event */
  #onPointerMove({ clientX }) {
    const drag = this.#drag;
    if (!drag) return;
    drag.hasMoved ||= Math.abs(clientX - drag.x) >= MIN_DRAG_PIXELS;
    if (drag.hasMoved) this.#timeline.moveTo(drag.rangeAt(clientX));
  }

  /** @param {PointerEvent} event */
  #onPointerUp({ clientX }) {
    if (!this.#drag || this.#drag.hasMoved) return;
    const [fromUs, toUs] = this.#timeline.range;
    this.#timeline.setRange(this.#movedTo(this.#timeAt(clientX) - (toUs - fromUs) / 2));
  }
}
