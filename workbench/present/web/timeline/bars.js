/** @file Turns the kernels in view into few enough bars for Plotly to draw quickly. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Highlight } from "./highlight.js" */
/** @import { Kernel, Panel } from "./panel.js" */
import { sum } from "../core/arrays.js";

/**
 * One kernel, or several narrow neighbours on a lane. A merged bar is only a target for the mouse, and `finePieces` gives
 * what is drawn in its place.
 * @typedef {object} Bar
 * @property {Kernel} kernel The longest one, which gives the bar its colour.
 * @property {Kernel[]} kernels
 * @property {number} startUs
 * @property {number} endUs
 * @property {number} busyUs The sum of the kernels' durations.
 * @property {boolean} isHighlighted
 */

// The time that Plotly needs for a zoom grows with the number of bars.
const MAX_BARS = 600;
const MAX_BARS_WHILE_MOVING = 250;
const MAX_MERGE_PIXELS = 64;
const MERGE_GROWTH = 1.4;

/**
 * Return the bars in a range. Wider and wider kernels are merged until there are few enough.
 * @param {Panel[]} panels
 * @param {TimeRange} range
 * @param {number} usPerPixel
 * @param {Highlight} highlight
 * @param {boolean} isMoving
 */
export function visibleBars(panels, range, usPerPixel, highlight, isMoving) {
  const maxBars = isMoving ? MAX_BARS_WHILE_MOVING : MAX_BARS;
  const lanes = panels
    .flatMap((panel) => panel.kernelsByLane)
    .map((kernels) => kernels.filter(({ startUs, endUs }) => startUs <= range[1] && endUs >= range[0]));
  /** @param {number} narrowUs */
  const mergeBelow = (narrowUs) => lanes.flatMap((kernels) => laneBars(kernels, narrowUs, highlight));

  if (sum(lanes.map(({ length }) => length)) <= maxBars) return mergeBelow(0);
  let pixels = 0.5;
  let bars = mergeBelow(pixels * usPerPixel);
  while (bars.length > maxBars && pixels < MAX_MERGE_PIXELS) {
    pixels *= bars.length > 3 * maxBars ? MERGE_GROWTH ** 2 : MERGE_GROWTH;
    bars = mergeBelow(pixels * usPerPixel);
  }
  return bars;
}

/**
 * Divide a merged bar as finely as the screen can show.
 * @param {Bar} bar
 * @param {number} usPerPixel
 */
export function finePieces({ kernels, isHighlighted }, usPerPixel) {
  return laneBars(kernels, usPerPixel, { has: () => isHighlighted });
}

/**
 * Return one lane's bars. Neighbours that are shorter than `narrowUs` share a bar of up to twice that length.
 * @param {Kernel[]} kernels
 * @param {number} narrowUs
 * @param {Pick<Highlight, "has">} highlight
 */
function laneBars(kernels, narrowUs, highlight) {
  /** @type {Bar[]} */
  const bars = [];
  /** @type {Bar | null} The last bar, if more kernels may join it. */
  let openBar = null;
  for (const kernel of kernels) {
    const { startUs, endUs, durationUs } = kernel;
    const isNarrow = durationUs < narrowUs;
    const isHighlighted = highlight.has(kernel);
    if (isNarrow && openBar?.isHighlighted === isHighlighted && endUs - openBar.startUs <= 2 * narrowUs) {
      openBar.endUs = Math.max(openBar.endUs, endUs);
      openBar.busyUs += durationUs;
      openBar.kernels.push(kernel);
      if (durationUs > openBar.kernel.durationUs) openBar.kernel = kernel;
    } else {
      /** @type {Bar} */
      const bar = { kernel, kernels: [kernel], startUs, endUs, busyUs: durationUs, isHighlighted };
      bars.push(bar);
      openBar = isNarrow ? bar : null;
    }
  }
  return bars;
}
