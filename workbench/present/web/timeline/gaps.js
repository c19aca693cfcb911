/** @file Finds the gap at a point of a lane, and says why the lane was idle, from the kernel that ended the gap. */

/** @import { Kernel, Panel } from "./panel.js" */
import { formatDuration, plural, truncate } from "../core/format.js";
import { summariseRange } from "./range_summary.js";
import { linksOf } from "./relations.js";

/**
 * @typedef {object} Gap
 * @property {Panel} panel
 * @property {number} lane
 * @property {number} startUs
 * @property {number} endUs
 * @property {Kernel | null} previous
 * @property {Kernel | null} next
 */

/**
 * @typedef {object} GapReason
 * @property {string} cause A few words.
 * @property {string} evidence Whole sentences.
 * @property {Kernel | null} [source] What the next kernel was waiting for.
 */

/** A queued kernel usually starts within this time of the end of what it waited for. */
const START_LATENCY_US = 5;
const MAX_NAME_LENGTH = 60;

/**
 * Return the gap that holds a time, or null if the lane was busy then, or if its step was over.
 * @param {Panel} panel
 * @param {number} lane
 * @param {number} timeUs
 * @returns {Gap | null}
 */
export function gapAt(panel, lane, timeUs) {
  if (panel.isHost || lane === panel.unmatchedLane || !(timeUs >= 0 && timeUs <= panel.windowEndUs)) return null;
  const track = panel.tracks[lane];
  /** @type {Kernel | null} */
  let previous = null;
  /** @type {Kernel | null} */
  let next = null;
  for (const kernel of panel.kernelsOfTrack(track)) {
    if (kernel.startUs > timeUs) {
      next = kernel;
      break;
    }
    if (kernel.endUs > timeUs) return null;
    if (!previous || kernel.endUs > previous.endUs) previous = kernel;
  }
  const startUs = previous?.endUs ?? 0;
  return { panel, lane: track, startUs, endUs: next?.startUs ?? panel.windowEndUs, previous, next };
}

/**
 * @param {Gap} gap
 * @returns {GapReason}
 */
export function explainGap(gap) {
  const { panel, next } = gap;
  if (!next) return { cause: "no work left", evidence: `This ${panel.laneNoun} ran nothing more in the time shown.` };
  return panel.isTrace ? tracedReason(gap, next) : plannedReason(gap, next);
}

/**
 * Return the shortest text that identifies a kernel, such as "convolution in stem".
 * @param {Kernel} kernel
 */
export function nameOf({ operation, layer, shortName }) {
  return operation ? `${operation.name} in ${layer}` : truncate(shortName, MAX_NAME_LENGTH);
}

/**
 * Explain a gap in a run, whose plan says what each operation needs.
 * @param {Gap} gap
 * @param {Kernel} next
 * @returns {GapReason}
 */
function plannedReason(gap, next) {
  const { panel, previous, startUs, endUs } = gap;
  const lengthUs = endUs - startUs;
  const continuesOperation = next.operation !== null && next.operation === previous?.operation;
  const [awaited] = linksOf(next).filter(
    ({ from }) => from.endUs > startUs && from.endUs <= endUs + START_LATENCY_US && from.lane !== next.lane,
  );
  if (awaited && !continuesOperation) {
    const source = awaited.from;
    const delayUs = Math.max(endUs - source.endUs, 0);
    const delay = delayUs > START_LATENCY_US ? ` ${delayEvidence(panel, source.endUs, endUs)}` : "";
    return {
      cause: `waiting for ${source.layer} on ${panel.laneLabel(source.lane)}`,
      evidence:
        `Its next operation, ${nameOf(next)}, had to wait for ${nameOf(source)}, and started ` +
        `${formatDuration(delayUs)} after that finished.${delay}`,
      source,
    };
  }
  if (panel.isEager && (lengthUs > START_LATENCY_US || !panel.isOnGpu)) {
    return {
      cause: "waiting for Python",
      evidence: `Eager PyTorch starts each operation from Python, and had probably not yet reached ${nameOf(next)}.`,
    };
  }
  if (panel.isOnGpu && !panel.isEager && (!previous || previous.phase === "input") && next.phase !== "input") {
    return {
      cause: "the step was starting",
      evidence: `The batch is copied before the CUDA graph starts. Its first work here is ${nameOf(next)}.`,
    };
  }
  if (panel.isOnGpu && lengthUs <= START_LATENCY_US) return betweenKernels(next);
  return {
    cause: "ready, but not started",
    evidence: `Everything that ${nameOf(next)} needs had finished. ${delayEvidence(panel, startUs, endUs)}`,
  };
}

