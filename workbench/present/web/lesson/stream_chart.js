/** @file Draws small labelled timelines to fit a box. See lessons/diagrams.py for their data. */

import { maximum, sum } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { formatDuration } from "../core/format.js";
import { textWidth } from "../core/text_layout.js";
import { GRID_COLOUR } from "../core/theme.js";

/**
 * @typedef {object} DiagramBar
 * @property {number} row
 * @property {number} start
 * @property {number} end
 * @property {string} colour
 * @property {string} label
 * @property {string | null} node
 * @property {number} height In rows.
 */

/** @typedef {{ source: number, target: number, label: string, is_race: boolean }} DiagramArrow */

/** @typedef {{ title: string, rows: string[], bars: DiagramBar[], arrows: DiagramArrow[] }} DiagramPanel */

/** These lengths are in ems. */
const TITLE_HEIGHT = 1.6;
const PANEL_GAP = 0.6;
const AXIS_HEIGHT = 1.5;
const MAX_ROW_HEIGHT = 7;
const MIN_TICK_SPACING = 5;
const TEXT_MIDDLE = 0.35; // From the middle of a line of text down to its baseline.

const ARROWHEAD = "M.1 0l-.55 -.27v.54z";
const MIN_BAR_PX = 2;

export class StreamChart {
  #panels;
  #end;
  #em;
  #left;
  #plotWidth;
  #rowHeight;
  /** @type {number[]} The y of each panel's first row. */
  #tops = [];
  #bottom;
  /** @type {Map<DiagramBar, SVGElement>} */
  #barElements = new Map();
  #cursor = svg("line", { class: "lw-diagram-cursor", visibility: "hidden" });

