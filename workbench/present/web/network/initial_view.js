/** @file Chooses what the layer graph shows when it opens. */

/** @import { LayerBox } from "./box.js" */
/** @import { CallGroup } from "./grouping.js" */
/** @import { LayerCall, NetworkPayload } from "./payload.js" */
import { maximum, sum } from "../core/arrays.js";
import { parentModules, TOP_LEVEL } from "../core/layer_names.js";
import { groupCalls } from "./grouping.js";

/** The initial view expands modules until it has at least this many boxes. */
const MIN_INITIAL_BOXES = 8;
const MAX_INITIAL_BOXES = 64;
const MAX_INITIAL_ROW = 6;
/** Branches that hold less of the work than this are not worth opening a module for, or scrolling to. */
const MIN_PARALLEL_SHARE = 0.08;

/**
 * Choose the modules to expand: those that contain branches or repeated blocks, for as long as the graph stays small.
 * @param {NetworkPayload} network
 */
export function initiallyExpanded(network) {
  const { calls, repeats } = network;
  let expanded = new Set([TOP_LEVEL]);
  const groupsWith = (/** @type {Set<string>} */ modules) => groupCalls(network, modules, new Set()).groups;
  let widthSoFar = widestRow(groupsWith(expanded));
  /** @param {string} module */
  const expandIfItFits = (module) => {
    const candidate = new Set([...expanded, ...parentModules(module), module]);
    if (candidate.size === expanded.size) return;
    const groups = groupsWith(candidate);
    const width = widestRow(groups);
    // However many branches the first branching module has, they are worth showing.
    const fitsAcross = widthSoFar === 1 || width <= Math.max(widthSoFar, MAX_INITIAL_ROW);
    if (groups.length > MAX_INITIAL_BOXES || !fitsAcross) return;
    expanded = candidate;
    widthSoFar = width;
  };

  for (const module of branchingModules(calls).slice(0, MAX_INITIAL_BOXES)) expandIfItFits(module);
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
 * Return how many boxes the widest row has, with each box just below its lowest input.
 * @param {CallGroup[]} groups
 */
function widestRow(groups) {
  /** @type {Map<CallGroup, number>} */
  const rows = new Map();
  for (const group of groups) {
    rows.set(
      group,
      1 +
        maximum(
          [...group.inputs].map((input) => rows.get(input) ?? 0),
          0,
        ),
    );
  }
  return maximum(
    [...Map.groupBy(rows.values(), (row) => row).values()].map((row) => row.length),
    1,
  );
}

/**
 * Return the modules that contain branches, starting with the one that has the most parallel work.
 * @param {LayerCall[]} calls
 */
function branchingModules(calls) {
  /** @type {Map<string, LayerCall[]>} */
  const callsByModule = new Map();
  for (const call of calls) {
    for (const module of [...parentModules(call.layer), call.layer]) {
      if (!callsByModule.has(module)) callsByModule.set(module, []);
      callsByModule.get(module)?.push(call);
    }
  }
  return [...callsByModule]
    .filter(([module, moduleCalls]) => moduleCalls.some((call) => call.layer !== module))
    .map(([module, moduleCalls]) => ({
      module,
      work: parallelWork(moduleCalls),
      total: sum(moduleCalls.map((call) => call.cost ?? 1)),
    }))
    .filter(({ work, total }) => work > MIN_PARALLEL_SHARE * total)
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
