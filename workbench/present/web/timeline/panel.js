/** @file One timeline's data: its kernels and operations as objects, and what can be counted from them. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { PanelData, WaitCause } from "./payload.js" */
import { maximum } from "../core/arrays.js";

/**
 * @typedef {object} Operation
 * @property {number} index
 * @property {string} name
 * @property {string} layer
 * @property {string} shapes
 * @property {number | null} site
 * @property {boolean} isCritical
 * @property {Operation[]} waitsFor Those on other lanes that the plan makes it wait for.
 * @property {Operation[]} after Those that it depends on.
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
 * @property {number} lane Its row.
 * @property {number} track The first row of its stream or thread, which in a trace may take several.
 * @property {string} name
 * @property {string} shortName
 * @property {string} kind
 * @property {string} layer
 * @property {string} phase
 * @property {string} launch
 * @property {number | null} fragment
 * @property {Operation | null} operation
 * @property {WaitCause | null} waitCause In a trace, why its stream was idle before it,
 * @property {Kernel | null} awaited the kernel that it probably waited for,
 * @property {Kernel | null} launchedBy and the call on the host that launched it.
 * @property {Kernel[]} launched For such a call, its kernels.
 */

/** Python rounds both a start and a duration to 0.001 µs, so their sum may be off by this much. */
export const ROUNDING_US = 0.002;

/**
 * Return the panels, with a trace's kernels linked to each other and to the host's calls.
 * @param {PanelData[]} payloads
 * @param {(string | null)[]} strings
 */
export function readPanels(payloads, strings) {
  const panels = payloads.map((data) => new Panel(data, strings));
  const calls = panels.find(({ isHost }) => isHost)?.kernels ?? [];
  for (const [position, { kernels }] of panels.entries()) {
    const { awaited, launchedBy } = payloads[position].trace ?? {};
    if (!awaited || !launchedBy) continue;
    for (const kernel of kernels) {
      kernel.awaited = kernels[awaited[kernel.index] ?? -1] ?? null;
      kernel.launchedBy = calls[launchedBy[kernel.index] ?? -1] ?? null;
      kernel.launchedBy?.launched.push(kernel);
    }
  }
  return panels;
}

export class Panel {
  #kernelsByTrack;

  /**
   * @param {PanelData} data
   * @param {(string | null)[]} strings
   */
  constructor(data, strings) {
    this.title = data.title;
    this.facts = data.detail.split(" · ");
    this.isPredicted = data.predicted;
    this.isEager = data.eager;
    this.isOnGpu = data.onGpu;
    this.isTrace = Boolean(data.trace);
    this.isHost = data.trace?.isHost ?? false;
    this.tracks = data.trace?.tracks ?? [...data.lanes.keys()];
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
        track: this.tracks[data.lane[index]],
        name: text(data.name[index]),
        shortName: text(data.short[index]),
        kind: text(data.kind[index]),
        layer: text(data.layer[index]),
        phase: text(data.phase[index]),
        launch: text(data.launch[index]),
        fragment: data.fragment[index],
        operation: operationIndex === null ? null : (this.operations[operationIndex] ?? null),
        waitCause: data.trace?.cause?.[index] ?? null,
        awaited: null,
        launchedBy: null,
        launched: [],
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
    this.windowEndUs = Math.max(data.trace?.windowEndUs ?? 0, this.endUs);
    this.#kernelsByTrack = Map.groupBy(this.kernels, ({ track }) => track);
    this.hasFragments = data.fragment.some(Boolean);
    this.hasCriticalPath = data.operations.critical.length > 0;
    this.maxConcurrency = this.isHost ? 1 : maxConcurrency(this.kernels);
  }

  /** The title, which says so if the panel is a prediction. */
  get fullTitle() {
    return this.isPredicted ? `PREDICTED · ${this.title}` : this.title;
  }

  /** What a bar stands for. */
  get barNoun() {
    if (this.isHost) return "call";
    return this.isOnGpu && !this.isPredicted ? "kernel" : "operation";
  }

  /**
   * Return the kernels of one stream or thread, in order of start time.
   * @param {number} track
   */
  kernelsOfTrack(track) {
    return this.#kernelsByTrack.get(track) ?? [];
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
      if (kernel.startUs > toUs) break;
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
    after: [],
    kernels: [],
  }));
  for (const operation of operations) {
    operation.waitsFor = (columns.waits[operation.index] ?? []).map((index) => operations[index]);
    operation.after = columns.after[operation.index].map((index) => operations[index]);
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
