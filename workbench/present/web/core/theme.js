/** @file Colours and fonts. charts/style.py uses the same colours. */

import { distinctColours } from "./perceived_colour.js";

export const BLUE = "#0072B2";
export const ORANGE = "#E69F00";
export const GREEN = "#009E73";
export const PINK = "#CC79A7";
export const SKY = "#56B4E9";
export const RED = "#D55E00";
export const PURPLE = "#8E5BD9";
export const LIME = "#8FCB3F";
export const BROWN = "#8C5A3C";
export const CRIMSON = "#B5245F";
export const TURQUOISE = "#35D0BA";
export const OLIVE = "#6B7A12";
export const GREY = "#8A8F98";
export const GRID_COLOUR = "rgba(128,128,128,0.2)";

/** Saved pictures use this. On screen, the style sheet overrides it with the theme's text colour. */
export const TEXT_COLOUR = "#31333F";

export const FONT = '"Source Sans", "Source Sans Pro", system-ui, -apple-system, "Segoe UI", sans-serif';

/** A saved picture cannot rely on the page's font being installed. */
export const EXPORT_FONT = 'Arial, "Liberation Sans", sans-serif';

/** It starts with Okabe and Ito's colour-blind-safe palette, and grows on demand. Grey stands for no category. */
const palette = [BLUE, ORANGE, GREEN, PINK, SKY, RED, PURPLE, LIME, BROWN, CRIMSON, TURQUOISE, OLIVE];
const furtherColours = distinctColours([GREY, ...palette]);
const MAX_COLOURS = 200;

const NORMAL_FONT_SIZE_PX = 15;

/**
 * Return a colour of the palette, as far from those before it as both themes allow.
 * @param {number} index
 */
export function paletteColour(index) {
  while (palette.length <= index % MAX_COLOURS) palette.push(furtherColours.next().value);
  return palette[index % MAX_COLOURS];
}

/**
 * Return an element's font size relative to the normal one: above 1 in a lesson's large type, and below 1 in print.
 * @param {Element} element
 */
export function textScale(element) {
  return parseFloat(getComputedStyle(element).fontSize) / NORMAL_FONT_SIZE_PX;
}
