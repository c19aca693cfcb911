/** @file Marks a repeat in the layer graph: a frame around its boxes or, if it has only one, a badge on that box. */

/** @import { Rectangle } from "../core/graph_layout.js" */
/** @import { RepeatFrame } from "./grouping.js" */
/** @import { NetworkWidget } from "./network.js" */
import { sum } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { joinParts } from "../core/format.js";
import { parentModules } from "../core/layer_names.js";
import { textWidth } from "../core/text_layout.js";
import { GREY } from "../core/theme.js";
import { formatShare, TITLE_FONT, textLine } from "./box.js";
import { TOGGLE_SIZE, toggleButton } from "./toggle.js";

const HEADER = 10; // How far a frame reaches above dagre's rectangle, to make room for its label.
const BADGE_HEIGHT = 18;
const LABEL_WIDTH = 140;
const PADDING = 6;

/**
 * @param {RepeatFrame} frame
 * @param {Rectangle} bounds
 * @param {NetworkWidget} graph
 */
export function drawFrame(frame, { x, y, width, height }, graph) {
  const { count } = frame.repeat;
  const share = graph.isTimed && formatShare(sum(frame.groups.map((group) => group.costUs)), graph.totalUs);
  const text = joinParts([frame.isFolded ? `×${count}` : `${count} blocks`, share]);
  return svg(
    "g",
    { class: "lw-repeat", transform: `translate(${x} ${y - HEADER})` },
    svg("rect", { width, height: height + HEADER - 4, rx: 8, fill: GREY, "fill-opacity": 0.08, stroke: GREY }),
    svg("g", { class: "lw-frame-label", "data-left": x, "data-slack": width - LABEL_WIDTH }, label(frame, text, graph)),
  );
}

/**
 * Slide each frame's label along its top edge, so that it stays in view when the frame's corner does not.
 * @param {SVGSVGElement} drawing
 * @param {Rectangle} visible
 */
export function keepLabelsInView(drawing, visible) {
  for (const element of drawing.querySelectorAll(".lw-frame-label")) {
    const hidden = visible.x - Number(element.getAttribute("data-left"));
    const shift = Math.min(Math.max(hidden, 0), Number(element.getAttribute("data-slack")));
    element.setAttribute("transform", `translate(${shift} 0)`);
  }
}

/**
 * Draw a tab on the top edge of a box.
 * @param {RepeatFrame} frame
 * @param {Rectangle} box
 * @param {NetworkWidget} graph
 */
export function drawBadge(frame, box, graph) {
  const text = `×${frame.repeat.count}`;
  const width = textWidth(text, TITLE_FONT) + TOGGLE_SIZE + 2.5 * PADDING;
  return svg(
    "g",
    { class: "lw-repeat", transform: `translate(${box.x + box.width - width - PADDING} ${box.y - BADGE_HEIGHT - 2})` },
    svg("path", {
      d: `M0 ${BADGE_HEIGHT + 2}V6q0 -4 4 -4H${width - 4}q4 0 4 4V${BADGE_HEIGHT + 2}`,
      fill: GREY,
      "fill-opacity": 0.12,
      stroke: GREY,
    }),
    label(frame, text, graph),
  );
}

/**
 * Return a repeat's tooltip, its text, and the button that folds or unfolds it.
 * @param {RepeatFrame} frame
 * @param {string} text
 * @param {NetworkWidget} graph
 */
function label({ index, repeat, isFolded }, text, graph) {
  const { parent, start, length, count } = repeat;
  const calls = graph.network.calls.slice(start, start + length * count);
  const children = calls
    .map(({ layer }) => [...parentModules(layer), layer].find((module) => module.length > parent.length))
    .filter((name) => name !== undefined);
  const names = [...new Set([children.at(0) ?? parent, children.at(-1) ?? parent])].join(" to ");
  const toggle = () => graph.toggleFold(index, calls[0].site);
  const corner = { x: textWidth(text, TITLE_FONT) + 2 * PADDING, y: 3.5 };
  return [
    svg("title", {}, `${count} blocks with the same layers and shapes, one after another: ${names}`),
    textLine(text, { x: PADDING, y: 15.5, font: TITLE_FONT }),
    toggleButton(isFolded ? "+" : "−", `${isFolded ? "Unfold" : "Fold"} ${names}`, toggle, corner),
  ];
}
