/** @file Builds the timeline's Plotly figure. All panels are in one figure, so that they zoom and pan together. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Bar } from "./bars.js" */
/** @import { Colouring } from "./colours.js" */
/** @import { TimelineGeometry } from "./geometry.js" */
/** @import { Kernel, Panel } from "./panel.js" */
import { last } from "../core/arrays.js";
import { escapeForPlotly, formatDuration, joinParts, truncate } from "../core/format.js";
import { FONT, GREY, GRID_COLOUR, RED, TEXT_COLOUR } from "../core/theme.js";

/**
 * Everything that the figure depends on.
 * @typedef {object} Scene
 * @property {Panel[]} panels
 * @property {Bar[]} bars
 * @property {TimeRange} range
 * @property {TimelineGeometry} geometry
 * @property {Colouring} colouring
 * @property {Kernel | null} selected
 * @property {string} outlineColour For the selected kernel.
 * @property {"zoom" | "pan"} dragMode
 */

/** The index of the trace that holds the bars. Each other trace is a panel's strip. */
export const BAR_TRACE = 0;

const TRANSPARENT = "rgba(0,0,0,0)";
const DIMMED_OPACITY = 0.2;
const PREDICTED_OPACITY = 0.5;
const MIN_MERGED_OPACITY = 0.4;
const STRIP_BIN_PIXELS = 4;

/**
 * @param {Scene} scene
 * @returns {PlotlyFigure}
 */
export function buildFigure(scene) {
  const { panels, geometry, range, selected } = scene;
  const { margin, fontSize } = geometry;
  const stripMax = Math.max(...panels.map((panel) => panel.maxConcurrency));

  const shapes = panels.map((panel) => laneBackground(panel, geometry));
  const annotations = panels.flatMap((panel) => panelLabels(panel, scene));
  if (selected) {
    shapes.push(selectionOutline(selected, scene));
    annotations.push(...waitArrows(selected, scene));
  }

  return {
    data: [barTrace(scene), ...panels.map((panel) => stripTrace(panel, stripMax, scene))],
    layout: {
      width: geometry.width,
      height: geometry.plotHeight + margin.t + margin.b,
      margin,
      shapes,
      annotations,
      dragmode: scene.dragMode,
      barmode: "overlay",
      hovermode: "closest",
      hoverdistance: 4,
      hoverlabel: { bgcolor: "#26272F", font: { color: "white" } },
      showlegend: false,
      paper_bgcolor: TRANSPARENT,
      plot_bgcolor: TRANSPARENT,
      font: { family: FONT, color: TEXT_COLOUR, size: fontSize },
      xaxis: {
        side: "top",
        range: range.map(toMs),
        gridcolor: GRID_COLOUR,
        zeroline: false,
        exponentformat: "none",
        title: { text: "time (ms)", standoff: 4, font: { size: fontSize } },
      },
      yaxis: laneAxis(stripMax, scene),
    },
  };
}

/** @param {number} us */
function toMs(us) {
  return us / 1000;
}

/** @param {Scene} scene */
function barTrace({ bars, range, geometry, colouring }) {
  const usPerPixel = (range[1] - range[0]) / geometry.plotWidth;
  /**
   * A wide bar gives up a pixel, to separate it from the next. A narrow one is widened until it is visible.
   * @param {Bar} bar
   */
  const drawnUs = ({ startUs, endUs }) => {
    const lengthUs = endUs - startUs;
    return lengthUs > 5 * usPerPixel ? lengthUs - usPerPixel : Math.max(lengthUs, 0.7 * usPerPixel);
  };
  return {
    type: "bar",
    orientation: "h",
    width: geometry.rowHeight - 3,
    textposition: "none",
    hoverinfo: "text",
    base: bars.map((bar) => toMs(bar.startUs)),
    x: bars.map((bar) => toMs(drawnUs(bar))),
    y: bars.map((bar) => geometry.laneY(bar.kernel)),
    hovertext: bars.map(hoverText),
    marker: { color: bars.map((bar) => withOpacity(colouring.colourOf(bar.kernel), barOpacity(bar))) },
  };
}

/**
 * A bar outside the highlight is faint. One that merges several kernels fades with the idle time between them.
 * @param {Bar} bar
 */
function barOpacity({ kernel, startUs, endUs, busyUs, isHighlighted }) {
  if (!isHighlighted) return DIMMED_OPACITY;
  const busyShare = busyUs > 0 ? Math.min(busyUs / (endUs - startUs), 1) : 1;
  return (kernel.panel.isPredicted ? PREDICTED_OPACITY : 1) * Math.max(busyShare, MIN_MERGED_OPACITY);
}

/**
 * @param {string} colour In the form #RRGGBB.
 * @param {number} opacity
 */
function withOpacity(colour, opacity) {
  const alpha = Math.round(255 * opacity);
  return colour + alpha.toString(16).padStart(2, "0");
}

/** @param {Bar} bar */
function hoverText({ kernel, kernelCount, startUs, endUs }) {
  const { panel } = kernel;
  const location = escapeForPlotly(joinParts([kernel.layer, kernel.phase]));
  const name = escapeForPlotly(truncate(kernel.shortName, 60));
  const duration = formatDuration(endUs - startUs);
  if (kernelCount > 1) {
    return `<b>${kernelCount} bars in ${duration}</b>: click to zoom in<br>longest: ${location || name}`;
  }
  const heading = location && `<b>${joinParts([location, panel.hasFragments && panel.fragmentLabel(kernel)])}</b>`;
  return joinParts([heading, name, panel.isPredicted ? `predicted ${duration}` : duration], "<br>");
}