  /**
   * Draw the panels into `box`, in place of what it holds.
   * @param {HTMLElement} box
   * @param {DiagramPanel[]} panels
   * @param {object} options
   * @param {number} options.end The end of the time axis.
   * @param {boolean} options.isTimed Whether the times are in µs. A schematic's have no unit.
   * @param {{ time: number, label: string } | null} [options.limit] A vertical line.
   */
  constructor(box, panels, { end, isTimed, limit = null }) {
    const em = parseFloat(getComputedStyle(box).fontSize);
    const rows = panels.flatMap((panel) => panel.rows);
    const titleHeights = panels.map(({ title }) => (title ? TITLE_HEIGHT * em : 0));
    const reserved = sum(titleHeights) + (PANEL_GAP * (panels.length - 1) + AXIS_HEIGHT) * em;
    this.#panels = panels;
    this.#end = end;
    this.#em = em;
    this.#rowHeight = Math.min((box.clientHeight - reserved) / rows.length, MAX_ROW_HEIGHT * em);
    const family = getComputedStyle(box).fontFamily;
    this.widthOf = (/** @type {string} */ text) => textWidth(text, { size: em, family });
    this.#left = maximum(rows.map(this.widthOf), 0) + 0.7 * em;
    this.#plotWidth = box.clientWidth - this.#left - 1;

    let y = 0;
    for (const [index, panel] of panels.entries()) {
      this.#tops.push(y + titleHeights[index]);
      y += titleHeights[index] + panel.rows.length * this.#rowHeight + PANEL_GAP * em;
    }
    this.#bottom = y - PANEL_GAP * em;
    const size = { width: box.clientWidth, height: Math.floor(this.#bottom + AXIS_HEIGHT * em) };
    box.replaceChildren(
      svg(
        "svg",
        { ...size, role: "img", "aria-label": "A timeline. Each bar is work on the GPU, and time runs to the right." },
        isTimed ? this.#ticks() : this.#axisLabel("time →", this.#x(end), "end"),
        panels.map((panel, index) => this.#panel(panel, this.#tops[index])),
        limit && this.#limitLine(limit),
        this.#cursor,
      ),
    );
  }

  /**
   * Move the cursor, and dim the bars that have not started.
   * @param {number} time
   */
  showTime(time) {
    const position = {
      x1: this.#x(time),
      x2: this.#x(time),
      y1: this.#tops[0],
      y2: this.#bottom,
      visibility: "visible",
    };
    for (const [name, value] of Object.entries(position)) this.#cursor.setAttribute(name, String(value));
    for (const [bar, element] of this.#barElements) element.classList.toggle("lw-future", bar.start > time);
  }

  /** @param {number} time */
  #x(time) {
    return this.#left + (time / this.#end) * this.#plotWidth;
  }

  /**
   * @param {DiagramPanel} panel
   * @param {number} top
   */
  #panel({ title, rows, bars, arrows }, top) {
    const rowHeight = this.#rowHeight;
    const labelStyle = { x: this.#left - 0.5 * this.#em, "text-anchor": "end" };
    const labelSize = Math.min(this.#em, 0.95 * rowHeight);
    const tracks = rows.flatMap((name, row) => [
      svg("rect", {
        class: "lw-track",
        x: this.#left,
        y: row * rowHeight + 1,
        width: this.#plotWidth,
        height: rowHeight - 2,
      }),
      svg(
        "text",
        { ...labelStyle, y: (row + 0.5) * rowHeight + TEXT_MIDDLE * labelSize, "font-size": labelSize },
        name,
      ),
    ]);
    return svg(
      "g",
      { transform: `translate(0 ${top})` },
      title && svg("text", { x: this.#left, y: -0.4 * this.#em, "font-weight": 650 }, title),
      tracks,
      bars.map((bar) => this.#bar(bar)),
      arrows.map((arrow) => this.#arrow(arrow, bars[arrow.source], bars[arrow.target])),
    );
  }

  /** @param {DiagramBar} bar */
  #bar(bar) {
    // Labelled bars leave room between the rows for arrows.
    const padding = (bar.label ? 0.17 : 0.1) * this.#rowHeight;
    const x = this.#x(bar.start);
    const y = bar.row * this.#rowHeight + padding;
    const width = Math.max(this.#x(bar.end) - x - 1, MIN_BAR_PX);
    const height = bar.height * this.#rowHeight - 2 * padding;
    const fontSize = Math.min(this.#em, height, (this.#em * (width - 4)) / (this.widthOf(bar.label) || 1));
    const middle = { x: x + width / 2, y: y + height / 2 + TEXT_MIDDLE * fontSize, "text-anchor": "middle" };
    const element = svg(
      "g",
      { class: bar.label ? "lw-labelled" : null },
      svg("rect", {
        x,
        y,
        width,
        height,
        rx: bar.label ? 4 : 0,
        fill: bar.colour,
        stroke: bar.label ? bar.colour : null,
      }),
      bar.label && fontSize > 0.6 * this.#em && svg("text", { ...middle, "font-size": fontSize }, bar.label),
    );
    this.#barElements.set(bar, element);
    return element;
  }

  /**
   * @param {DiagramArrow} arrow
   * @param {DiagramBar} source
   * @param {DiagramBar} target
   */
  #arrow({ label, is_race: isRace }, source, target) {
    const isDown = target.row > source.row;
    const x1 = this.#x(source.end);
    const x2 = this.#x(target.start);
    const y1 = (source.row + (isDown ? 0.65 : 0.35)) * this.#rowHeight;
    const y2 = (target.row + (isDown ? 0.3 : 0.7)) * this.#rowHeight;
    const degrees = (Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI;
    const labelY = (Math.max(source.row, target.row) + 0.5) * this.#rowHeight + TEXT_MIDDLE * this.#em;
    // A label goes in the lower row, on the side of the arrow that its bar leaves free.
    let labelPosition = { x: x1 + 0.5 * this.#em, y: labelY, "text-anchor": "start" };
    if (isDown) labelPosition = { x: x2 - 0.5 * this.#em, y: labelY, "text-anchor": "end" };
    return svg(
      "g",
      { class: isRace ? "lw-arrow lw-race" : "lw-arrow" },
      svg("line", { x1, y1, x2, y2 }),
      svg("circle", { cx: x1, cy: y1, r: 0.2 * this.#em }),
      svg("path", { d: ARROWHEAD, transform: `translate(${x2} ${y2}) rotate(${degrees}) scale(${this.#em})` }),
      label && svg("text", labelPosition, label),
    );
  }

  #ticks() {
    const leastStep = (this.#end * MIN_TICK_SPACING * this.#em) / this.#plotWidth;
    const power = 10 ** Math.floor(Math.log10(leastStep));
    const step = power * ([1, 2, 5].find((factor) => factor * power >= leastStep) ?? 10);
    const ticks = [];
    for (let us = 0; this.#x(us) < this.#x(this.#end) - 2 * this.#em; us += step) {
      const x = this.#x(us);
      const lines = this.#panels.map(({ rows }, index) => {
        const y1 = this.#tops[index];
        return svg("line", { x1: x, x2: x, y1, y2: y1 + rows.length * this.#rowHeight, stroke: GRID_COLOUR });
      });
      ticks.push(...lines, this.#axisLabel(us ? formatDuration(us) : "0", x, "middle"));
    }
    return ticks;
  }

  /**
   * @param {string} text
   * @param {number} x
   * @param {"middle" | "end"} anchor
   */
  #axisLabel(text, x, anchor) {
    return svg("text", { class: "lw-muted", x, y: this.#bottom + 1.1 * this.#em, "text-anchor": anchor }, text);
  }

  /** @param {{ time: number, label: string }} limit */
  #limitLine({ time, label }) {
    const x = this.#x(time);
    return svg(
      "g",
      { class: "lw-limit" },
      svg("line", { x1: x, x2: x, y1: 0, y2: this.#bottom }),
      svg("text", { x: x + 0.3 * this.#em, y: (TITLE_HEIGHT - 0.4) * this.#em }, label),
    );
  }
}

/**
 * Return the time at which the last bar of some panels ends.
 * @param {DiagramPanel[]} panels
 */
export function endOf(panels) {
  return maximum(
    panels.flatMap(({ bars }) => bars.map((bar) => bar.end)),
    0,
  );
}
