/** @file Groups layer calls into the boxes of the graph, according to what is expanded and what is folded. */

/** @import { LayerCall, NetworkPayload, Repeat, StepTask, Work } from "./payload.js" */
import { last, sum } from "../core/arrays.js";
import { parentModules } from "../core/layer_names.js";

/** The frame around a repeat. Folded, it holds one block, whose boxes stand for those of every block. */
export class RepeatFrame {
  /** @type {RepeatFrame | undefined} The frame around this one. */
  cluster;
  /** @type {CallGroup[]} Those inside it, at any depth. */
  groups = [];

  /**
   * @param {number} index The repeat's position in the payload.
   * @param {Repeat} repeat
   * @param {boolean} isFolded
   */
  constructor(index, repeat, isFolded) {
    this.index = index;
    this.repeat = repeat;
    this.isFolded = isFolded;
  }
}

/** What one box stands for: the calls in a collapsed module or of one layer, or else a task. */
export class CallGroup {
  /** @type {LayerCall[]} Those of a folded repeat's first block. */
  shownCalls = [];
  /** @type {LayerCall[]} Those of every block. */
  calls = [];
  /** @type {StepTask | undefined} */
  task;
  /** @type {Set<CallGroup>} */
  inputs = new Set();
  /** @type {RepeatFrame | undefined} The innermost frame around it. */
  cluster;
  /** @type {RepeatFrame | undefined} The folded repeat of which it is the only box. */
  badge;
  /** @type {[first: number, last: number][]} The sites of its calls. */
  siteRanges = [];

  /**
   * @param {string} module
   * @param {boolean} isInlineCode Whether this is work that an expanded module does itself, outside its submodules.
   */
  constructor(module, isInlineCode) {
    this.module = module;
    this.isInlineCode = isInlineCode;
  }

  /** @returns {Work[]} */
  get work() {
    return this.task ? [this.task] : this.calls;
  }

  /** @returns {number | undefined} */
  get firstSite() {
    return this.calls[0]?.site;
  }

  /** Whether it hides the calls of submodules. */
  get isCollapsed() {
    return this.shownCalls.some((call) => call.layer !== this.module);
  }

  /** How many folded blocks it adds up. */
  get repeatCount() {
    return this.task ? 1 : this.calls.length / this.shownCalls.length;
  }

  get isCritical() {
    return this.calls.some((call) => call.onPath);
  }

  get isFused() {
    return this.work.every((work) => work.fused);
  }

  get costUs() {
    return sum(this.work.map((work) => work.cost ?? 0));
  }

  get criticalUs() {
    return sum(this.work.map((work) => work.critical ?? 0));
  }

  /** The lane that ran most of its forward pass, or 0 if it has not been timed. */
  get mainLane() {
    /** @type {Record<string, number>} */
    const timesUs = { 0: 0 };
    for (const work of this.work) {
      for (const [lane, us] of Object.entries(work.lanes ?? {})) timesUs[lane] = (timesUs[lane] ?? 0) + us;
    }
    return Number(Object.keys(timesUs).reduce((best, lane) => (timesUs[lane] > timesUs[best] ? lane : best)));
  }

  /** @param {number | null | undefined} site */
  contains(site) {
    return site != null && this.siteRanges.some(([first, last]) => site >= first && site <= last);
  }

  /** @param {CallGroup} other A later group of the same module. If they share a layer, it is a second call. */
  canAbsorb(other) {
    const layers = new Set(this.shownCalls.map((call) => call.layer));
    if (this.cluster !== other.cluster || other.shownCalls.some((call) => layers.has(call.layer))) return false;
    return !other.#dependsOn(this) && !this.#dependsOn(other);
  }

  /** @param {CallGroup} other */
  absorb(other) {
    this.shownCalls.push(...other.shownCalls);
    this.calls.push(...other.calls);
    this.siteRanges.push(...other.siteRanges);
    for (const input of other.inputs) this.inputs.add(input);
  }

  /** @param {CallGroup} other */
  #dependsOn(other) {
    const reached = new Set(this.inputs);
    for (const group of reached) {
      for (const input of group.inputs) reached.add(input);
    }
    return reached.has(other);
  }
}

/**
 * Return the groups, and the frames around them. A module that is called twice appears twice.
 * @param {NetworkPayload} network
 * @param {Set<string>} expanded
 * @param {Set<number>} unfolded The indices of the repeats whose every block is drawn.
 */
