/** @file Composes a saved picture: the caption, the caveats, the chart, its whole legend and its notes, on white. */

/** @import { LegendEntry } from "../core/legend.js" */
/** @import { Font } from "../core/text_layout.js" */
/** @import { Caption } from "./caption.js" */
import { maximum } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { joinParts } from "../core/format.js";
import { textWidth, wrapIntoRows } from "../core/text_layout.js";
import { EXPORT_FONT, ORANGE, TEXT_COLOUR } from "../core/theme.js";

/** @typedef {{ width: number, height: number }} Size */

const MARGIN = 16;
const LINE_HEIGHT = 20;
const LINE_SPACING = 1.25;
const CHART_PADDING = 8;
const MIN_CONTENT_WIDTH = 560;
const CAVEAT_PADDING = 6;
const TITLE_FONT = { size: 16, weight: 700, family: EXPORT_FONT };
const HEADLINE_FONT = { size: 23, weight: 700, family: EXPORT_FONT };
const SMALL_FONT = { size: 12, weight: 400, family: EXPORT_FONT };
const LEGEND_FONT = { size: 13, weight: 400, family: EXPORT_FONT };

/** A slide is laid out in points, as a 16:9 slide in PowerPoint is, and saved at Full HD. */
const SLIDE_WIDTH_PT = 960;
const SLIDE_PIXELS = { width: 1920, height: 1080 };
const SLIDE_MARGIN = 32;
const MIN_CHART_SHARE = 0.45; // Of a slide's height.
const SLIDE_GROWTH = 1.15;

/** @type {Record<string, string>} The SVG dash array for each of Plotly's dash styles. */
const DASH_ARRAYS = { dot: "2 3", dash: "7 4", dashdot: "7 3 2 3" };

/**
 * Return the picture as SVG markup. It grows to hold all of its text.
 * @param {string} chartMarkup
 * @param {Caption} caption
 * @param {LegendEntry[]} legend
 * @param {string[]} notes What the chart's highlighting means.
 */
export function composePicture(chartMarkup, caption, legend, notes) {
  const chart = parseSvg(chartMarkup);
  const contentWidth = maximum([sizeOf(chart, "width"), ...legend.map(legendEntryWidth)], MIN_CONTENT_WIDTH);
  const picture = new Picture(contentWidth, MARGIN);
  picture.addParagraph(caption.title, TITLE_FONT);
  picture.addParagraph(caption.subtitle, SMALL_FONT);
  picture.addCaveats(caption.caveats);
  picture.addChart(chart);
  picture.addLegend(legend);
  for (const note of notes) picture.addParagraph(note, LEGEND_FONT);
  return picture.toMarkup(picture.size);
}

/**
 * Return a 16:9 picture as SVG markup, with the chart in the room that the text leaves.
 * @param {(size: Size) => Promise<string>} drawChart Returns the chart's markup.
 * @param {string} headline
 * @param {Caption} caption
 * @param {LegendEntry[]} legend
 */
export async function composeSlide(drawChart, headline, caption, legend) {
  /** @type {(width: number, chart: Element) => Picture} */
  const layOut = (width, chart) => {
    const slide = new Picture(width - 2 * SLIDE_MARGIN, SLIDE_MARGIN);
    slide.addParagraph(headline || caption.title, HEADLINE_FONT);
    if (headline) slide.addParagraph(caption.title, { ...TITLE_FONT, weight: 400 });
    slide.addCaveats(caption.caveats);
    slide.addChart(chart);
    slide.addLegend(legend);
    slide.addParagraph(joinParts([caption.subtitle, "Made with Lanework"]), SMALL_FONT);
    return slide;
  };
  const heightAt = (/** @type {number} */ width) => (width * SLIDE_PIXELS.height) / SLIDE_PIXELS.width;
  const roomAt = (/** @type {number} */ width) => heightAt(width) - layOut(width, svg("svg")).size.height;

  // If there is much text, the slide is laid out larger, which makes everything on it smaller.
  let width = SLIDE_WIDTH_PT;
  while (roomAt(width) < MIN_CHART_SHARE * heightAt(width)) width *= SLIDE_GROWTH;
  const chart = await drawChart({ width: width - 2 * SLIDE_MARGIN, height: Math.floor(roomAt(width)) });
  return layOut(width, parseSvg(chart)).toMarkup({ width, height: heightAt(width) }, SLIDE_PIXELS);
}

/** An SVG document that is filled from the top down. */
class Picture {
  /** @type {Element[]} */
  #parts = [];
  #y;
  #contentWidth;
  #margin;

  /**
   * @param {number} contentWidth
   * @param {number} margin
   */
  constructor(contentWidth, margin) {
    this.#contentWidth = contentWidth;
    this.#margin = margin;
    this.#y = margin;
  }

