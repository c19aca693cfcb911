/** @file The pane that scrolls, pans and zooms the layer graph. It never scrolls the page around it. */

/** @import { Point, Rectangle } from "../core/graph_layout.js" */
/** @import { LayerBox } from "./box.js" */
import { button, html, svg } from "../core/dom.js";
import { textScale } from "../core/theme.js";

const MIN_READABLE_ZOOM = 0.8; // A wider graph scrolls, until the user zooms out.
const MAX_ZOOM = 3;
const BUTTON_ZOOM_FACTOR = 1.3;
const WHEEL_PX_PER_DOUBLING = 300;
const DRAG_THRESHOLD_PX = 4;
const SCROLLBAR_PX = 12;
/** How many box heights to leave above the row that is scrolled to, so that its inputs are visible. */
const BOXES_ABOVE = 2.4;

export class GraphViewport {
  pane = html("div", { class: "lw-graph" });
  drawing = svg("svg");
  #onMove;
  #paneWidth = 0;
  /** @type {number | "readable" | "whole"} The zoom that the user chose, or how to derive it from the pane's size. */
  #mode = "readable";
  #zoom = 1;
  #zoomLevel = button("100%", "Return to the normal size", () => this.#zoomTo("readable"));

  /** @param {() => void} onMove Called whenever another part of the drawing has come into view. */
  constructor(onMove) {
    this.#onMove = onMove;
    this.#zoomLevel.className = "lw-zoom-level";
    this.controls = html(
      "span",
      { class: "lw-group" },
      button("−", "Zoom out of the graph (Ctrl+wheel)", () => this.#zoomBy(1 / BUTTON_ZOOM_FACTOR)),
      this.#zoomLevel,
      button("+", "Zoom into the graph (Ctrl+wheel)", () => this.#zoomBy(BUTTON_ZOOM_FACTOR)),
      button("Fit", "Show the whole graph", () => this.#zoomTo("whole")),
    );
    this.pane.addEventListener("scroll", () => this.#onMove());
    this.pane.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    this.pane.addEventListener("pointerdown", (event) => this.#startPanning(event));
  }

  /** @returns {Rectangle} The part of the drawing that is in view, in the drawing's coordinates. */
  get visible() {
    const { left, top } = this.pane.getBoundingClientRect();
    const { clientWidth, clientHeight } = this.pane;
    return {
      ...this.#toDrawing({ x: left, y: top }),
      width: clientWidth / this.#zoom,
      height: clientHeight / this.#zoom,
    };
  }

  /** @param {SVGSVGElement} drawing */
  show(drawing) {
    this.drawing = drawing;
    this.#resizeDrawing(); // Before it is added, or the pane would lose its scroll position.
    this.pane.replaceChildren(drawing);
  }

  /** Adapt the zoom to the pane's size, and keep the same column in the middle. */
  refresh() {
    this.pane.scrollBy((this.#paneWidth - this.pane.offsetWidth) / 2, 0);
    this.#resizeDrawing();
    this.#onMove();
  }

  /** @param {Point} point In the drawing's coordinates. */
  centreOn(point) {
    const { x, y, width, height } = this.visible;
    this.pane.scrollBy((point.x - x - width / 2) * this.#zoom, (point.y - y - height / 2) * this.#zoom);
  }

  /**
   * Centre a box in each direction in which it is out of view.
   * @param {LayerBox} box
   */
  reveal({ bounds }) {
    const { visible } = this;
    const fitsAcross = bounds.x >= visible.x && bounds.x + bounds.width <= visible.x + visible.width;
    const fitsDown = bounds.y >= visible.y && bounds.y + bounds.height <= visible.y + visible.height;
    this.centreOn({ x: centre(fitsAcross ? visible : bounds).x, y: centre(fitsDown ? visible : bounds).y });
  }

  /**
   * Centre a row of boxes and, if it is below the pane, scroll down to it.
   * @param {LayerBox[]} row
   */
  showRow(row) {
    if (row.length === 0) return;
    const { visible } = this;
    const xs = row.map((box) => centre(box.bounds).x);
    const { y, height } = row[0].bounds;
    const top = y + BOXES_ABOVE * height > visible.y + visible.height ? y - BOXES_ABOVE * height : visible.y;
    this.centreOn({ x: (Math.min(...xs) + Math.max(...xs)) / 2, y: top + visible.height / 2 });
  }

  /**
   * Return the box that is nearest to the middle of the pane.
   * @param {LayerBox[]} boxes
   */
  middleOf(boxes) {
    const middle = centre(this.visible);
    const distance = (/** @type {LayerBox} */ { bounds }) =>
      Math.hypot(centre(bounds).x - middle.x, centre(bounds).y - middle.y);
    return boxes.toSorted((a, b) => distance(a) - distance(b)).at(0);
  }

  #resizeDrawing() {
    const { width, height } = this.drawing.viewBox.baseVal;
    const normal = textScale(this.pane);
    this.#paneWidth = this.pane.offsetWidth;
    const fittingWidth = (this.#paneWidth - SCROLLBAR_PX) / width;
    const whole = Math.min(fittingWidth, (this.pane.offsetHeight - 1) / height, normal);
    if (this.#mode === "whole") {
      this.#zoom = whole;
    } else if (this.#mode === "readable") {
      this.#zoom = Math.min(Math.max(fittingWidth, MIN_READABLE_ZOOM * normal), normal);
    } else {
      this.#zoom = Math.min(Math.max(this.#mode, Math.min(whole, normal / 2)), MAX_ZOOM);
    }
    this.drawing.setAttribute("width", String(width * this.#zoom));
    this.drawing.setAttribute("height", String(height * this.#zoom));
    this.#zoomLevel.textContent = `${Math.round((100 * this.#zoom) / normal)}%`;
  }

  /**
   * @param {number} factor
   * @param {Point} [pivot]
   */
  #zoomBy(factor, pivot) {
    this.#zoomTo(this.#zoom * factor, pivot);
  }

  /**
   * @param {number | "readable" | "whole"} mode
   * @param {Point} pivot The point of the screen that stays over the same part of the drawing.
   */
  #zoomTo(mode, pivot = centre(this.pane.getBoundingClientRect())) {
    const before = this.#toDrawing(pivot);
    this.#mode = mode;
    this.#resizeDrawing();
    const after = this.#toDrawing(pivot);
    this.pane.scrollBy((before.x - after.x) * this.#zoom, (before.y - after.y) * this.#zoom);
    this.#onMove();
  }

  /** @param {Point} point On the screen. */
  #toDrawing(point) {
    const { x, y } = this.drawing.viewBox.baseVal;
    const { left, top } = this.drawing.getBoundingClientRect();
    return { x: x + (point.x - left) / this.#zoom, y: y + (point.y - top) / this.#zoom };
  }

  /** @param {WheelEvent} event A pinch on a touchpad also arrives as a wheel event with Ctrl. */
  #onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.#zoomBy(2 ** (-event.deltaY / WHEEL_PX_PER_DOUBLING), { x: event.clientX, y: event.clientY });
  }

  /** @param {PointerEvent} start A finger needs no help, because the browser scrolls the pane for it. */
  #startPanning(start) {
    const { pane } = this;
    const isOnScrollbar =
      start.target === pane && (start.offsetX > pane.clientWidth || start.offsetY > pane.clientHeight);
    if (start.pointerType === "touch" || start.button !== 0 || isOnScrollbar) return;
    const { scrollLeft, scrollTop } = pane;
    const drag = new AbortController();
    const move = (/** @type {PointerEvent} */ event) => {
      const [dx, dy] = [event.clientX - start.clientX, event.clientY - start.clientY];
      if (Math.hypot(dx, dy) > DRAG_THRESHOLD_PX) {
        pane.setPointerCapture(start.pointerId); // The click that ends the drag then selects no box.
        pane.classList.add("lw-panning");
      }
      if (pane.hasPointerCapture(start.pointerId)) pane.scrollTo(scrollLeft - dx, scrollTop - dy);
    };
    const stop = () => {
      drag.abort();
      pane.classList.remove("lw-panning");
    };
    window.addEventListener("pointermove", move, { signal: drag.signal });
    window.addEventListener("pointerup", stop, { signal: drag.signal });
    window.addEventListener("pointercancel", stop, { signal: drag.signal });
  }
}

/** @param {Rectangle} rectangle */
function centre({ x, y, width, height }) {
  return { x: x + width / 2, y: y + height / 2 };
}
