/** @file A lesson's slider, which shows a prediction for each of its values. See lessons/knobs.py. */

/** @import { DiagramPanel } from "./stream_chart.js" */
import { html } from "../core/dom.js";
import { legendKey } from "../core/legend.js";
import { Widget } from "../core/widget.js";
import { endOf, StreamChart } from "./stream_chart.js";

/**
 * @typedef {object} KnobStop
 * @property {number} value
 * @property {number} result A speedup, or a step's time.
 * @property {string} text
 * @property {string | null} measured
 * @property {string} facts
 * @property {number | null} criticalPathUs
 * @property {DiagramPanel[]} panels
 */

/**
 * @typedef {object} KnobPayload
 * @property {string} label
 * @property {string} quantity What the results are.
 * @property {number} start An index into `stops`.
 * @property {boolean} rescales Whether each stop has its own time axis.
 * @property {Record<string, string>} legend
 * @property {KnobStop[]} stops
 */

const AXIS_SLACK = 1.02;

export class KnobWidget extends Widget {
  #knob;
  #slider;
  #columns;
  #value = html("b");
  #readout = html("div", { class: "lw-readout", role: "status" });
  #chartBox = html("div", { class: "lw-chart-box" });

  /**
   * @param {HTMLElement} node
   * @param {KnobPayload} knob
   */
  constructor(node, knob) {
    super(node);
    const { label, start, stops } = knob;
    this.#knob = knob;
    this.#slider = html("input", {
      type: "range",
      min: 0,
      max: stops.length - 1,
      value: start,
      "aria-label": label,
      oninput: () => this.onResize(),
    });
    const largest = Math.max(...stops.map(({ result }) => result));
    this.#columns = stops.map(({ value, result, text }, index) => {
      const onclick = () => {
        this.#slider.valueAsNumber = index;
        this.onResize();
      };
      const column = html("i", { style: `--share: ${result / largest}` });
      return html("div", { onclick }, html("small", {}, text.split(" ")[0]), column, html("span", {}, String(value)));
    });
  }

  /** @override */
  onMount() {
    const { label, legend, stops } = this.#knob;
    const keys = Object.entries(legend).map(([name, colour]) => legendKey({ name, colour }));
    const controls = html(
      "div",
      { class: "lw-knob-controls", style: `--stops: ${stops.length}` },
      this.#readout,
      html("div", { class: "lw-columns" }, this.#columns),
      this.#slider,
      html("p", {}, `${label}: `, this.#value),
    );
    const note = html("span", { class: "lw-muted" }, "A bar is an operation, or several short ones.");
    const timelines = html("div", { class: "lw-knob-timelines" }, this.#chartBox);
    timelines.append(html("div", { class: "lw-legend" }, keys, note));
    this.node.append(controls, timelines);
    this.onResize();
  }

  /** @override */
  onResize() {
    const { quantity, rescales, stops } = this.#knob;
    const chosen = this.#slider.valueAsNumber;
    const { value, text, measured, facts, criticalPathUs, panels } = stops[chosen];
    this.#value.textContent = String(value);
    this.#slider.setAttribute("aria-valuetext", String(value));
    for (const [index, column] of this.#columns.entries()) column.classList.toggle("lw-chosen", index === chosen);
    this.#readout.replaceChildren(
      html("p", {}, quantity),
      html("p", { class: "lw-figure" }, html("b", {}, text), " predicted"),
      html("p", {}, facts),
      html("p", {}, measured ? `Measured on a GPU: ${measured}` : "\xa0"),
    );
    const end = AXIS_SLACK * endOf(rescales ? panels : stops.flatMap((stop) => stop.panels));
    const limit = criticalPathUs === null ? null : { time: criticalPathUs, label: "critical path" };
    new StreamChart(this.#chartBox, panels, { end, isTimed: true, limit });
  }
}
