/** @file The strip beside the layer graph, which shows all of it, the part in view, and where the time goes. */

/** @import { LayerBox } from "./box.js" */
/** @import { GraphViewport } from "./viewport.js" */
import { svg } from "../core/dom.js";

export class GraphOverview {
  // The drawing is stretched to the strip, because a deep network at its true proportions would be a hairline.
  element = svg("svg", {
    class: "lw-graph-overview",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": "Overview of the layer graph",
    onpointerdown: (/** @type {PointerEvent} */ event) => {
      this.element.setPointerCapture(event.pointerId);
      this.#moveTo(event);
    },
    onpointermove: (/** @type {PointerEvent} */ event) => {
      if (this.element.hasPointerCapture(event.pointerId)) this.#moveTo(event);
    },
  });
  #window = svg("rect", { class: "lw-graph-window" });
  #marks = svg("g", { fill: "var(--bad)" });
  #viewport;

  /** @param {GraphViewport} viewport */
  constructor(viewport) {
    this.#viewport = viewport;
  }

  /** @param {LayerBox[]} boxes */
  draw(boxes) {
    const { x, y, width, height } = this.#viewport.drawing.viewBox.baseVal;
    this.element.setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
    const miniatures = boxes.map(({ bounds, colour, heat }) =>
      svg("rect", { ...bounds, fill: colour, "fill-opacity": 0.3 + 0.7 * heat }),
    );
    this.element.replaceChildren(svg("g", {}, miniatures), this.#marks, this.#window);
  }

  /** @param {LayerBox[]} selected */
  mark(selected) {
    this.#marks.replaceChildren(...selected.map(({ bounds }) => svg("rect", bounds)));
  }

  /** Outline the part that is in view. */
  placeWindow() {
    const whole = this.#viewport.drawing.viewBox.baseVal;
    const { x, y, width, height } = this.#viewport.visible;
    const clipped = {
      x: Math.max(x, whole.x),
      y: Math.max(y, whole.y),
      width: Math.min(width, whole.width),
      height: Math.min(height, whole.height),
    };
    for (const [name, value] of Object.entries(clipped)) this.#window.setAttribute(name, String(value));
  }

  /** @param {PointerEvent} event */
  #moveTo({ clientX, clientY }) {
    const toDrawing = this.element.getScreenCTM()?.inverse();
    this.#viewport.centreOn(new DOMPoint(clientX, clientY).matrixTransform(toDrawing));
  }
}
