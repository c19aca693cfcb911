/** @file Lays out a directed graph with dagre, the layout that Netron uses. */

import { layout } from "netron/dagre.js";
import { last } from "./arrays.js";

/** @typedef {{ x: number, y: number }} Point */

/** @typedef {{ x: number, y: number, width: number, height: number }} Rectangle `x` and `y` are its top left corner. */

/**
 * A set of nodes that stay together, inside a rectangle that no other node enters.
 * @typedef {{ cluster?: Cluster }} Cluster `cluster` is the one around it.
 */

/**
 * @template Item
 * @typedef {object} LayoutEdge
 * @property {Item} source
 * @property {Item} target
 * @property {Point[]} points The source's centre, the bends, and the target's centre.
 */

/**
 * @template Item
 * @typedef {object} GraphLayout
 * @property {Point[]} centres One for each node, in the order of the nodes.
 * @property {LayoutEdge<Item>[]} edges
 * @property {Rectangle[]} clusters In the order of the clusters.
 * @property {number} width
 * @property {number} height
 */

/** Above this many nodes, dagre's default way of assigning ranks takes many seconds. */
const MAX_NODES_FOR_NETWORK_SIMPLEX = 600;

/**
 * @template {{ inputs: Set<Item>, cluster?: Cluster }} Item
 * @param {Item[]} nodes
 * @param {{ nodeWidth: number, nodeHeight: number, gap: number, rankGap: number, direction: "TB" | "LR" }} options
 *   `gap` separates the nodes of one rank, and `direction` is top to bottom or left to right.
 * @param {Cluster[]} clusters
 * @returns {GraphLayout<Item>}
 */
export function layOutGraph(nodes, { nodeWidth, nodeHeight, gap, rankGap, direction }, clusters = []) {
  /** @type {Map<Cluster | undefined, string>} */
  const ids = new Map([...nodes, ...clusters].map((item, index) => [item, String(index)]));
  const dagreNode = (/** @type {Cluster} */ item, width = 0, height = 0) => ({
    v: ids.get(item),
    parent: ids.get(item.cluster),
    x: 0,
    y: 0,
    width,
    height,
  });
  const placedNodes = nodes.map((node) => dagreNode(node, nodeWidth, nodeHeight));
  const placedClusters = clusters.map((cluster) => dagreNode(cluster));
  const links = nodes.flatMap((target) => [...target.inputs].map((source) => ({ source, target })));
  /** @type {{ v?: string, w?: string, points: Point[] }[]} */
  const routes = links.map(({ source, target }) => ({ v: ids.get(source), w: ids.get(target), points: [] }));

  const ranker = nodes.length > MAX_NODES_FOR_NETWORK_SIMPLEX ? "tight-tree" : "network-simplex";
  const options = { nodesep: gap, edgesep: gap, ranksep: rankGap, rankdir: direction, ranker };
  const size = { width: 0, height: 0 };
  layout([...placedNodes, ...placedClusters], routes, options, size);

  const centres = placedNodes.map(({ x, y }) => ({ x, y }));
  const edges = links.map((link, index) => {
    const { v, w, points } = routes[index];
    return { ...link, points: [centres[Number(v)], ...points.slice(1, -1), centres[Number(w)]] };
  });
  const rectangles = placedClusters.map(({ x, y, width, height }) => ({
    x: x - width / 2,
    y: y - height / 2,
    width,
    height,
  }));
  return { centres, edges, clusters: rectangles, width: size.width, height: size.height };
}

/**
 * Return an SVG path from the first point to the last, which rounds off the corners at the points between them.
 * @param {Point[]} points
 */
export function curveThrough(points) {
  let path = `M${points[0].x} ${points[0].y}`;
  for (let i = 1; i < points.length - 1; i++) {
    const [before, corner, after] = points.slice(i - 1, i + 2);
    path += `L${(before.x + corner.x) / 2} ${(before.y + corner.y) / 2}`;
    path += `Q${corner.x} ${corner.y} ${(corner.x + after.x) / 2} ${(corner.y + after.y) / 2}`;
  }
  return `${path}L${last(points).x} ${last(points).y}`;
}
