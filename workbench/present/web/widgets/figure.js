/** @file A Plotly figure that Python built. */

/** @import { LegendEntry } from "../core/legend.js" */
import { findAll, html } from "../core/dom.js";
import { payloadText, widgetAt } from "../core/mounting.js";
import { FONT, TEXT_COLOUR, textScale } from "../core/theme.js";
import { Widget } from "../core/widget.js";
import { exportButtons, plotToSvg } from "../export/buttons.js";

const FONT_SIZE = 13;
const LIVE_FIGURES = ".lw-live [data-widget=figure]";

export class FigureWidget extends Widget {
  #plot = /** @type {PlotlyElement} */ (html("div"));
  #figure;
  #json;
  #fontSize;

  /**
   * @param {HTMLElement} node
   * @param {PlotlyFigure} figure
   */
  constructor(node, figure) {
    super(node);
    this.#figure = figure;
    this.#json = payloadText(node);
    this.#fontSize = FONT_SIZE * textScale(node);
  }

  /** @override */
  async onMount() {
    this.node.append(this.#plot, exportButtons(this, this.node.dataset.name ?? ""));
    await this.#draw();
  }

  /** @override */
  onResize() {
    this.#draw();
  }

  /** @override */
  onDispose() {
    Plotly.purge(this.#plot);
  }

  /**
   * Redraw with a newer figure, unless it is the same.
   * @param {string} json
   */
  update(json) {
    if (json === this.#json) return;
    this.#json = json;
    this.#figure = JSON.parse(json);
    this.#draw();
  }

  toSvg() {
    return plotToSvg(this.#plot);
  }

  /** @returns {LegendEntry[]} An entry for each named trace that has a single colour. */
  legend() {
    const entries = [];
    for (const { name, showlegend, type, mode, line, marker } of this.#figure.data) {
      const colour = line?.color ?? marker?.color;
      if (!name || showlegend === false || typeof colour !== "string") continue;
      const isLine = type === "scatter" && mode?.includes("lines");
      const plainName = new DOMParser().parseFromString(name, "text/html").body.textContent ?? "";
      entries.push({ name: plainName, colour, dash: isLine ? (line?.dash ?? "solid") : undefined });
    }
    return entries;
  }

  #draw() {
    const { data, layout } = this.#figure;
    const size = this.#fontSize;
    /** @param {PlotlyAttributes | undefined} axis */
    const withTitleFont = (axis) => axis && { ...axis, title: { ...axis.title, font: { size } } };
    const fittedLayout = {
      ...layout,
      font: { family: FONT, color: TEXT_COLOUR, size },
      width: this.node.clientWidth,
      height: layout.height * Math.max(textScale(this.node), 1),
      xaxis: withTitleFont(layout.xaxis),
      yaxis: withTitleFont(layout.yaxis),
    };
    return Plotly.react(this.#plot, data, fittedLayout, { displayModeBar: false });
  }
}

/**
 * Move the drawn figures of a run in progress into the view that replaces theirs, and give them its data.
 * That view is replaced every second, and new figures would flicker.
 * @param {HTMLElement} oldView
 * @param {HTMLElement} newView The caller must put it in the document before it yields.
 */
export function reuseLiveFigures(oldView, newView) {
  const drawnNodes = new Map(findAll(oldView, `${LIVE_FIGURES}[data-drawn]`).map((node) => [node.dataset.name, node]));
  for (const placeholder of findAll(newView, LIVE_FIGURES)) {
    const figure = widgetAt(drawnNodes.get(placeholder.dataset.name) ?? null, FigureWidget);
    if (!figure) continue;
    placeholder.replaceWith(figure.node);
    queueMicrotask(() => figure.update(payloadText(placeholder))); // It has no width until it is in the document.
  }
}
