/** @file Composes a saved picture: the caption, the caveats, the chart and its whole legend, on white. */

/** @import { LegendEntry } from "../core/legend.js" */
/** @import { Font } from "../core/text_layout.js" */
/** @import { Caption } from "./caption.js" */
import { maximum } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { textWidth, wrapIntoRows } from "../core/text_layout.js";
import { EXPORT_FONT, ORANGE, TEXT_COLOUR } from "../core/theme.js";

const MARGIN = 16;
const LINE_HEIGHT = 20;
const BASELINE = 14;
const MIN_CONTENT_WIDTH = 560;
const CAVEAT_PADDING = 6;
const TITLE_FONT = { size: 16, weight: 700, family: EXPORT_FONT };
const SMALL_FONT = { size: 12, weight: 400, family: EXPORT_FONT };
const LEGEND_FONT = { size: 13, weight: 400, family: EXPORT_FONT };

/** @type {Record<string, string>} The SVG dash array for each of Plotly's dash styles. */
const DASH_ARRAYS = { dot: "2 3", dash: "7 4", dashdot: "7 3 2 3" };

/**
 * Return the picture as SVG markup. It grows to hold all of its text.
 * @param {string} chartMarkup
 * @param {Caption} caption
 * @param {LegendEntry[]} legend
 */
export function composePicture(chartMarkup, caption, legend) {
  const chart = new DOMParser().parseFromString(chartMarkup, "image/svg+xml").documentElement;
  const contentWidth = maximum([sizeOf(chart, "width"), ...legend.map(legendEntryWidth)], MIN_CONTENT_WIDTH);
  const picture = new Picture(contentWidth);
  picture.addParagraph(caption.title, TITLE_FONT);
  picture.addParagraph(caption.subtitle, SMALL_FONT);
  picture.addCaveats(caption.caveats);
  picture.addChart(chart);
  picture.addLegend(legend);
  return picture.toMarkup();
}

/** An SVG document that is filled from the top down. */
class Picture {
  /** @type {Element[]} */
  #parts = [];
  #y = MARGIN;
  #contentWidth;

  /** @param {number} contentWidth */
  constructor(contentWidth) {
    this.#contentWidth = contentWidth;
  }

  /**
   * @param {string} text
   * @param {Font} font
   */
  addParagraph(text, font, indent = 0) {
    const words = text.match(/\S+/g) ?? [];
    for (const line of wrapIntoRows(words, (word) => textWidth(`${word} `, font), this.#contentWidth - 2 * indent)) {
      this.#addText(line.join(" "), MARGIN + indent, font);
      this.#y += LINE_HEIGHT;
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
      x: MARGIN,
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
    chart.setAttribute("x", String(MARGIN + (this.#contentWidth - sizeOf(chart, "width")) / 2));
    chart.setAttribute("y", String(this.#y + 4));
    this.#parts.push(chart);
    this.#y += sizeOf(chart, "height") + 12;
  }

  /** @param {LegendEntry[]} legend */
  addLegend(legend) {
    for (const row of wrapIntoRows(legend, legendEntryWidth, this.#contentWidth)) {
      let x = MARGIN;
      for (const entry of row) {
        this.#parts.push(legendSymbol(entry, x, this.#y));
        this.#addText(entry.name, x + 27, LEGEND_FONT);
        x += legendEntryWidth(entry);
      }
      this.#y += LINE_HEIGHT;
    }
  }

  toMarkup() {
    const width = Math.ceil(this.#contentWidth + 2 * MARGIN);
    const height = Math.ceil(this.#y + MARGIN);
    const background = svg("rect", { width, height, fill: "white" });
    const root = svg("svg", { width, height, viewBox: `0 0 ${width} ${height}` }, background, this.#parts);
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
    this.#parts.push(svg("text", { x, y: this.#y + BASELINE, ...style }, printable));
  }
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
 * @param {LegendEntry} entry
 * @param {number} x
 * @param {number} top
 */
function legendSymbol({ colour, dash, outline }, x, top) {
  if (dash) {
    const y = top + LINE_HEIGHT / 2;
    const stroke = { stroke: colour, "stroke-width": 2.5, "stroke-dasharray": DASH_ARRAYS[dash] };
    return svg("line", { x1: x, x2: x + 22, y1: y, y2: y, ...stroke });
  }
  const paint = outline ? { fill: "none", stroke: colour, "stroke-width": 2 } : { fill: colour };
  return svg("rect", { x: x + 10, y: top + 4, width: 12, height: 12, rx: 2, ...paint });
}
