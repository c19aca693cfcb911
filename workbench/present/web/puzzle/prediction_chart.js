/** @file Draws the predicted timeline of the plan on the board. */

/** @import { Attributes } from "../core/dom.js" */
/** @import { Evaluation } from "./payload.js" */
import { svg } from "../core/dom.js";
import { formatDuration } from "../core/format.js";
import { GREY, GRID_COLOUR } from "../core/theme.js";
import { describeOperation, laneName, operationColour } from "./labels.js";
import { laneOf } from "./plan.js";

const LEFT = 62;
const RIGHT = 4;
const TOP = 20;
const ROW_HEIGHT = 26;
const AXIS_HEIGHT = 20;
const LETTER_WIDTH = 7;
const TEXT_MIDDLE = 4.5; // From the middle of a line of text down to its baseline.
const MIN_TICK_SPACING = 70;
const TICK_STEPS_US = [5, 10, 20, 50, 100];
const LARGEST_TICK_STEP_US = 200;

export class PredictionChart {
  #evaluation;
  #width;
  #bottom;
  #endUs;
  #showsBound;

  /**
   * @param {Evaluation} evaluation
   * @param {number} width
   * @param {boolean} showsBound Whether to mark the length of the critical path.
   */
  constructor(evaluation, width, showsBound = true) {
    this.#showsBound = showsBound;
    this.#evaluation = evaluation;
    this.#width = width;
    this.#bottom = TOP + evaluation.plan.lanes.length * ROW_HEIGHT;
    this.#endUs = 1.02 * Math.max(evaluation.puzzle.oneLane, evaluation.predicted ?? 0);
  }

