/** @file A lesson's diagram: a small graph of kernels above their timelines. The player moves both. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { DiagramPanel } from "./stream_chart.js" */
import { last, sum } from "../core/arrays.js";
import { html } from "../core/dom.js";
import { legendKey } from "../core/legend.js";
import { Widget } from "../core/widget.js";
import { BoxGraph } from "./box_graph.js";
import { endOf, StreamChart } from "./stream_chart.js";

/** @typedef {{ name: string, after: string[], colour: string }} SketchedKernel */

/**
 * @typedef {object} DiagramPayload
 * @property {DiagramPanel[]} panels
 * @property {SketchedKernel[]} graph
 * @property {Record<string, string>} legend
 * @property {string | null} recorded
 */

/** The type grows until the diagram fills its slide, up to this factor. */
const MAX_SCALE = 1.45;
const ROW_HEIGHT_EM = 3;
const TITLE_HEIGHT_EM = 2.2;
const AXIS_HEIGHT_EM = 1.5;
const SPACING_EM = 2.5;
const MIN_WIDTH_EM = 42;

const AXIS_SLACK = 1.02;
/** Leaves room for the label of an arrow at the end of a recorded call. */
const RECORDED_AXIS_SLACK = 1.14;

export class DiagramWidget extends Widget {
  #diagram;
  #chartBox = html("div", { class: "lw-chart-box" });
  #content = html("div", { class: "lw-diagram" });
  /** @type {BoxGraph | null} */
  #graph = null;
  /** @type {StreamChart | null} */
  #chart = null;
  /** @type {number | null} */
  #time = null;

  /**
   * @param {HTMLElement} node
   * @param {DiagramPayload} diagram
   */
  constructor(node, diagram) {
    super(node);
    this.#diagram = diagram;
    this.isTimed = diagram.recorded !== null;
  }

  /** @override */
  onMount() {
    const { graph, legend } = this.#diagram;
    if (graph.length > 0) {
      const names = graph.map(({ name }) => name);
      const boxes = graph.map((box) => ({ ...box, inputs: box.after.map((name) => names.indexOf(name)) }));
      this.#graph = new BoxGraph(boxes, getComputedStyle(this.node).fontFamily);
      this.#graph.element.style.setProperty("--height", `${this.#graph.heightEm}em`);
    }
    const keys = Object.entries(legend).map(([name, colour]) => legendKey({ name, colour }));
    const legendElement = keys.length > 0 && html("div", { class: "lw-legend" }, keys);
    this.#content.append(...[this.#graph?.element, this.#chartBox, legendElement].filter((part) => !!part));
    this.node.append(this.#content);
    this.onResize();
  }

  /** @override */
  onResize() {
    const { panels } = this.#diagram;
    const rowCount = sum(panels.map(({ rows }) => rows.length));
    const titleCount = panels.filter(({ title }) => title).length;
    const chartEm = rowCount * ROW_HEIGHT_EM + titleCount * TITLE_HEIGHT_EM + AXIS_HEIGHT_EM;
    const em = parseFloat(getComputedStyle(this.node).fontSize);
    const fitsDown = this.node.clientHeight / em / (chartEm + (this.#graph?.heightEm ?? 0) + SPACING_EM);
    const fitsAcross = this.node.clientWidth / em / MIN_WIDTH_EM;
    this.#content.style.fontSize = `${Math.max(Math.min(fitsDown, fitsAcross, MAX_SCALE), 1)}em`;
    this.#chartBox.style.setProperty("--height", `${chartEm}em`);

    const end = endOf(panels) * (this.isTimed ? RECORDED_AXIS_SLACK : AXIS_SLACK);
    this.#chart = new StreamChart(this.#chartBox, panels, { end, isTimed: this.isTimed });
    if (this.#time !== null) this.#chart.showTime(this.#time);
  }

  /** @returns {TimeRange} */
  range() {
    return [0, endOf(this.#diagram.panels)];
  }

  /** Return, in order, a time just after the start of each bar in the last panel. */
  stopsUs() {
    const offset = this.range()[1] / 200;
    const stops = last(this.#diagram.panels).bars.map(({ start, end }) => start + Math.min(offset, (end - start) / 2));
    return stops.sort((a, b) => a - b);
  }

  /**
   * Move the cursor, light up the boxes that the last panel is running, and return their names.
   * @param {number} time
   */
  showTime(time) {
    this.#time = time;
    this.#chart?.showTime(time);
    const started = last(this.#diagram.panels).bars.filter(({ start }) => start <= time);
    const running = started.flatMap(({ node, end }) => (node && time < end ? [node] : []));
    this.#graph?.mark("lw-running", (index) => running.includes(this.#diagram.graph[index].name));
    return running;
  }
}
