/**
 * @file Lays out a directed acyclic graph in rows, from its inputs down (a Sugiyama layout).
 *
 *   1. Each node goes in the row below its lowest input.
 *   2. An edge that skips rows gets a waypoint in each of them, so that it passes between the nodes.
 *   3. Sweeps down and up move each point towards the mean x of its neighbours, without overlaps.
 */

import { last, maximum, sum } from "./arrays.js";

/**
 * @template Item
 * @typedef {object} LayoutEdge
 * @property {Item} source
 * @property {Item} target
 * @property {LayoutPoint[]} points The source's point, any waypoints, and the target's point.
 */

/**
 * @template Item
 * @typedef {object} GraphLayout
 * @property {LayoutPoint[]} points One for each node, in the order of the nodes.
 * @property {LayoutEdge<Item>[]} edges
 * @property {number} rowCount
 * @property {number} width
 */

/** @typedef {"above" | "below"} Side */

/** @type {Side[]} */
const SWEEPS = ["above", "below", "above", "below", "above"];

/** The position of a node, or of an edge's waypoint. */
export class LayoutPoint {
  /** The x of the centre. */
  x = 0;
  /** @type {LayoutPoint[]} */
  above = [];
  /** @type {LayoutPoint[]} */
  below = [];

  /**
   * @param {number} row
   * @param {number} width A waypoint's width is 0.
   */
  constructor(row, width) {
    this.row = row;
    this.width = width;
  }

  get isWaypoint() {
    return this.width === 0;
  }
}

/**
 * @template {{ inputs: Set<Item> }} Item
 * @param {Item[]} nodes
 * @param {{ nodeWidth: number, gap: number }} sizes
 * @returns {GraphLayout<Item>}
 */
export function layOutGraph(nodes, { nodeWidth, gap }) {
  /** @type {Map<Item, LayoutPoint>} */
  const nodePoints = new Map();
  /** @type {(node: Item) => LayoutPoint} */
  const pointOf = (node) => {
    let point = nodePoints.get(node);
    if (!point) {
      const inputRows = [...node.inputs].map((input) => pointOf(input).row);
      point = new LayoutPoint(maximum(inputRows, -1) + 1, nodeWidth);
      nodePoints.set(node, point);
    }
    return point;
  };
  const points = nodes.map(pointOf);

  const rowCount =
    maximum(
      points.map((point) => point.row),
      -1,
    ) + 1;
  /** @type {LayoutPoint[][]} */
  const rows = Array.from({ length: rowCount }, () => []);
  const edges = [];
  for (const target of nodes) {
    const point = pointOf(target);
    rows[point.row].push(point);
    for (const source of target.inputs) {
      edges.push({ source, target, points: connect(pointOf(source), point, rows) });
    }
  }

  for (const side of SWEEPS) {
    for (const row of side === "above" ? rows : rows.toReversed()) placeRow(row, side, gap);
  }

  const allPoints = rows.flat();
  const left = allPoints.reduce((least, point) => Math.min(least, point.x - point.width / 2), Infinity);
  for (const point of allPoints) point.x -= left - gap;
  const right = maximum(
    allPoints.map((point) => point.x + point.width / 2),
    0,
  );
  return { points, edges, rowCount, width: right + gap };
}

/**
 * Link two points through a new waypoint in each row between them, and return all the points of that path.
 * @param {LayoutPoint} source
 * @param {LayoutPoint} target
 * @param {LayoutPoint[][]} rows
 */
function connect(source, target, rows) {
  const path = [source];
  for (let row = source.row + 1; row < target.row; row++) {
    const waypoint = new LayoutPoint(row, 0);
    rows[row].push(waypoint);
    path.push(waypoint);
  }
  path.push(target);
  for (let i = 1; i < path.length; i++) {
    path[i].above.push(path[i - 1]);
    path[i - 1].below.push(path[i]);
  }
  return path;
}

/**
 * Move each point of a row as close to the mean of its neighbours on one side as the other points allow.
 *
 * This is the pool-adjacent-violators algorithm: points that would overlap merge into a tightly packed block,
 * which is shifted by the mean of the shifts that its points want.
 * @param {LayoutPoint[]} row
 * @param {Side} side
 * @param {number} gap
 */
function placeRow(row, side, gap) {
  for (const point of row) {
    const neighbours = point[side];
    if (neighbours.length > 0) point.x = sum(neighbours.map((neighbour) => neighbour.x)) / neighbours.length;
  }
  row.sort((a, b) => a.x - b.x);

  const packedX = [0];
  for (let i = 1; i < row.length; i++) packedX.push(packedX[i - 1] + (row[i - 1].width + row[i].width) / 2 + gap);

  /** @type {{ size: number, totalShift: number }[]} */
  const blocks = [];
  const meanShift = (/** @type {typeof blocks[number]} */ block) => block.totalShift / block.size;
  for (const [i, point] of row.entries()) {
    const block = { size: 1, totalShift: point.x - packedX[i] };
    while (blocks.length > 0 && meanShift(last(blocks)) > meanShift(block)) {
      block.size += last(blocks).size;
      block.totalShift += last(blocks).totalShift;
      blocks.pop();
    }
    blocks.push(block);
  }

  const shifts = blocks.flatMap((block) => Array(block.size).fill(meanShift(block)));
  for (const [i, point] of row.entries()) point.x = packedX[i] + shifts[i];
}
