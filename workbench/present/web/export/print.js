/** @file Printing a standalone HTML file. */

import { findAll, html, svg } from "../core/dom.js";
import { widgetAt } from "../core/mounting.js";
import { LAYOUT_EVENT } from "../core/widget.js";
import { TIMELINE_SELECTOR, TimelineWidget } from "../timeline/timeline.js";
import { FigureWidget } from "../widgets/figure.js";
import { legendSymbol } from "./picture.js";
import { timelineParts } from "./timeline_parts.js";

/**
 * Redraw the charts at the paper's width just before printing.
 *
 * A browser shrinks the whole page if a chart is wider than the paper, and it lays out the paper before any chart can
 * redraw. So this applies the print rules to the screen for the duration, and has the charts follow at once.
 */
export function fitChartsToPaperWhenPrinting() {
  const printRules = [...document.styleSheets]
    .flatMap((sheet) => [...sheet.cssRules])
    .filter((rule) => rule instanceof CSSMediaRule)
    .filter((rule) => rule.media.mediaText === "print");

  /** @param {string} media */
  const applyRulesTo = (media) => {
    for (const rule of printRules) rule.media.mediaText = media;
    window.dispatchEvent(new Event(LAYOUT_EVENT));
  };
  /** @type {(() => void)[]} */
  const undoSteps = [];
  window.addEventListener("beforeprint", () => {
    applyRulesTo("all");
    undoSteps.push(...findAll(document, "[data-widget=figure]").map(moveLegendBelow));
    undoSteps.push(...findAll(document, TIMELINE_SELECTOR).map(divideAmongPages));
  });
  window.addEventListener("afterprint", () => {
    for (const undo of undoSteps.splice(0)) undo();
    applyRulesTo("print");
  });
}

/**
 * Replace Plotly's legend, which scrolls when it is long, with one that wraps. Return a function that undoes it.
 * @param {HTMLElement} node
 */
function moveLegendBelow(node) {
  const figure = widgetAt(node, FigureWidget);
  const plot = node.querySelector(".js-plotly-plot");
  if (!(figure && plot instanceof HTMLElement && plot.querySelector(".legend"))) return () => {};
  const keys = figure.legend().map((entry) => {
    const symbol = svg("svg", { width: 22, height: 20 }, legendSymbol(entry, 0, 0));
    return html("span", { class: "lw-key" }, symbol, entry.name);
  });
  const legend = html("div", { class: "lw-legend" }, keys);
  node.append(legend);
  Plotly.relayout(plot, { showlegend: false });
  return () => {
    legend.remove();
    Plotly.relayout(plot, { showlegend: true });
  };
}

/**
 * Print a timeline that is taller than a page as several. Return a function that undoes it.
 * @param {HTMLElement} node
 */
function divideAmongPages(node) {
  const timeline = widgetAt(node, TimelineWidget);
  const parts = timeline ? timelineParts(timeline) : [];
  // They go first, because their clip paths share ids with those of the hidden original, and the first one counts.
  node.prepend(...parts);
  return () => {
    for (const part of parts) part.remove();
  };
}
