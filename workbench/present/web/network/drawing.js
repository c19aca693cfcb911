/** @file Draws the layer graph as SVG. */

/** @import { LayoutEdge, LayoutPoint } from "../core/graph_layout.js" */
/** @import { CallGroup } from "./grouping.js" */
/** @import { NetworkWidget } from "./network.js" */
import { svg } from "../core/dom.js";
import { layOutGraph } from "../core/graph_layout.js";
import { EXPORT_FONT, FONT, GREY } from "../core/theme.js";
import { BOX_HEIGHT, BOX_WIDTH, CRITICAL_COLOUR, LayerBox } from "./box.js";

const ROW_PITCH = 72;
const TOP_MARGIN = 8;
const BOX_GAP = 12;
const MIN_ZOOM = 0.8; // A graph that would need less scrolls instead, or its text would be too small to read.

/**
 * @param {CallGroup[]} groups
 * @param {NetworkWidget} graph
 * @param {{ availableWidth: number, scale: number }} fit `scale` is the text's size relative to normal.
 */
export function drawGraph(groups, graph, { availableWidth, scale }) {
  const { points, edges, rowCount, width } = layOutGraph(groups, { nodeWidth: BOX_WIDTH, gap: BOX_GAP });
  const boxes = groups.map((group, index) => {
    const point = points[index];
    return new LayerBox(group, graph, { left: point.x - BOX_WIDTH / 2, top: topOf(point) });
  });

  const height = rowCount * ROW_PITCH;
  const zoom = Math.min(Math.max(availableWidth / width, MIN_ZOOM * scale), scale);
  const attributes = {
    viewBox: `0 0 ${width} ${height}`,
    width: width * zoom,
    height: height * zoom,
    "font-family": FONT,
    role: "group",
    "aria-label": "The layer graph",
  };
  const boxElements = boxes.map((box) => box.element);
  return { boxes, drawing: svg("svg", attributes, edges.map(drawEdge), boxElements) };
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
  copy.setAttribute("font-family", EXPORT_FONT);
  copy.prepend(svg("rect", { width: "100%", height: "100%", fill: "white" }));
  for (const toggle of copy.querySelectorAll(".lw-toggle")) toggle.remove();
  return new XMLSerializer().serializeToString(copy);
}

/** @param {LayoutPoint} point */
function topOf(point) {
  return TOP_MARGIN + point.row * ROW_PITCH;
}

/**
 * Draw an edge as a curve from each row to the next, and a straight line through each row that it passes.
 * @param {LayoutEdge<CallGroup>} edge
 */
function drawEdge({ source, target, points }) {
  let path = `M${points[0].x} ${topOf(points[0]) + BOX_HEIGHT}`;
  for (let i = 1; i < points.length; i++) {
    const point = points[i];
    const betweenRows = topOf(point) - (ROW_PITCH - BOX_HEIGHT) / 2;
    path += `C${points[i - 1].x} ${betweenRows} ${point.x} ${betweenRows} ${point.x} ${topOf(point)}`;
    if (point.isWaypoint) path += `v${BOX_HEIGHT}`;
  }
  const isCritical = target.isCritical && source === criticalInput(target);
  const stroke = isCritical ? { stroke: CRITICAL_COLOUR, "stroke-width": 2.2 } : { stroke: GREY, "stroke-width": 1 };
  return svg("path", { d: path, fill: "none", ...stroke });
}

/**
 * Return the input through which the critical path enters a group. An earlier critical input is only a shortcut.
 * @param {CallGroup} group
 */
function criticalInput(group) {
  const criticalInputs = [...group.inputs].filter((input) => input.isCritical);
  return criticalInputs.sort((a, b) => a.firstSite - b.firstSite).at(-1);
}