  draw() {
    const { plan, slots, races, predicted } = this.#evaluation;
    const operations = Object.keys(slots).map(Number);
    const waitStyle = { class: "lw-wait", stroke: "currentColor", opacity: 0.7 };
    const raceStyle = { stroke: "var(--bad)", "stroke-width": 2, "stroke-dasharray": "4 2" };
    return svg(
      "svg",
      { width: this.#width, height: this.#bottom + AXIS_HEIGHT, role: "img", "aria-label": "The predicted timeline" },
      this.#frame(),
      this.#timeAxis(),
      operations.map((index) => this.#bar(index)),
      predicted === null ? this.#deadlockNotice() : this.#referenceLines(),
      plan.waits.map(([operation, awaited]) => this.#link(awaited, operation, waitStyle)),
      races.map(([first, second]) => this.#link(first, second, raceStyle)),
      operations.map((index) => this.#label(index)), // Last, so that no outline or line covers a number.
    );
  }

  get #plotWidth() {
    return this.#width - LEFT - RIGHT;
  }

  /** @param {number} us */
  #x(us) {
    return LEFT + (us / this.#endUs) * this.#plotWidth;
  }

  /** @param {number} operation */
  #y(operation) {
    return laneY(laneOf(this.#evaluation.plan, operation));
  }

  /** The dashed border that marks a prediction, and the labels to its left. */
  #frame() {
    const box = { x: LEFT, y: TOP, width: this.#plotWidth, height: this.#bottom - TOP };
    return [
      svg("rect", { ...box, fill: "none", stroke: GREY, "stroke-dasharray": "5 4" }),
      svg("text", { y: 13, "font-weight": 650 }, "Predicted"),
      ...this.#evaluation.plan.lanes.map((_, lane) => svg("text", { y: laneY(lane) + TEXT_MIDDLE }, laneName(lane))),
    ];
  }

  #timeAxis() {
    const maxTickCount = this.#width / MIN_TICK_SPACING;
    const stepUs = TICK_STEPS_US.find((us) => this.#endUs / us < maxTickCount) ?? LARGEST_TICK_STEP_US;
    const ticks = [];
    for (let us = 0; us < this.#endUs && this.#x(us) < this.#width - 20; us += stepUs) {
      const label = { x: this.#x(us), y: this.#bottom + 15, "text-anchor": "middle", class: "lw-muted" };
      ticks.push(this.#verticalLine(us, { stroke: GRID_COLOUR }), svg("text", label, `${us} µs`));
    }
    return ticks;
  }

  /** @param {number} index */
  #bar(index) {
    const operation = this.#evaluation.puzzle.operations[index];
    const [startUs, endUs] = this.#evaluation.slots[index];
    const prediction = `predicted ${formatDuration(endUs - startUs)}, from ${formatDuration(startUs)}`;
    return svg(
      "g",
      { "data-operation": index, transform: `translate(${this.#x(startUs)} ${this.#y(index)})` },
      svg("title", {}, `${describeOperation(operation, index)} alone; ${prediction}`),
      svg("rect", {
        y: 3 - ROW_HEIGHT / 2,
        width: this.#length(index),
        height: ROW_HEIGHT - 6,
        rx: 2,
        fill: operationColour(operation),
      }),
    );
  }

  /** @param {number} index */
  #label(index) {
    const { puzzle, slots, faulty } = this.#evaluation;
    const { title } = puzzle.operations[index];
    const length = this.#length(index);
    const isFaulty = faulty.includes(index);
    if (!isFaulty && length <= LETTER_WIDTH * String(index).length) return null;
    const position = { x: this.#x(slots[index][0]) + length / 2, y: this.#y(index) + TEXT_MIDDLE };
    const text = length > 24 + LETTER_WIDTH * title.length ? `${index} ${title}` : String(index);
    return svg("text", { ...position, class: isFaulty ? "lw-bar-label lw-haloed" : "lw-bar-label" }, text);
  }

  /** @param {number} index */
  #length(index) {
    const [startUs, endUs] = this.#evaluation.slots[index];
    return Math.max(this.#x(endUs) - this.#x(startUs) - 1, 1);
  }

  /** Lines at the critical path and at the time to beat. Their labels point apart, so that they cannot collide. */
  #referenceLines() {
    const { bound, target } = this.#evaluation.puzzle;
    const lines = [{ name: "to beat", us: target, dash: "none" }];
    if (this.#showsBound) lines.push({ name: "critical path", us: bound, dash: "2 3" });
    lines.sort((a, b) => a.us - b.us);
    return lines.flatMap(({ name, us, dash }, index) => {
      const x = this.#x(us);
      const labelOnLeft = index === 0 || x > this.#width - 90;
      const position = labelOnLeft ? { x: x - 4, "text-anchor": "end" } : { x: x + 4, "text-anchor": "start" };
      return [
        this.#verticalLine(us, { y1: 2, stroke: "currentColor", "stroke-width": 1.3, "stroke-dasharray": dash }),
        svg("text", { ...position, y: 13 }, name),
      ];
    });
  }

  #deadlockNotice() {
    const position = { x: (LEFT + this.#width) / 2, y: (TOP + this.#bottom) / 2 + 5, "text-anchor": "middle" };
    return svg("text", { ...position, class: "lw-bad" }, "No timeline: this step would never end.");
  }

  /**
   * A line from the end of one operation to a small circle at the start of another.
   * @param {number} source
   * @param {number} target
   * @param {Attributes} style
   */
  #link(source, target, style) {
    const { slots } = this.#evaluation;
    if (!slots[target]) return null;
    const start = `${this.#x(slots[source][1])} ${this.#y(source)}`;
    const end = `${this.#x(slots[target][0])} ${this.#y(target)}`;
    return svg("path", { d: `M${start}L${end}a2 2 0 1 1 0 .1`, fill: "none", "pointer-events": "none", ...style });
  }

  /**
   * @param {number} us
   * @param {Attributes} style
   */
  #verticalLine(us, style) {
    return svg("line", { x1: this.#x(us), x2: this.#x(us), y1: TOP, y2: this.#bottom, ...style });
  }
}

/** @param {number} lane */
function laneY(lane) {
  return TOP + (lane + 0.5) * ROW_HEIGHT;
}
