/** @file Colours and fonts. charts/style.py uses the same colours. */

export const BLUE = "#0072B2";
export const ORANGE = "#E69F00";
export const GREEN = "#009E73";
export const PINK = "#CC79A7";
export const SKY = "#56B4E9";
export const RED = "#D55E00";
export const GREY = "#8A8F98";
export const GRID_COLOUR = "rgba(128,128,128,0.2)";

/** Saved pictures use this. On screen, the style sheet overrides it with the theme's text colour. */
export const TEXT_COLOUR = "#31333F";

export const FONT = '"Source Sans", "Source Sans Pro", system-ui, -apple-system, "Segoe UI", sans-serif';

/** A saved picture cannot rely on the page's font being installed. */
export const EXPORT_FONT = 'Arial, "Liberation Sans", sans-serif';

/** Okabe and Ito's colour-blind-safe palette, followed by Paul Tol's. */
const PALETTE = [BLUE, ORANGE, GREEN, PINK, SKY, RED, "#C9BC2B", "#7B68C8", "#44AA99", "#AA4466", "#999933", "#A0754B"];

const NORMAL_FONT_SIZE_PX = 15;

/**
 * Return a colour of the palette, which repeats when it runs out.
 * @param {number} index
 */
export function paletteColour(index) {
  return PALETTE[index % PALETTE.length];
}

/**
 * Return an element's font size relative to the normal one: above 1 in a lesson's large type, and below 1 in print.
 * @param {Element} element
 */
export function textScale(element) {
  return parseFloat(getComputedStyle(element).fontSize) / NORMAL_FONT_SIZE_PX;
}
