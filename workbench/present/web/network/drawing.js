/** @file Draws the layer graph as SVG. */

/** @import { LayoutEdge } from "../core/graph_layout.js" */
/** @import { CallGroup, RepeatFrame } from "./grouping.js" */
/** @import { NetworkWidget } from "./network.js" */
import { last, maximum } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { curveThrough, layOutGraph } from "../core/graph_layout.js";
import { EXPORT_FONT, FONT, GREY } from "../core/theme.js";
import { BOX_HEIGHT, BOX_WIDTH, CRITICAL_COLOUR, LayerBox } from "./box.js";
import { drawBadge, drawFrame } from "./frame.js";

const MARGIN = 20;
const ROW_GAP = 24;
const BOX_GAP = 12;
const ARROWHEAD = "m-3 -4l3 4l3 -4";

/**
 * @param {{ groups: CallGroup[], frames: RepeatFrame[] }} grouping
 * @param {NetworkWidget} graph
 */
export function drawGraph({ groups, frames }, graph) {
  const sizes = { nodeWidth: BOX_WIDTH, nodeHeight: BOX_HEIGHT, gap: BOX_GAP, rankGap: ROW_GAP };
  const layout = layOutGraph(groups, { ...sizes, direction: "TB" }, frames);
  const costliestUs = maximum(
    groups.map((group) => group.costUs),
    0,
  );
  const boxes = groups.map((group, index) => {
    const { x, y } = layout.centres[index];
    const bounds = { x: x - BOX_WIDTH / 2, y: y - BOX_HEIGHT / 2, width: BOX_WIDTH, height: BOX_HEIGHT };
    return new LayerBox(group, graph, bounds, costliestUs > 0 ? group.costUs / costliestUs : 0);
  });

  const attributes = {
    viewBox: `${-MARGIN} ${-MARGIN} ${layout.width + 2 * MARGIN} ${layout.height + 2 * MARGIN}`,
    "font-family": FONT,
    role: "group",
    "aria-label": "The layer graph",
  };
  const drawing = svg(
    "svg",
    attributes,
    layout.edges.map(drawEdge),
    frames.map((frame, index) => drawFrame(frame, layout.clusters[index], graph)),
    boxes.map(({ group, bounds }) => group.badge && drawBadge(group.badge, bounds, graph)),
    boxes.map((box) => box.element),
  );
  return { boxes, drawing };
}

/**
 * Return the markup of a drawing for a saved picture: on white, in the export font, and without buttons.
 * @param {SVGSVGElement} drawing It must be on the page, where its text can be measured.
 */
export function exportDrawing(drawing) {
  const copy = /** @type {SVGSVGElement} */ (drawing.cloneNode(true));
  // Fix each text's length, so that it still fits its box in the other font.
  const originalTexts = drawing.querySelectorAll("text");
  for (const [index, text] of copy.querySelectorAll("text").entries()) {
    text.setAttribute("textLength", String(originalTexts[index].getComputedTextLength()));
    text.setAttribute("lengthAdjust", "spacingAndGlyphs");
  }
  const { x, y, width, height } = drawing.viewBox.baseVal;
  copy.setAttribute("width", String(width)); // The picture does not depend on the zoom.
  copy.setAttribute("height", String(height));
  copy.setAttribute("font-family", EXPORT_FONT);
  copy.prepend(svg("rect", { x, y, width, height, fill: "white" }));
  for (const toggle of copy.querySelectorAll(".lw-toggle")) toggle.remove();
  for (const label of copy.querySelectorAll(".lw-frame-label")) label.removeAttribute("transform");
  return new XMLSerializer().serializeToString(copy);
}

/**
 * Draw an edge from the bottom of one box to the top of another. One into the optimizer, which is fed by the
 * backward pass, is dashed.
 * @param {LayoutEdge<CallGroup>} edge
 */
function drawEdge({ source, target, points }) {
  const start = { x: points[0].x, y: points[0].y + BOX_HEIGHT / 2 };
  const end = { x: last(points).x, y: last(points).y - BOX_HEIGHT / 2 - 1 };
  const path = curveThrough([start, ...points.slice(1, -1), { x: end.x, y: end.y - 7 }, end]);
  const isCritical = target.isCritical && source === criticalInput(target);
  const stroke = isCritical ? { stroke: CRITICAL_COLOUR, "stroke-width": 1.8 } : { stroke: GREY, "stroke-width": 1 };
  return svg("path", { d: path + ARROWHEAD, fill: "none", "stroke-dasharray": target.task && "4 2", ...stroke });
}

/**
 * Return the input through which the critical path enters a group. An earlier critical input is only a shortcut.
 * @param {CallGroup} group
 */
function criticalInput(group) {
  const criticalInputs = [...group.inputs].filter((input) => input.isCritical);
  return criticalInputs.sort((a, b) => a.calls[0].site - b.calls[0].site).at(-1);
}
