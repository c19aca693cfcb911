/** @file Draws which operation of a puzzle depends on which, from left to right. */

/** @import { LayoutEdge, Point } from "../core/graph_layout.js" */
/** @import { PuzzleOperation } from "./payload.js" */
import { last } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { curveThrough, layOutGraph } from "../core/graph_layout.js";
import { GREY } from "../core/theme.js";
import { describeOperation, operationColour } from "./labels.js";

/** @typedef {{ operation: PuzzleOperation, inputs: Set<DependencyNode> }} DependencyNode */

const DIAMETER = 22;
const COLUMN_GAP = 88; // In a narrow pane, the columns move closer together.
const MARGIN = 5;
const ARROWHEAD = "m-5 -3l5 3l-5 3";

/**
 * @param {PuzzleOperation[]} operations
 * @param {number} width
 */
export function dependencyChart(operations, width) {
  const nodes = transitiveReduction(operations);
  const layout = layOutGraph(nodes, {
    nodeWidth: DIAMETER,
    nodeHeight: DIAMETER,
    gap: 5,
    rankGap: COLUMN_GAP,
    direction: "LR",
  });
  const squeeze = Math.min((width - 2 * DIAMETER) / (layout.width - DIAMETER), 1);
  const place = (/** @type {Point} */ { x, y }) => ({ x: DIAMETER + (x - DIAMETER / 2) * squeeze, y: y + MARGIN });
  const arrows = layout.edges.map((edge) => drawArrow({ ...edge, points: edge.points.map(place) }));
  const circles = operations.map((operation, index) => {
    const { x, y } = place(layout.centres[index]);
    return svg(
      "g",
      { "data-operation": index, transform: `translate(${x} ${y})` },
      svg("title", {}, describeOperation(operation, index)),
      svg("circle", { r: DIAMETER / 2, fill: operationColour(operation) }),
      svg("text", { y: 4.5, "text-anchor": "middle" }, String(index)),
    );
  });
  const attributes = {
    width,
    height: layout.height + 2 * MARGIN,
    role: "img",
    "aria-label": "Dependencies between the operations",
  };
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

/** @param {LayoutEdge<DependencyNode>} edge */
function drawArrow({ source, target, points }) {
  const start = { x: points[0].x + DIAMETER / 2, y: points[0].y };
  const end = { x: last(points).x - DIAMETER / 2 - 1, y: last(points).y };
  const path = curveThrough([start, ...points.slice(1, -1), { x: end.x - 6, y: end.y }, end]);
  const isCritical = source.operation.critical && target.operation.critical;
  const stroke = isCritical ? { stroke: "currentColor", "stroke-width": 1.8 } : { stroke: GREY, "stroke-width": 1 };
  return svg("path", { d: path + ARROWHEAD, fill: "none", ...stroke });
}
