/** @file Cuts a timeline that is too tall for a sheet of paper into parts, each with its axis, legend and caption. */

/** @import { TimelineWidget } from "../timeline/timeline.js" */
import { find, findAll, html, svg } from "../core/dom.js";

/** @typedef {{ top: number, bottom: number }} Span In pixels, from the top of the first panel. */

/** A Letter page, the shorter of the two usual sizes, less its margins and a section's heading. */
const PAGE_HEIGHT_PX = 800;
/** A taller legend is printed once, after the last part. */
const MAX_REPEATED_LEGEND_PX = 200;

/**
 * Return copies of the drawn timeline that each fit on a page, or none if it fits as it is.
 * @param {TimelineWidget} timeline
 * @returns {HTMLElement[]}
 */
export function timelineParts(timeline) {
  const { node, geometry } = timeline;
  if (node.offsetHeight <= PAGE_HEIGHT_PX) return [];

  const legend = find(node, ".lw-legend");
  const captions = findAll(node, ":scope > p");
  const repeatsLegend = legend.offsetHeight <= MAX_REPEATED_LEGEND_PX;
  const repeated = repeatsLegend ? [legend, ...captions] : captions;
  const textHeight = repeated.reduce((sum, element) => sum + element.offsetHeight, 0);
  const axisHeight = geometry.margin.t;

  const spans = pack(unbreakableSpans(timeline), PAGE_HEIGHT_PX - textHeight - axisHeight);
  const parts = spans.map(({ top, bottom }) =>
    html(
      "div",
      { class: "lw-timeline-part" },
      continuationNote(timeline, top),
      crop(timeline, 0, axisHeight),
      crop(timeline, axisHeight + top, bottom - top),
      repeated.map((element) => element.cloneNode(true)),
    ),
  );
  if (repeatsLegend) return parts;
  return [...parts, html("div", { class: "lw-timeline-part lw-long-legend" }, legend.cloneNode(true))];
}

/**
 * Name the panel that a part begins in the middle of, if it does.
 * @param {TimelineWidget} timeline
 * @param {number} top
 */
function continuationNote({ geometry }, top) {
  const panel = geometry.panelAt(top + 1);
  return top - geometry.boxOf(panel).top > 1 && html("p", {}, `${panel.fullTitle}, continued`);
}

/**
 * Return a span for each panel. One that would not fit on a page by itself gets a span for each row.
 * @param {TimelineWidget} timeline
 * @returns {Span[]}
 */
function unbreakableSpans({ panels, geometry }) {
  return panels.flatMap((panel) => {
    const { top, lanesTop, stripBottom } = geometry.boxOf(panel);
    const bottom = stripBottom + geometry.gap;
    if (bottom - top <= PAGE_HEIGHT_PX - MAX_REPEATED_LEGEND_PX) return [{ top, bottom }];
    const tops = panel.laneNames.map((_, lane) => (lane === 0 ? top : lanesTop + lane * geometry.rowHeight));
    return tops.map((rowTop, lane) => ({ top: rowTop, bottom: tops[lane + 1] ?? bottom }));
  });
}

/**
 * Join neighbouring spans for as long as they fit in `maxHeight`.
 * @param {Span[]} spans
 * @param {number} maxHeight
 */
function pack(spans, maxHeight) {
  /** @type {Span[]} */
  const packed = [];
  for (const span of spans) {
    const current = packed.at(-1);
    if (current && span.bottom - current.top <= maxHeight) {
      current.bottom = span.bottom;
    } else {
      packed.push({ ...span });
    }
  }
  return packed;
}

/**
 * Return a copy of a horizontal band of the plot.
 * @param {TimelineWidget} timeline
 * @param {number} top
 * @param {number} height
 */
function crop({ node, geometry: { width } }, top, height) {
  const layers = [...node.querySelectorAll(".lw-stage .main-svg")].map((layer) => layer.cloneNode(true));
  return svg("svg", { class: "lw-plot", width, height, viewBox: `0 ${top} ${width} ${height}` }, layers);
}
