/** @file Draws which operation of a puzzle depends on which, from left to right. */

/** @import { LayoutEdge, LayoutPoint } from "../core/graph_layout.js" */
/** @import { PuzzleOperation } from "./payload.js" */
import { svg } from "../core/dom.js";
import { layOutGraph } from "../core/graph_layout.js";
import { GREY } from "../core/theme.js";
import { describeOperation, operationColour } from "./labels.js";

/** @typedef {{ operation: PuzzleOperation, inputs: Set<DependencyNode> }} DependencyNode */

const DIAMETER = 22;
const MAX_COLUMN_PITCH = 110;
const ARROWHEAD = "m-5 -3l5 3l-5 3";

/**
 * @param {PuzzleOperation[]} operations
 * @param {number} width
 */
export function dependencyChart(operations, width) {
  // The layout runs from the top down, and is transposed here: its rows become columns, and its x becomes y.
  const layout = layOutGraph(transitiveReduction(operations), { nodeWidth: DIAMETER, gap: 5 });
  const pitch = Math.min((width - 2 * DIAMETER) / (layout.rowCount - 1), MAX_COLUMN_PITCH);
  const arrows = layout.edges.map((edge) => drawArrow(edge, pitch));
  const circles = operations.map((operation, index) => {
    const { x, y } = centreOf(layout.points[index], pitch);
    return svg(
      "g",
      { "data-operation": index, transform: `translate(${x} ${y})` },
      svg("title", {}, describeOperation(operation, index)),
      svg("circle", { r: DIAMETER / 2, fill: operationColour(operation) }),
      svg("text", { y: 4.5, "text-anchor": "middle" }, String(index)),
    );
  });
  const attributes = { width, height: layout.width, role: "img", "aria-label": "Dependencies between the operations" };
  return svg("svg", attributes, arrows, circles);
}

/**
 * Return a node for each operation, without the dependencies that a longer path already implies.
 * @param {PuzzleOperation[]} operations Each comes after those that it depends on.
 */
function transitiveReduction(operations) {
  /** @type {DependencyNode[]} */
  const nodes = [];
  /** @type {Set<number>[]} */
  const ancestors = [];
  for (const operation of operations) {
    const implied = new Set(operation.after.flatMap((input) => [...ancestors[input]]));
    const direct = operation.after.filter((input) => !implied.has(input));
    ancestors.push(new Set([...implied, ...direct]));
    nodes.push({ operation, inputs: new Set(direct.map((input) => nodes[input])) });
  }
  return nodes;
}

/**
 * @param {LayoutPoint} point
 * @param {number} pitch The distance between columns.
 */
function centreOf(point, pitch) {
  return { x: DIAMETER + point.row * pitch, y: point.x };
}

/**
 * @param {LayoutEdge<DependencyNode>} edge
 * @param {number} pitch
 */
function drawArrow({ source, target, points }, pitch) {
  const centres = points.map((point) => centreOf(point, pitch));
  let path = `M${centres[0].x + DIAMETER / 2} ${centres[0].y}`;
  for (let i = 1; i < points.length; i++) {
    const { x, y } = centres[i];
    const middleX = x - pitch / 2;
    const endX = points[i].isWaypoint ? x : x - DIAMETER / 2 - 1;
    path += `C${middleX} ${centres[i - 1].y} ${middleX - 4} ${y} ${endX} ${y}`;
  }
  const isCritical = source.operation.critical && target.operation.critical;
  const stroke = isCritical ? { stroke: "currentColor", "stroke-width": 1.8 } : { stroke: GREY, "stroke-width": 1 };
  return svg("path", { d: path + ARROWHEAD, fill: "none", ...stroke });
}