/**
 * Return the grey area under a panel, whose height is the number of running kernels.
 * @param {Panel} panel
 * @param {number} stripMax The count at the full height, which is the same for all panels.
 * @param {Scene} scene
 */
function stripTrace(panel, stripMax, { range, geometry }) {
  const [fromUs, toUs] = range;
  const binCount = Math.round(geometry.plotWidth / STRIP_BIN_PIXELS);
  const counts = panel.meanConcurrency(range, binCount);
  const binCentresUs = counts.map((_, bin) => fromUs + ((bin + 0.5) * (toUs - fromUs)) / binCount);
  const bottom = geometry.boxOf(panel).stripBottom;
  const pixelsPerKernel = (geometry.stripHeight - 2) / stripMax;
  return {
    type: "scatter",
    mode: "lines",
    fill: "toself",
    fillcolor: "rgba(128,128,128,0.45)",
    line: { width: 0, shape: "hvh", color: GREY },
    x: [fromUs, ...binCentresUs, toUs].map(toMs),
    y: [bottom, ...counts.map((count) => bottom - pixelsPerKernel * Math.min(count, stripMax)), bottom],
    hoveron: "points",
    hoverinfo: "text",
    hovertext: ["", ...counts.map((count) => `${count.toFixed(1)} running`), ""],
  };
}

/**
 * @param {number} stripMax
 * @param {Scene} scene
 */
function laneAxis(stripMax, { panels, geometry }) {
  const tickvals = [];
  const ticktext = [];
  for (const panel of panels) {
    for (const lane of panel.laneNames.keys()) {
      tickvals.push(geometry.laneY({ panel, lane }));
      ticktext.push(escapeForPlotly(panel.laneLabel(lane)));
    }
    tickvals.push(geometry.boxOf(panel).stripBottom - geometry.stripHeight / 2 + 1);
    ticktext.push(`<i>running, 0–${stripMax}</i>`);
  }
  return {
    range: [geometry.plotHeight, 0],
    fixedrange: true,
    showgrid: false,
    zeroline: false,
    tickfont: { size: geometry.labelFontSize },
    ticklabelstandoff: 4,
    tickvals,
    ticktext,
  };
}

/**
 * A measured panel's lanes have a grey background, and a predicted panel's have a dashed border.
 * @param {Panel} panel
 * @param {TimelineGeometry} geometry
 * @returns {PlotlyAttributes}
 */
function laneBackground(panel, geometry) {
  const { lanesTop, lanesBottom } = geometry.boxOf(panel);
  return {
    type: "rect",
    layer: "below",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: lanesTop,
    y1: lanesBottom,
    fillcolor: panel.isPredicted ? TRANSPARENT : "rgba(128,128,128,0.07)",
    line: { width: panel.isPredicted ? 1.5 : 0, dash: "dash", color: GREY },
  };
}

/**
 * Return a panel's heading and, if the panel continues beyond the right edge, a note of where it ends.
 * @param {Panel} panel
 * @param {Scene} scene
 */
function panelLabels(panel, { geometry, range }) {
  const box = geometry.boxOf(panel);
  const label = { showarrow: false, align: "left", xref: "paper", yanchor: "middle" };
  /** @type {PlotlyAttributes[]} */
  const labels = box.headingLines.map((text, line) => {
    const y = box.top + 0.55 * geometry.titleHeight + line * geometry.lineHeight;
    return { ...label, text, x: 0, xanchor: "left", y };
  });
  if (panel.endUs > range[1]) {
    const text = `ends at ${formatDuration(panel.endUs)} →`;
    const y = box.stripBottom + 0.6 * geometry.gap;
    labels.push({ ...label, text, x: 1, xanchor: "right", y, font: { size: 11 * geometry.scale } });
  }
  return labels;
}

/**
 * @param {Kernel} kernel
 * @param {Scene} scene
 */
function selectionOutline(kernel, { geometry, outlineColour }) {
  const y = geometry.laneY(kernel);
  return {
    type: "rect",
    x0: toMs(kernel.startUs),
    x1: toMs(kernel.endUs),
    y0: y - geometry.rowHeight / 2,
    y1: y + geometry.rowHeight / 2,
    line: { color: outlineColour, width: 2 },
  };
}

/**
 * Return an arrow for each wait of a kernel's operation, from the awaited operation's last kernel to this one's first.
 * @param {Kernel} kernel
 * @param {Scene} scene
 */
function waitArrows(kernel, { geometry, range }) {
  const { operation } = kernel;
  if (!operation) return [];
  const sources = operation.waitsFor.filter(({ kernels }) => kernels.length > 0).map(({ kernels }) => last(kernels));
  return sources.map((source) => ({
    name: "wait",
    text: "",
    x: toMs(operation.kernels[0].startUs),
    y: geometry.laneY(kernel),
    axref: "x",
    ayref: "y",
    ax: toMs(Math.max(source.endUs, range[0])),
    ay: geometry.laneY(source),
    arrowhead: 2,
    arrowwidth: 2,
    arrowcolor: RED,
  }));
}
