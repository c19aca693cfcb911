/**
 * @file Where the parts of the stacked panels go. The plot's y axis is in pixels, from the top down.
 *
 *     top ──────────  serial   1.2 ms per step · 310 kernels     the heading, which may wrap
 *     lanesTop ─────  ▇▇▇ ▇▇▇▇▇▇ ▇▇ ▇▇▇▇                         one row per lane
 *     lanesBottom ──  ▁▂▂▁▃▃▂▂▁▁▂▂▂▁▁                            the strip, which counts the running kernels
 *     stripBottom ──  (the selection's details)
 */

/** @import { Highlight } from "./highlight.js" */
/** @import { Kernel, Panel } from "./panel.js" */
import { escapeForPlotly, formatDuration, joinParts } from "../core/format.js";
import { textWidth, truncateToWidth, wrapIntoRows } from "../core/text_layout.js";

/**
 * @typedef {object} PanelBox
 * @property {string[]} headingLines In Plotly's markup.
 * @property {number} top
 * @property {number} lanesTop
 * @property {number} lanesBottom
 * @property {number} stripBottom
 */

/** The share of its room that a text may use. The rest is a reserve, as a saved SVG may get a wider font. */
const TEXT_WIDTH_SHARE = 0.94;
const MIN_PLOT_WIDTH = 100;
const MIN_HEADING_WIDTH = 340;
/** Enough for the strip's label. */
const MIN_LEFT_MARGIN = 88;
/** Just over 8 pt, the least that is legible in print. */
const MIN_FONT_SIZE = 11;
const LABEL_PADDING = 8;
const MAX_ROW_HEIGHT = 110;

export class TimelineGeometry {
  /** @type {Map<Panel, PanelBox>} */
  #boxes = new Map();

  /**
   * @param {object} options
   * @param {Panel[]} options.panels
   * @param {Highlight} options.highlight
   * @param {number} options.width The widget's width.
   * @param {number} options.scale The text's size relative to normal.
   * @param {string} options.fontFamily
   * @param {{ panel: Panel, height: number } | null} options.details Gets its own space, so that it covers no bars.
   * @param {number} [options.height] If given, the rows shrink or grow to fit into it, and there are no strips.
   */
  constructor({ panels, highlight, width, scale, fontFamily, details, height }) {
    this.width = width;
    this.scale = scale;
    this.fontFamily = fontFamily;
    this.fontSize = Math.max(13 * scale, MIN_FONT_SIZE);
    this.labelFontSize = Math.max(11.5 * scale, MIN_FONT_SIZE);
    this.rowHeight = 18 * scale;
    this.titleHeight = 24 * scale;
    this.lineHeight = 17 * scale;
    this.stripHeight = height ? 0 : 26 * scale;
    this.gap = 10 * scale;
    this.margin = { l: this.#leftMargin(panels), r: 12, t: 20 * scale, b: 2 };
    this.plotWidth = Math.max(width - this.margin.l - this.margin.r, MIN_PLOT_WIDTH);
    /** How far the headings start to the left of the plot area. */
    this.headingOutdent = this.plotWidth < MIN_HEADING_WIDTH * scale ? this.margin.l : 0;
    /** Measured from the top of the figure, unlike the boxes. */
    this.detailsTop = 0;

    const headings = panels.map((panel) => this.#wrapHeading(panel, highlight));
    if (height) this.#fitRows(panels, headings.flat().length, height);

    let top = 0;
    for (const [index, panel] of panels.entries()) {
      const headingLines = headings[index];
      const lanesTop = top + this.titleHeight + (headingLines.length - 1) * this.lineHeight;
      const lanesBottom = lanesTop + panel.laneNames.length * this.rowHeight;
      const stripBottom = lanesBottom + (panel.isHost ? 0 : this.stripHeight);
      this.#boxes.set(panel, { headingLines, top, lanesTop, lanesBottom, stripBottom });
      top = stripBottom + this.gap;
      if (panel === details?.panel) {
        this.detailsTop = this.margin.t + top + 4;
        top += details.height + this.gap;
      }
    }
    this.plotHeight = top;
  }

  /** @param {Panel} panel */
  boxOf(panel) {
    return /** @type {PanelBox} */ (this.#boxes.get(panel));
  }

  /**
   * Return the y of the middle of a lane's row.
   * @param {Pick<Kernel, "panel" | "lane">} position
   */
  laneY({ panel, lane }) {
    return this.boxOf(panel).lanesTop + (lane + 0.5) * this.rowHeight;
  }

  /**
   * Return the panel at a y, or the nearest one.
   * @param {number} y
   */
  panelAt(y) {
    const panels = [...this.#boxes.keys()];
    return panels.findLast((panel) => this.boxOf(panel).top <= y) ?? panels[0];
  }

  /**
   * Return the lane whose row is at a y, or null if there is none.
   * @param {number} y
   */
  rowAt(y) {
    const panel = this.panelAt(y);
    const lane = Math.floor((y - this.boxOf(panel).lanesTop) / this.rowHeight);
    return lane >= 0 && lane < panel.laneNames.length ? { panel, lane } : null;
  }

  /**
   * @param {Panel[]} panels
   * @param {number} headingLineCount
   * @param {number} height
   */
  #fitRows(panels, headingLineCount, height) {
    const perPanel = this.titleHeight - this.lineHeight + this.gap;
    const reserved = this.margin.t + this.margin.b + panels.length * perPanel + headingLineCount * this.lineHeight;
    const rowCount = panels.flatMap((panel) => panel.laneNames).length;
    this.rowHeight = Math.min(Math.max((height - reserved) / rowCount, MIN_FONT_SIZE), MAX_ROW_HEIGHT * this.scale);
    this.labelFontSize = Math.min(this.labelFontSize, this.rowHeight);
  }

  /**
   * Return a left margin that fits every lane's label.
   * @param {Panel[]} panels
   */
  #leftMargin(panels) {
    const labels = panels.flatMap((panel) => panel.laneNames.map((_, lane) => panel.laneLabel(lane)));
    const widths = labels.map(
      (label) => textWidth(label, { size: this.labelFontSize, family: this.fontFamily }) / TEXT_WIDTH_SHARE,
    );
    return Math.max(MIN_LEFT_MARGIN * this.scale, ...widths.map((width) => Math.ceil(width) + LABEL_PADDING));
  }

  /**
   * Return a panel's title and facts as lines. They wrap instead of being cut, since the last fact is often a caveat.
   * @param {Panel} panel
   * @param {Highlight} highlight
   */
  #wrapHeading(panel, highlight) {
    const maxWidth = TEXT_WIDTH_SHARE * (this.width - this.margin.l + this.headingOutdent);
    const font = { size: this.fontSize, family: this.fontFamily };
    const boldFont = { ...font, weight: 700 };
    const title = truncateToWidth(panel.fullTitle, maxWidth, boldFont);
    const facts = panel.facts.filter(Boolean);
    if (highlight.isActive) facts.unshift(`${formatDuration(highlight.durationUs(panel))} highlighted`);

    /** @type {(text: string, index: number) => number} */
    const widthOf = (text, index) => (index === 0 ? textWidth(`${text}   `, boldFont) : textWidth(`${text} · `, font));
    const [firstRow, ...otherRows] = wrapIntoRows([title, ...facts], widthOf, maxWidth);
    return [
      `<b>${escapeForPlotly(title)}</b>   ${escapeForPlotly(joinParts(firstRow.slice(1)))}`,
      ...otherRows.map((row) => escapeForPlotly(joinParts(row))),
    ];
  }
}
