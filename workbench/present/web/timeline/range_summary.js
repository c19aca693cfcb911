/** @file Adds up what ran in a selected range of time. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Kernel, Panel } from "./panel.js" */
import { sum } from "../core/arrays.js";

/**
 * The kernels of one name.
 * @typedef {object} KernelTotal
 * @property {string} name
 * @property {number} calls
 * @property {number} totalUs
 * @property {Kernel} longest
 */

/**
 * Return the time in a range for which one kernel or more ran, and two or more, and the kernels that ran.
 * Only the part of a kernel that lies in the range counts. On the host, nested operators count once.
 * @param {Panel} panel
 * @param {TimeRange} range
 */
export function summariseRange(panel, range) {
  const [fromUs, toUs] = range;
  const kernels = panel.kernels.filter(({ startUs, endUs, kind }) => kind && startUs < toUs && endUs > fromUs);
  return { kernels, ...concurrency(panel.isHost ? outermost(kernels) : kernels, range) };
}

/**
 * Group kernels by name, with the largest total time in the range first.
 * @param {Kernel[]} kernels
 * @param {TimeRange} range
 * @returns {KernelTotal[]}
 */
export function totalsByName(kernels, [fromUs, toUs]) {
  const timeUs = (/** @type {Kernel} */ kernel) => Math.min(kernel.endUs, toUs) - Math.max(kernel.startUs, fromUs);
  return [...Map.groupBy(kernels, ({ shortName }) => shortName)]
    .map(([name, calls]) => ({
      name,
      calls: calls.length,
      totalUs: sum(calls.map(timeUs)),
      longest: calls.reduce((longest, kernel) => (timeUs(kernel) > timeUs(longest) ? kernel : longest)),
    }))
    .sort((a, b) => b.totalUs - a.totalUs);
}

/**
 * Return the parts of the host's bars that no earlier bar of the same thread covers.
 * @param {Kernel[]} bars In order of start time.
 */
function outermost(bars) {
  /** @type {Map<number, number>} */
  const busyUntilUs = new Map();
  return bars.flatMap(({ track, startUs, endUs }) => {
    const uncoveredFromUs = Math.max(busyUntilUs.get(track) ?? startUs, startUs);
    if (endUs <= uncoveredFromUs) return [];
    busyUntilUs.set(track, endUs);
    return [{ startUs: uncoveredFromUs, endUs }];
  });
}

/**
 * @param {{ startUs: number, endUs: number }[]} intervals
 * @param {TimeRange} range
 */
function concurrency(intervals, [fromUs, toUs]) {
  // Whole nanoseconds, or an end at 100.7 + 0.2 would overlap a start at 100.9.
  const clippedNs = (/** @type {number} */ us) => Math.round(1000 * Math.min(Math.max(us, fromUs), toUs));
  const startsNs = Float64Array.from(intervals, ({ startUs }) => clippedNs(startUs)).sort();
  const endsNs = Float64Array.from(intervals, ({ endUs }) => clippedNs(endUs)).sort();
  let busyNs = 0;
  let overlapNs = 0;
  let previousNs = 0;
  let started = 0;
  let ended = 0;
  while (ended < endsNs.length) {
    const isStart = started < startsNs.length && startsNs[started] <= endsNs[ended];
    const nowNs = isStart ? startsNs[started] : endsNs[ended];
    if (started - ended >= 1) busyNs += nowNs - previousNs;
    if (started - ended >= 2) overlapNs += nowNs - previousNs;
    previousNs = nowNs;
    if (isStart) {
      started += 1;
    } else {
      ended += 1;
    }
  }
  return { busyUs: busyNs / 1000, overlapUs: overlapNs / 1000 };
}
