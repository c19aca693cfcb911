/** @file Arithmetic on ranges of time. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Panel } from "./panel.js" */

const MIN_VIEW_US = 0.5;

/**
 * Return a range that shows all of these panels, with a small margin. The host may launch a step's work before 0.
 * @param {Panel[]} panels
 * @returns {TimeRange}
 */
export function rangeOf(panels) {
  const startsUs = panels.map(({ kernels }) => kernels[0]?.startUs ?? 0);
  return [Math.min(...startsUs, 0), 1.01 * Math.max(...panels.map(({ windowEndUs }) => windowEndUs), 1)];
}

/**
 * Return a range moved, and if need be shortened, until it lies within `limits`.
 * @param {TimeRange} range
 * @param {TimeRange} limits
 * @returns {TimeRange}
 */
export function clampRange([fromUs, toUs], [firstUs, lastUs]) {
  const lengthUs = Math.min(Math.max(toUs - fromUs, MIN_VIEW_US), lastUs - firstUs);
  const startUs = Math.max(Math.min((fromUs + toUs - lengthUs) / 2, lastUs - lengthUs), firstUs);
  return [Number(startUs.toFixed(3)), Number((startUs + lengthUs).toFixed(3))];
}

/**
 * Return a range with `share` of its length added on either side.
 * @param {TimeRange} range
 * @param {number} share
 * @returns {TimeRange}
 */
export function padRange([fromUs, toUs], share) {
  return [fromUs - share * (toUs - fromUs), toUs + share * (toUs - fromUs)];
}
