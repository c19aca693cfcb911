/** @file Measuring and wrapping text, which SVG does not do by itself. */

import { last } from "./arrays.js";
import { html } from "./dom.js";
import { truncate } from "./format.js";
import { FONT } from "./theme.js";

/** @typedef {{ size: number, weight?: number, family?: string }} Font */

const canvasContext = /** @type {CanvasRenderingContext2D} */ (html("canvas").getContext("2d"));

/**
 * Return a text's width in pixels, in the font that this browser really uses.
 * @param {string} text
 * @param {Font} font
 */
export function textWidth(text, { size, weight = 400, family = FONT }) {
  canvasContext.font = `${weight} ${size}px ${family}`;
  return canvasContext.measureText(text).width;
}

/**
 * Return as much of a text as fits in `maxWidth` pixels.
 * @param {string} text
 * @param {number} maxWidth
 * @param {Font} font
 */
export function truncateToWidth(text, maxWidth, font) {
  const width = textWidth(text, font);
  if (width <= maxWidth) return text;
  const slack = 3; // Letters differ in width, so a few more than the average may fit.
  let length = Math.max(Math.min(Math.floor((text.length * maxWidth) / width) + slack, text.length), 1);
  while (length > 1 && textWidth(truncate(text, length), font) > maxWidth) length -= 1;
  return truncate(text, length);
}

/**
 * Break items into rows of at most `maxWidth`, like words in a paragraph. An item that is wider gets a row to itself.
 * @template T
 * @param {T[]} items
 * @param {(item: T, index: number) => number} widthOf
 * @param {number} maxWidth
 */
export function wrapIntoRows(items, widthOf, maxWidth) {
  /** @type {T[][]} */
  const rows = [];
  let rowWidth = Infinity;
  for (const [index, item] of items.entries()) {
    const width = widthOf(item, index);
    if (rowWidth + width > maxWidth) {
      rows.push([]);
      rowWidth = 0;
    }
    last(rows).push(item);
    rowWidth += width;
  }
  return rows;
}
