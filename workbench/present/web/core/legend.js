/** @file Legends, which are HTML on the page and are redrawn as SVG in a saved picture. */

import { html } from "./dom.js";
import { truncate } from "./format.js";

/**
 * @typedef {object} LegendEntry
 * @property {string} name
 * @property {string} colour
 * @property {boolean} [outline] Whether the symbol is an empty box instead of a filled one.
 * @property {string} [dash] If given, the symbol is a line with this Plotly dash style.
 */

const MAX_NAME_LENGTH = 28;

/**
 * Create the element that shows a box and its name on the page.
 * @param {LegendEntry} entry
 */
export function legendKey({ name, colour, outline }) {
  const style = outline ? `border:2px solid ${colour}` : `background:${colour}`;
  return html("span", { class: "lw-key" }, html("i", { style }), truncate(name, MAX_NAME_LENGTH));
}