/**
 * Return what may have held up work that was ready to run.
 * @param {Panel} panel
 * @param {number} fromUs
 * @param {number} toUs
 */
function delayEvidence(panel, fromUs, toUs) {
  if (panel.isPredicted) return "The simulator adds a delay to each start and each wait.";
  if (!panel.isOnGpu) return `A ${panel.laneNoun} spends such time in Python, or waiting for its turn on a core.`;
  const { busyUs } = summariseRange(panel, [fromUs, toUs]);
  if (busyUs < (toUs - fromUs) / 2)
    return "The GPU was mostly idle meanwhile, so the delay was in starting the kernel.";
  return (
    `Other ${plural(panel.laneNoun)} kept the GPU busy meanwhile, so the kernel probably waited for free SMs, ` +
    "or behind their kernels in a hardware queue."
  );
}

/**
 * Explain a gap in a profiler trace. `stream_waits` in engine/analysis/traces/gaps.py has found its cause.
 * @param {Gap} gap
 * @param {Kernel} next
 * @returns {GapReason}
 */
function tracedReason(gap, next) {
  const { launchedBy, awaited } = next;
  const isBrief = gap.endUs - gap.startUs <= START_LATENCY_US;
  switch (next.waitCause) {
    case "host":
    case "synchronisation": {
      const activity = launchedBy && hostActivity(launchedBy, gap.startUs);
      const meanwhile = activity ? ` It spent most of that time in ${activity.name}.` : "";
      const late = `The CPU had not yet launched ${nameOf(next)}.${meanwhile}`;
      if (next.waitCause === "host") return { cause: "the CPU was late", evidence: late, source: launchedBy };
      const evidence = `The CPU had itself waited for the GPU, so nothing was queued. ${late}`;
      return { cause: "a synchronisation", evidence, source: launchedBy };
    }
    case "another stream": {
      const other = awaited ? `${nameOf(awaited)} on ${gap.panel.laneLabel(awaited.track)}` : "another stream's work";
      const evidence = `${nameOf(next)} started just after ${other} ended. It probably waited for that.`;
      return { cause: "waiting for another stream", evidence, source: awaited };
    }
    case "queued":
      if (isBrief) return betweenKernels(next);
      return {
        cause: "queued, but not started",
        evidence: `The CPU had launched ${nameOf(next)} in time, and the trace does not show what held it up.`,
        source: launchedBy,
      };
    default:
      if (isBrief) return betweenKernels(next);
      return { cause: "not recorded", evidence: `The launch of ${nameOf(next)} is not in the trace.` };
  }
}

/** @param {Kernel} next */
function betweenKernels(next) {
  return {
    cause: "the pause between two kernels",
    evidence: `Nothing held up ${nameOf(next)}. A GPU takes a few microseconds to start a kernel, even a queued one.`,
  };
}

/**
 * Return the innermost bar on the host that took most of the time up to a launch, preferring the launch's own thread.
 * @param {Kernel} launch
 * @param {number} fromUs
 */
function hostActivity(launch, fromUs) {
  const halfUs = (launch.endUs - fromUs) / 2;
  const covering = launch.panel.kernels.filter(
    (bar) => bar.kind && Math.min(bar.endUs, launch.endUs) - Math.max(bar.startUs, fromUs) > halfUs,
  );
  const onOtherThread = (/** @type {Kernel} */ bar) => Number(bar.track !== launch.track);
  return covering.sort((a, b) => onOtherThread(a) - onOtherThread(b) || a.durationUs - b.durationUs).at(0);
}
