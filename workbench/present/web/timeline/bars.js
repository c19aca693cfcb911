/** @file Turns the kernels in view into few enough bars for Plotly to draw quickly. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Highlight } from "./highlight.js" */
/** @import { Kernel, Panel } from "./panel.js" */

/**
 * One kernel, or several narrow neighbours on a lane.
 * @typedef {object} Bar
 * @property {Kernel} kernel The longest one, which gives the bar its colour.
 * @property {number} kernelCount
 * @property {number} startUs
 * @property {number} endUs
 * @property {number} busyUs The sum of the kernels' durations.
 * @property {boolean} isHighlighted
 */

// The time that Plotly needs for a zoom grows with the number of bars.
const MAX_BARS = 750;
const MAX_MERGE_PIXELS = 64;
const MERGE_GROWTH = 1.4;

/**
 * Return the bars in a range. Wider and wider kernels are merged until there are few enough.
 * @param {Panel[]} panels
 * @param {TimeRange} range
 * @param {number} usPerPixel
 * @param {Highlight} highlight
 */
export function visibleBars(panels, range, usPerPixel, highlight) {
  const lanes = panels.flatMap((panel) => panel.kernelsByLane);
  /** @param {number} narrowUs */
  const mergeBelow = (narrowUs) => lanes.flatMap((kernels) => laneBars(kernels, range, narrowUs, highlight));

  let bars = mergeBelow(0);
  for (let pixels = 0.5; bars.length > MAX_BARS && pixels < MAX_MERGE_PIXELS; pixels *= MERGE_GROWTH) {
    bars = mergeBelow(pixels * usPerPixel);
  }
  return bars;
}

/**
 * Return one lane's bars. Neighbours that are shorter than `narrowUs` share a bar of up to twice that length.
 * @param {Kernel[]} kernels
 * @param {TimeRange} range
 * @param {number} narrowUs
 * @param {Highlight} highlight
 */
function laneBars(kernels, [fromUs, toUs], narrowUs, highlight) {
  /** @type {Bar[]} */
  const bars = [];
  /** @type {Bar | null} The last bar, if more kernels may join it. */
  let openBar = null;
  for (const kernel of kernels) {
    const { startUs, endUs, durationUs } = kernel;
    if (startUs > toUs) break;
    if (endUs < fromUs) continue;

    const isNarrow = durationUs < narrowUs;
    const isHighlighted = highlight.has(kernel);
    if (isNarrow && openBar?.isHighlighted === isHighlighted && endUs - openBar.startUs <= 2 * narrowUs) {
      openBar.endUs = Math.max(openBar.endUs, endUs);
      openBar.busyUs += durationUs;
      openBar.kernelCount += 1;
      if (durationUs > openBar.kernel.durationUs) openBar.kernel = kernel;
    } else {
      /** @type {Bar} */
      const bar = { kernel, kernelCount: 1, startUs, endUs, busyUs: durationUs, isHighlighted };
      bars.push(bar);
      openBar = isNarrow ? bar : null;
    }
  }
  return bars;
}
