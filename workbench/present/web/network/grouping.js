/** @file Groups layer calls into the boxes of the graph, according to which modules are expanded. */

/** @import { LayerCall } from "./payload.js" */
import { last, maximum, sum } from "../core/arrays.js";
import { parentModules, TOP_LEVEL } from "../core/layer_names.js";

/** The initial view expands modules until it has at least this many boxes. */
const MIN_INITIAL_BOXES = 6;

/** Consecutive calls that share a box: those inside a collapsed module, or else those of one layer. */
export class CallGroup {
  /** @type {LayerCall[]} */
  calls = [];
  /** @type {Set<CallGroup>} */
  inputs = new Set();

  /**
   * @param {string} module
   * @param {boolean} isInlineCode Whether this is work that an expanded module does itself, outside its submodules.
   */
  constructor(module, isInlineCode) {
    this.module = module;
    this.isInlineCode = isInlineCode;
  }

  get firstSite() {
    return this.calls[0].site;
  }

  get lastSite() {
    return last(this.calls).site;
  }

  /** Whether it hides the calls of submodules. */
  get isCollapsed() {
    return this.calls.some((call) => call.layer !== this.module);
  }

  get isCritical() {
    return this.calls.some((call) => call.onPath);
  }

  get costUs() {
    return sum(this.calls.map((call) => call.cost ?? 0));
  }

  get criticalUs() {
    return sum(this.calls.map((call) => call.critical ?? 0));
  }

  /** The lane that ran most of its forward pass, or 0 if it has not been timed. */
  get mainLane() {
    /** @type {Record<string, number>} */
    const timesUs = { 0: 0 };
    for (const call of this.calls) {
      for (const [lane, us] of Object.entries(call.lanes ?? {})) timesUs[lane] = (timesUs[lane] ?? 0) + us;
    }
    return Number(Object.keys(timesUs).reduce((best, lane) => (timesUs[lane] > timesUs[best] ? lane : best)));
  }

  /** @param {number | null | undefined} site */
  contains(site) {
    return site != null && site >= this.firstSite && site <= this.lastSite;
  }

  /**
   * Return whether `other` is this group or feeds into it, directly or not.
   * @param {CallGroup} other
   */
  dependsOn(other) {
    /** @type {Set<CallGroup>} */
    const reached = new Set([this]);
    for (const group of reached) {
      for (const input of group.inputs) reached.add(input);
    }
    return reached.has(other);
  }
}

/**
 * Only consecutive calls are merged. So a module that is called twice appears twice, and the graph has no cycle.
 * @param {LayerCall[]} calls
 * @param {Set<string>} expanded
 */
export function groupCalls(calls, expanded) {
  /** @type {CallGroup[]} */
  const groups = [];
  /** @type {Map<number, CallGroup>} */
  const groupAtSite = new Map();
  for (const call of calls) {
    const module = parentModules(call.layer).find((parent) => !expanded.has(parent)) ?? call.layer;
    const isInlineCode = expanded.has(module);
    if (isInlineCode || groups.at(-1)?.module !== module) groups.push(new CallGroup(module, isInlineCode));
    const group = last(groups);
    group.calls.push(call);
    groupAtSite.set(call.site, group);
    for (const site of call.after) {
      const input = groupAtSite.get(site);
      if (input && input !== group) group.inputs.add(input);
    }
  }

  // A fused kernel is listed under its first layer, and may read a later one: a BatchNorm that also adds the shortcut.
  for (const group of groups) {
    const laterSites = group.calls.flatMap((call) => call.after.filter((site) => site > call.site));
    for (const site of laterSites) {
      const input = groupAtSite.get(site);
      if (input && !input.dependsOn(group)) group.inputs.add(input);
    }
  }
  return groups;
}

/**
 * Choose the modules to expand at first: those that contain branches, for as long as the graph stays small.
 * @param {LayerCall[]} calls
 */
export function initiallyExpanded(calls) {
  const maxBoxes = Math.min(Math.max(64, calls.length / 8), 160);
  let expanded = new Set([TOP_LEVEL]);
  /** @param {string[]} modules */
  const expandIfItFits = (modules) => {
    const candidate = new Set([...expanded, ...modules]);
    if (candidate.size > expanded.size && groupCalls(calls, candidate).length <= maxBoxes) expanded = candidate;
  };

  for (const module of branchingModules(calls).slice(0, maxBoxes)) expandIfItFits([...parentModules(module), module]);

  for (;;) {
    const groups = groupCalls(calls, expanded);
    if (groups.length >= MIN_INITIAL_BOXES) break;
    const sizeBefore = expanded.size;
    for (const group of groups) {
      if (group.isCollapsed) expandIfItFits([group.module]);
    }
    if (expanded.size === sizeBefore) break;
  }
  return [...expanded];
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