  /** @returns {Size} What the parts so far need. */
  get size() {
    return { width: Math.ceil(this.#contentWidth + 2 * this.#margin), height: Math.ceil(this.#y + this.#margin) };
  }

  /**
   * @param {string} text
   * @param {Font} font
   */
  addParagraph(text, font, indent = 0) {
    const words = text.match(/\S+/g) ?? [];
    for (const line of wrapIntoRows(words, (word) => textWidth(`${word} `, font), this.#contentWidth - 2 * indent)) {
      this.#addText(line.join(" "), this.#margin + indent, font);
      this.#y += lineHeight(font);
    }
  }

  /**
   * Add the caveats in an amber box, like a note on the page.
   * @param {string[]} caveats
   */
  addCaveats(caveats) {
    if (caveats.length === 0) return;
    const top = this.#y + CAVEAT_PADDING;
    const box = svg("rect", {
      x: this.#margin,
      y: top,
      width: this.#contentWidth,
      rx: 6,
      fill: ORANGE,
      "fill-opacity": 0.16,
    });
    this.#parts.push(box);
    this.#y = top + CAVEAT_PADDING;
    for (const caveat of caveats) this.addParagraph(caveat, SMALL_FONT, 2 * CAVEAT_PADDING);
    this.#y += CAVEAT_PADDING;
    box.setAttribute("height", String(this.#y - top));
  }

  /** @param {Element} chart */
  addChart(chart) {
    chart.setAttribute("x", String(this.#margin + (this.#contentWidth - sizeOf(chart, "width")) / 2));
    chart.setAttribute("y", String(this.#y + CHART_PADDING));
    this.#parts.push(chart);
    this.#y += sizeOf(chart, "height") + 2 * CHART_PADDING;
  }

  /** @param {LegendEntry[]} legend */
  addLegend(legend) {
    for (const row of wrapIntoRows(legend, legendEntryWidth, this.#contentWidth)) {
      let x = this.#margin;
      for (const entry of row) {
        this.#parts.push(legendSymbol(entry, x, this.#y));
        this.#addText(entry.name, x + 27, LEGEND_FONT);
        x += legendEntryWidth(entry);
      }
      this.#y += LINE_HEIGHT;
    }
  }

  /**
   * @param {Size} size In the units of the layout.
   * @param {Size} pixels
   */
  toMarkup(size, pixels = size) {
    const background = svg("rect", { ...size, fill: "white" });
    const root = svg("svg", { ...pixels, viewBox: `0 0 ${size.width} ${size.height}` }, background, this.#parts);
    return new XMLSerializer().serializeToString(root);
  }

  /**
   * @param {string} text
   * @param {number} x
   * @param {Font} font
   */
  #addText(text, x, font) {
    const style = { "font-size": font.size, "font-weight": font.weight, "font-family": font.family, fill: TEXT_COLOUR };
    // XML forbids control characters, which an error message may hold: terminal colour codes, for example.
    const printable = text.replace(/\p{Cc}/gu, "");
    this.#parts.push(svg("text", { x, y: this.#y + 0.7 * lineHeight(font), ...style }, printable));
  }
}

/** @param {Font} font */
function lineHeight(font) {
  return Math.max(LINE_HEIGHT, LINE_SPACING * font.size);
}

/** @param {string} markup */
function parseSvg(markup) {
  return new DOMParser().parseFromString(markup, "image/svg+xml").documentElement;
}

/**
 * @param {Element} chart
 * @param {"width" | "height"} dimension
 */
function sizeOf(chart, dimension) {
  return parseFloat(chart.getAttribute(dimension) ?? "0");
}

/** @param {LegendEntry} entry */
function legendEntryWidth(entry) {
  const symbolAndGaps = 44;
  return textWidth(entry.name, LEGEND_FONT) + symbolAndGaps;
}

/**
 * Return an entry's line or box, which fits in 22 by 20 units from (x, top).
 * @param {LegendEntry} entry
 * @param {number} x
 * @param {number} top
 */
export function legendSymbol({ colour, dash, outline }, x, top) {
  if (dash) {
    const y = top + LINE_HEIGHT / 2;
    const stroke = { stroke: colour, "stroke-width": 2.5, "stroke-dasharray": DASH_ARRAYS[dash] };
    return svg("line", { x1: x, x2: x + 22, y1: y, y2: y, ...stroke });
  }
  const paint = outline ? { fill: "none", stroke: colour, "stroke-width": 2 } : { fill: colour };
  return svg("rect", { x: x + 10, y: top + 4, width: 12, height: 12, rx: 2, ...paint });
}
