/** @file Scrolls the layer graph's pane, and never the page around it. */

/** @import { LayerBox } from "./box.js" */
import { maximum, sum } from "../core/arrays.js";

/** How many box heights to leave above the row that is scrolled to, so that its inputs are visible. */
const BOXES_ABOVE = 2.4;

/**
 * Centre a box in each direction in which it is out of view.
 * @param {HTMLElement} pane
 * @param {LayerBox} box
 */
export function scrollToBox(pane, box) {
  const rect = box.element.getBoundingClientRect();
  const frame = pane.getBoundingClientRect();
  if (rect.top < frame.top || rect.bottom > frame.bottom) {
    pane.scrollTop += rect.top - frame.top - (frame.height - rect.height) / 2;
  }
  if (rect.left < frame.left || rect.right > frame.right) {
    pane.scrollLeft += rect.left - frame.left - (frame.width - rect.width) / 2;
  }
}

/**
 * Scroll to where the network branches: the first row with at least half as much parallel work as the widest row.
 * @param {HTMLElement} pane
 * @param {LayerBox[]} boxes
 */
export function scrollToBranches(pane, boxes) {
  const rows = [...Map.groupBy(boxes, (box) => box.top).values()];
  const parallelUs = rows.map((row) => {
    const costsUs = row.map((box) => box.group.costUs);
    return sum(costsUs) - maximum(costsUs, 0);
  });
  const thresholdUs = maximum(parallelUs, 0) / 2;
  const row = rows.find((_, index) => parallelUs[index] >= thresholdUs);
  if (!row) return;

  const rects = row.map((box) => box.element.getBoundingClientRect());
  const frame = pane.getBoundingClientRect();
  if (rects[0].bottom > frame.bottom) pane.scrollTop = rects[0].top - frame.top - BOXES_ABOVE * rects[0].height;
  const left = Math.min(...rects.map((rect) => rect.left));
  const right = Math.max(...rects.map((rect) => rect.right));
  pane.scrollLeft = (left + right) / 2 - (frame.left + frame.right) / 2;
}
