/** @file Draws a graph of named boxes from left to right, at the height of its pane. A long one scrolls sideways. */

import { html, svg } from "../core/dom.js";
import { textWidth } from "../core/text_layout.js";

/**
 * @typedef {object} GraphBox
 * @property {string} name
 * @property {number[]} inputs Indices of earlier boxes.
 * @property {string} colour
 * @property {() => void} [onclick]
 */

/** The graph is drawn at this size, and then scaled. */
const FONT_SIZE = 16;
const BOX_HEIGHT = 28;
const MIN_BOX_WIDTH = 56;
const ROW_PITCH = 34;
const COLUMN_GAP = 32;
const MARGIN = 3;

export class BoxGraph {
  #boxElements;

  /**
   * @param {GraphBox[]} boxes
   * @param {string} fontFamily
   */
  constructor(boxes, fontFamily) {
    const bounds = layOut(boxes, fontFamily);
    const edges = boxes.flatMap(({ inputs }, index) => inputs.map((input) => drawEdge(bounds[input], bounds[index])));
    this.#boxElements = boxes.map(({ name, colour, onclick }, index) => {
      const { x, y, width } = bounds[index];
      return svg(
        "g",
        { class: "lw-labelled", onclick },
        svg("rect", { x, y, width, height: BOX_HEIGHT, rx: 6, fill: colour, stroke: colour }),
        svg("text", { x: x + width / 2, y: y + BOX_HEIGHT / 2 + 0.35 * FONT_SIZE, "text-anchor": "middle" }, name),
      );
    });
    const width = Math.max(...bounds.map(({ x, width }) => x + width)) + 2 * MARGIN;
    const height = Math.max(...bounds.map(({ y }) => y)) + BOX_HEIGHT + 2 * MARGIN;
    const attributes = {
      viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`,
      role: "img",
      "aria-label": "The network. An arrow leads from a result to what needs it.",
    };
    /** At the natural size of its text. */
    this.heightEm = height / FONT_SIZE;
    const drawing = svg("svg", attributes, svg("g", { "font-size": FONT_SIZE }, edges, this.#boxElements));
    this.element = html("div", { class: "lw-box-graph" }, drawing);
  }

  /**
   * Give a CSS class to some boxes and take it from the others. If none of them is in view, scroll to the first.
   * @param {string} className
   * @param {(index: number) => boolean} isMarked
   */
  mark(className, isMarked) {
    const marked = this.#boxElements.filter((box, index) => box.classList.toggle(className, isMarked(index)));
    const pane = this.element.getBoundingClientRect();
    const rectangles = marked.map((box) => box.getBoundingClientRect());
    if (marked.length === 0 || rectangles.some(({ left, right }) => left >= pane.left && right <= pane.right)) return;
    const [{ left, width }] = rectangles;
    this.element.scrollLeft += left + width / 2 - (pane.left + pane.width / 2);
  }
}

/**
 * Put each box in the column after that of its latest input, and in the topmost of its inputs' rows if that is free.
 * @param {GraphBox[]} boxes
 * @param {string} family
 */
function layOut(boxes, family) {
  /** @type {{ column: number, row: number }[]} */
  const places = [];
  /** @type {number[]} */
  const columnWidths = [];
  for (const { name, inputs } of boxes) {
    const column = Math.max(-1, ...inputs.map((input) => places[input].column)) + 1;
    const taken = places.filter((place) => place.column === column).map((place) => place.row);
    let row = inputs.length > 0 ? Math.min(...inputs.map((input) => places[input].row)) : 0;
    while (taken.includes(row)) row += 1;
    places.push({ column, row });
    const width = textWidth(name, { size: FONT_SIZE, family }) + FONT_SIZE;
    columnWidths[column] = Math.max(columnWidths[column] ?? MIN_BOX_WIDTH, width);
  }
  const lefts = [0];
  for (const [column, width] of columnWidths.entries()) lefts.push(lefts[column] + width + COLUMN_GAP);
  return places.map(({ column, row }) => ({ x: lefts[column], y: row * ROW_PITCH, width: columnWidths[column] }));
}

/**
 * @param {{ x: number, y: number, width: number }} from
 * @param {{ x: number, y: number }} to
 */
function drawEdge(from, to) {
  const [y1, y2] = [from.y + BOX_HEIGHT / 2, to.y + BOX_HEIGHT / 2];
  const bend = to.x - COLUMN_GAP;
  const curve = `C${bend + COLUMN_GAP / 2} ${y1} ${bend + COLUMN_GAP / 4} ${y2} ${to.x - 8} ${y2}`;
  return svg("path", { class: "lw-edge", d: `M${from.x + from.width} ${y1}H${bend}${curve}h7m-6 -4l6 4l-6 4` });
}
