/** @file Chooses what the layer graph shows when it opens. */

/** @import { LayerBox } from "./box.js" */
/** @import { LayerCall, NetworkPayload } from "./payload.js" */
import { maximum, sum } from "../core/arrays.js";
import { parentModules, TOP_LEVEL } from "../core/layer_names.js";
import { groupCalls } from "./grouping.js";

/** The initial view expands modules until it has at least this many boxes. */
const MIN_INITIAL_BOXES = 8;
const MIN_PARALLEL_SHARE = 0.05;

/**
 * Choose the modules to expand: those that contain branches or repeated blocks, for as long as the graph stays small.
 * @param {NetworkPayload} network
 */
export function initiallyExpanded(network) {
  const { calls, repeats } = network;
  const maxBoxes = Math.min(Math.max(64, calls.length / 16), 100);
  let expanded = new Set([TOP_LEVEL]);
  const groupsWith = (/** @type {Set<string>} */ modules) => groupCalls(network, modules, new Set()).groups;
  /** @param {string} module */
  const expandIfItFits = (module) => {
    const candidate = new Set([...expanded, ...parentModules(module), module]);
    if (candidate.size > expanded.size && groupsWith(candidate).length <= maxBoxes) expanded = candidate;
  };

  for (const module of branchingModules(calls).slice(0, maxBoxes)) expandIfItFits(module);
  for (const { parent } of repeats) {
    if (parent) expandIfItFits(parent);
  }
  // A network that is mostly one repeated block, as a transformer is, shows the inside of that block.
  for (const { parent, start, length, count } of repeats) {
    const block = parentModules(calls[start].layer).find((module) => module.length > parent.length);
    if (block && length * count > calls.length / 2) expandIfItFits(block);
  }

  for (;;) {
    const groups = groupsWith(expanded);
    if (groups.length >= MIN_INITIAL_BOXES) break;
    const sizeBefore = expanded.size;
    for (const group of groups) {
      if (group.isCollapsed) expandIfItFits(group.module);
    }
    if (expanded.size === sizeBefore) break;
  }
  return [...expanded];
}

/**
 * Return the boxes where the network branches: the first row with at least half as much parallel work as any row.
 * Return none if the rows side by side hold only a sliver of the time.
 * @param {LayerBox[]} boxes
 */
export function firstBranches(boxes) {
  const rows = [...Map.groupBy(boxes, (box) => box.bounds.y).values()].sort((a, b) => a[0].bounds.y - b[0].bounds.y);
  const parallelUs = rows.map((row) => {
    const costsUs = row.map((box) => box.group.costUs);
    return sum(costsUs) - maximum(costsUs, 0);
  });
  if (sum(parallelUs) <= MIN_PARALLEL_SHARE * sum(boxes.map((box) => box.group.costUs))) return [];
  const thresholdUs = maximum(parallelUs, 0) / 2;
  return rows.find((_, index) => parallelUs[index] >= thresholdUs) ?? [];
}

/**
 * Return the modules that contain branches, starting with the one that has the most parallel work.
 * @param {LayerCall[]} calls
 */
function branchingModules(calls) {
  /** @type {Map<string, LayerCall[]>} */
  const callsByModule = new Map();
  for (const call of calls) {
    for (const module of parentModules(call.layer)) {
      if (!callsByModule.has(module)) callsByModule.set(module, []);
      callsByModule.get(module)?.push(call);
    }
  }
  return [...callsByModule]
    .map(([module, moduleCalls]) => ({ module, work: parallelWork(moduleCalls) }))
    .filter(({ work }) => work > 0)
    .sort((a, b) => b.work - a.work)
    .map(({ module }) => module);
}

/**
 * Return the total cost of some calls minus that of their longest chain. It is 0 if they form a single chain.
 * @param {LayerCall[]} calls
 */
function parallelWork(calls) {
  /** @type {Map<number, number>} */
  const finishTimes = new Map();
  let work = 0;
  for (const call of calls) {
    const cost = Math.round(call.cost ?? 1); // Whole numbers add up exactly.
    const inputTimes = call.after.map((site) => finishTimes.get(site) ?? 0);
    finishTimes.set(call.site, maximum(inputTimes, 0) + cost);
    work += cost;
  }
  return work - maximum([...finishTimes.values()], 0);
}