export function groupCalls({ calls, repeats, tasks }, expanded, unfolded) {
  const { frames, shownAs, frameOf } = foldRepeats(calls.length, repeats, expanded, unfolded);
  /** @type {CallGroup[]} */
  let groups = [];
  /** @type {Map<number, CallGroup>} */
  const groupAtSite = new Map();
  for (const [index, call] of calls.entries()) {
    const isShown = shownAs[index] === index;
    if (isShown) {
      const module = parentModules(call.layer).find((parent) => !expanded.has(parent)) ?? call.layer;
      const isInlineCode = expanded.has(module);
      const previous = groups.at(-1);
      if (isInlineCode || previous?.module !== module || previous.cluster !== frameOf[index]) {
        groups.push(new CallGroup(module, isInlineCode));
      }
      last(groups).cluster = frameOf[index];
      last(groups).shownCalls.push(call);
    }
    const group = groupAtSite.get(calls[shownAs[index]].site) ?? last(groups);
    if (index > 0 && group.calls.at(-1) === calls[index - 1]) {
      last(group.siteRanges)[1] = call.site;
    } else {
      group.siteRanges.push([call.site, call.site]);
    }
    group.calls.push(call);
    groupAtSite.set(call.site, group);
  }

  for (const group of groups) {
    for (const site of group.shownCalls.flatMap((call) => call.after)) {
      const input = groupAtSite.get(site);
      if (input && input !== group) group.inputs.add(input);
    }
  }
  groups = mergeParts(groups);
  for (const group of groups) {
    for (let frame = group.cluster; frame; frame = frame.cluster) frame.groups.push(group);
  }
  for (const group of groups) {
    if (group.cluster?.groups.length !== 1) continue;
    group.badge = group.cluster;
    group.cluster = group.badge.cluster;
  }
  addTasks(groups, tasks);
  return { groups, frames: frames.filter((frame) => frame.groups[0].badge !== frame) };
}

/**
 * Merge the groups that are different parts of one collapsed module, where that makes no cycle. The layers of a
 * ModuleList, for one, are often called with the parent's own code between them.
 * @param {CallGroup[]} groups
 */
function mergeParts(groups) {
  /** @type {Map<string, CallGroup>} */
  const latest = new Map();
  return groups.filter((group) => {
    if (!group.isCollapsed) return true;
    const earlier = latest.get(group.module);
    if (!earlier?.canAbsorb(group)) {
      latest.set(group.module, group);
      return true;
    }
    earlier.absorb(group);
    for (const reader of groups) {
      if (reader.inputs.delete(group)) reader.inputs.add(earlier);
    }
    return false;
  });
}

/**
 * Return a frame for each repeat in sight and, for each call, its frame and the index of the call that stands for it.
 * @param {number} callCount
 * @param {Repeat[]} repeats
 * @param {Set<string>} expanded
 * @param {Set<number>} unfolded
 */
function foldRepeats(callCount, repeats, expanded, unfolded) {
  const shownAs = Array.from({ length: callCount }, (_, index) => index);
  /** @type {(RepeatFrame | undefined)[]} */
  const frameOf = Array(callCount);
  const frames = [];
  for (const [index, repeat] of repeats.entries()) {
    const { parent, start, length, count } = repeat;
    const isInSight = parent === "" || [...parentModules(parent), parent].every((module) => expanded.has(module));
    if (!isInSight || shownAs[start] !== start) continue;

    const frame = new RepeatFrame(index, repeat, !unfolded.has(index));
    const stop = start + length * count;
    frame.cluster = frameOf[start];
    frameOf.fill(frame, start, stop);
    frames.push(frame);
    if (!frame.isFolded) continue;
    for (const [call, shown] of shownAs.entries()) {
      if (shown >= start && shown < stop) shownAs[call] = start + ((shown - start) % length);
    }
  }
  return { frames, shownAs, frameOf };
}

/**
 * Add a group for each task. One that loads the batch leads to the first layer, and the others follow the loss.
 * @param {CallGroup[]} groups
 * @param {StepTask[]} tasks
 */
function addTasks(groups, tasks) {
  const firstLayer = groups.at(0);
  let previous = groups.at(-1);
  for (const task of tasks) {
    const group = new CallGroup(task.layer, false);
    group.task = task;
    groups.push(group);
    if (task.isInput) {
      firstLayer?.inputs.add(group);
    } else {
      if (previous) group.inputs.add(previous);
      previous = group;
    }
  }
}
