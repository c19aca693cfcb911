/** @file One timeline's data: its kernels and operations as objects, and what can be counted from them. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { PanelData } from "./payload.js" */
import { maximum } from "../core/arrays.js";

/**
 * @typedef {object} Operation
 * @property {number} index
 * @property {string} name
 * @property {string} layer
 * @property {string} shapes
 * @property {number | null} site
 * @property {boolean} isCritical
 * @property {Operation[]} waitsFor
 * @property {Kernel[]} kernels
 */

/**
 * A text that is not known is empty.
 * @typedef {object} Kernel
 * @property {Panel} panel
 * @property {number} index
 * @property {number} startUs
 * @property {number} durationUs
 * @property {number} endUs
 * @property {number | null} serialUs
 * @property {number} lane
 * @property {string} name
 * @property {string} shortName
 * @property {string} kind
 * @property {string} layer
 * @property {string} phase
 * @property {string} launch
 * @property {number | null} fragment
 * @property {Operation | null} operation
 */

/** Python rounds both a start and a duration to 0.001 µs, so their sum may be off by this much. */
export const ROUNDING_US = 0.002;

export class Panel {
  /**
   * @param {PanelData} data
   * @param {(string | null)[]} strings
   */
  constructor(data, strings) {
    this.title = data.title;
    this.facts = data.detail.split(" · ");
    this.isPredicted = data.predicted;
    this.setsRange = data.setsRange;
    this.fragmentNoun = data.piece;
    this.laneNoun = data.laneNoun;
    this.laneNames = data.lanes;
    this.highPriorityLanes = data.highPriorityLanes;
    this.unmatchedLane = data.unmatchedLane;

    const text = (/** @type {number} */ id) => strings[id] ?? "";
    this.operations = readOperations(data, text);
    /** @type {Kernel[]} In order of start time. */
    this.kernels = data.start.map((startUs, index) => {
      const operationIndex = data.operation[index];
      return {
        panel: this,
        index,
        startUs,
        durationUs: data.duration[index],
        endUs: startUs + data.duration[index],
        serialUs: data.alone[index],
        lane: data.lane[index],
        name: text(data.name[index]),
        shortName: text(data.short[index]),
        kind: text(data.kind[index]),
        layer: text(data.layer[index]),
        phase: text(data.phase[index]),
        launch: text(data.launch[index]),
        fragment: data.fragment[index],
        operation: operationIndex === null ? null : (this.operations[operationIndex] ?? null),
      };
    });

    /** @type {Kernel[][]} */
    this.kernelsByLane = data.lanes.map(() => []);
    for (const kernel of this.kernels) {
      this.kernelsByLane[kernel.lane].push(kernel);
      kernel.operation?.kernels.push(kernel);
    }
    this.endUs = maximum(
      this.kernels.map((kernel) => kernel.endUs),
      0,
    );
    this.hasFragments = data.fragment.some(Boolean);
    this.hasCriticalPath = data.operations.critical.length > 0;
    this.maxConcurrency = maxConcurrency(this.kernels);
  }

  /** The number of lanes that the schedule planned. */
  get plannedLaneCount() {
    return this.laneNames.length - (this.unmatchedLane === null ? 0 : 1);
  }

  /**
   * Return a lane's name, with a star if it has high priority.
   * @param {number} lane
   */
  laneLabel(lane) {
    return this.highPriorityLanes.includes(lane) ? `${this.laneNames[lane]} ★` : this.laneNames[lane];
  }

  /**
   * Return a label such as "micro-batch 2", or "" for a kernel that works on no single part of the batch.
   * @param {Kernel} kernel
   */
  fragmentLabel(kernel) {
    return kernel.fragment === null ? "" : `${this.fragmentNoun} ${kernel.fragment}`;
  }

  /**
   * Return the mean number of kernels that run in each of `binCount` equal parts of a range.
   * @param {TimeRange} range
   * @param {number} binCount
   */
  meanConcurrency([fromUs, toUs], binCount) {
    const means = new Float64Array(binCount);
    const binUs = (toUs - fromUs) / binCount;
    for (const kernel of this.kernels) {
      const start = Math.max((kernel.startUs - fromUs) / binUs, 0);
      const end = Math.min((kernel.endUs - fromUs) / binUs, binCount);
      for (let bin = Math.floor(start); bin < end; bin++) means[bin] += Math.min(end, bin + 1) - Math.max(start, bin);
    }
    return [...means];
  }
}

/**
 * @param {PanelData} data
 * @param {(id: number) => string} text
 */
function readOperations({ operations: columns }, text) {
  const critical = new Set(columns.critical);
  /** @type {Operation[]} */
  const operations = columns.name.map((nameId, index) => ({
    index,
    name: text(nameId),
    layer: text(columns.layer[index]),
    shapes: text(columns.shapes[index]),
    site: columns.site[index],
    isCritical: critical.has(index),
    waitsFor: [],
    kernels: [],
  }));
  for (const operation of operations) {
    operation.waitsFor = (columns.waits[operation.index] ?? []).map((index) => operations[index]);
  }
  return operations;
}

/**
 * Return the largest number of kernels that run at once, and at least 1.
 * @param {Kernel[]} kernels In order of start time.
 */
function maxConcurrency(kernels) {
  const endsUs = Float64Array.from(kernels, (kernel) => kernel.endUs - ROUNDING_US).sort();
  let endedCount = 0;
  let maxRunning = 1;
  for (const [index, kernel] of kernels.entries()) {
    while (endsUs[endedCount] <= kernel.startUs) endedCount += 1;
    maxRunning = Math.max(maxRunning, index + 1 - endedCount);
  }
  return maxRunning;
}
