/** @file Builds the timeline's Plotly figure. All panels are in one figure, so that they zoom and pan together. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Bar } from "./bars.js" */
/** @import { Colouring } from "./colours.js" */
/** @import { TimelineGeometry } from "./geometry.js" */
/** @import { Panel } from "./panel.js" */
/** @import { Selected } from "./selection.js" */
import { escapeForPlotly, formatDuration, joinParts, truncate } from "../core/format.js";
import { GREY, GRID_COLOUR, TEXT_COLOUR } from "../core/theme.js";
import { finePieces } from "./bars.js";
import { labelTraces, launchTrace, selectionArrows, selectionShapes, toMs, twinPointers } from "./marks.js";

/**
 * Everything that the figure depends on.
 * @typedef {object} Scene
 * @property {Panel[]} panels
 * @property {Bar[]} bars
 * @property {TimeRange} range
 * @property {TimelineGeometry} geometry
 * @property {Colouring} colouring
 * @property {Selected | null} selected
 * @property {boolean} showsLaunches
 * @property {string} inkColour For the selection's outlines and arrows.
 */

const TRANSPARENT = "rgba(0,0,0,0)";
const DIMMED_OPACITY = 0.2;
const PREDICTED_OPACITY = 0.5;
const SPARSE_OPACITY = 0.5;
const ROW_GAP_PIXELS = 3;
const STRIP_BIN_PIXELS = 4;
const MIN_TICK_PIXELS = 75;

/**
 * @param {Scene} scene
 * @returns {PlotlyFigure}
 */
export function buildFigure(scene) {
  const { panels, geometry } = scene;
  const { margin, fontSize } = geometry;
  const stripMax = Math.max(...panels.map((panel) => panel.maxConcurrency));

  const shapes = [
    ...panels.map((panel) => laneBackground(panel, geometry)),
    ...mergedBarShapes(scene),
    ...selectionShapes(scene),
  ];
  const annotations = [
    ...panels.flatMap((panel) => panelLabels(panel, scene)),
    ...selectionArrows(scene),
    ...twinPointers(scene),
  ];
  const panelsWithStrips = geometry.stripHeight > 0 ? panels.filter(({ isHost }) => !isHost) : [];
  const strips = panelsWithStrips.map((panel) => stripTrace(panel, stripMax, scene));
  const launches = panels.some(({ isHost }) => isHost) ? [launchTrace(scene)] : [];

  return {
    data: [barTrace(scene), ...strips, ...launches, ...labelTraces(scene)],
    layout: {
      width: geometry.width,
      height: geometry.plotHeight + margin.t + margin.b,
      margin,
      shapes,
      annotations,
      dragmode: false,
      barmode: "overlay",
      hovermode: "closest",
      hoverdistance: 4,
      hoverlabel: { bgcolor: "#26272F", font: { color: "white" } },
      showlegend: false,
      paper_bgcolor: TRANSPARENT,
      plot_bgcolor: TRANSPARENT,
      font: { family: geometry.fontFamily, color: TEXT_COLOUR, size: fontSize },
      xaxis: timeAxis(scene),
      yaxis: laneAxis(stripMax, scene),
    },
  };
}

/**
 * Return the time axis, with ticks at round times and no more digits than tell them apart.
 * @param {Scene} scene
 */
function timeAxis({ range, geometry }) {
  const roughStepMs = (toMs(range[1] - range[0]) * MIN_TICK_PIXELS * geometry.scale) / geometry.plotWidth;
  const power = 10 ** Math.floor(Math.log10(roughStepMs));
  const stepMs = power * ([1, 2, 5].find((multiple) => multiple * power >= roughStepMs) ?? 10);
  return {
    side: "top",
    range: range.map(toMs),
    fixedrange: true,
    gridcolor: GRID_COLOUR,
    zeroline: false,
    tick0: 0,
    dtick: stepMs,
    tickangle: 0,
    tickformat: `,.${Math.max(Math.ceil(-Math.log10(stepMs) - 1e-9), 0)}f`,
    ticksuffix: " ms",
    tickfont: { size: geometry.labelFontSize },
  };
}

/** @param {Scene} scene */
function barTrace({ bars, range, geometry, colouring }) {
  const usPerPixel = (range[1] - range[0]) / geometry.plotWidth;
  return {
    type: "bar",
    orientation: "h",
    width: geometry.rowHeight - ROW_GAP_PIXELS,
    textposition: "none",
    hoverinfo: "text",
    base: bars.map((bar) => toMs(bar.startUs)),
    x: bars.map((bar) => toMs(drawnUs(bar, usPerPixel))),
    y: bars.map((bar) => geometry.laneY(bar.kernel)),
    hovertext: bars.map(hoverText),
    marker: { color: bars.map((bar) => (bar.kernels.length > 1 ? TRANSPARENT : barColour(bar, colouring))) },
  };
}

/**
 * Return the insides of the merged bars as one path for each colour, which is far cheaper than a bar for each piece.
 * @param {Scene} scene
 * @returns {PlotlyAttributes[]}
 */
function mergedBarShapes({ bars, range, geometry, colouring }) {
  const usPerPixel = (range[1] - range[0]) / geometry.plotWidth;
  const halfHeight = (geometry.rowHeight - ROW_GAP_PIXELS) / 2;
  /** @type {{ colour: string, y: number, startUs: number, endUs: number }[]} */
  const boxes = [];
  for (const bar of bars.filter(({ kernels }) => kernels.length > 1)) {
    const y = geometry.laneY(bar.kernel);
    for (const piece of finePieces(bar, usPerPixel)) {
      const colour = barColour(piece, colouring);
      const endUs = piece.startUs + drawnUs(piece, usPerPixel);
      const previous = boxes.at(-1);
      if (previous?.y === y && previous.colour === colour && piece.startUs - previous.endUs < usPerPixel / 2) {
        previous.endUs = Math.max(previous.endUs, endUs);
      } else {
        boxes.push({ colour, y, startUs: piece.startUs, endUs });
      }
    }
  }
  const x = (/** @type {number} */ us) => toMs(us).toFixed(6);
  return [...Map.groupBy(boxes, ({ colour }) => colour)].map(([colour, own]) => ({
    type: "path",
    layer: "above", // Plotly never removes surplus shapes from its "between" layer.
    path: own
      .map(({ y, startUs, endUs }) => `M${x(startUs)},${y - halfHeight}H${x(endUs)}V${y + halfHeight}H${x(startUs)}Z`)
      .join(""),
    fillcolor: colour,
    fillrule: "nonzero",
    line: { width: 0 },
  }));
}

/**
 * Return a bar's drawn length. A wide bar gives up a pixel, to separate it from the next. A narrow one is widened until
 * it is visible.
 * @param {Bar} bar
 * @param {number} usPerPixel
 */
function drawnUs({ startUs, endUs }, usPerPixel) {
  const lengthUs = endUs - startUs;
  return lengthUs > 5 * usPerPixel ? lengthUs - usPerPixel : Math.max(lengthUs, 0.7 * usPerPixel);
}

/**
 * @param {Bar} bar
 * @param {Colouring} colouring
 */
function barColour(bar, colouring) {
  return withOpacity(colouring.colourOf(bar.kernel), barOpacity(bar));
}

/**
 * A bar outside the highlight is faint. So is a piece whose kernels leave it mostly idle.
 * @param {Bar} bar
 */
function barOpacity({ kernel, startUs, endUs, busyUs, isHighlighted }) {
  if (!isHighlighted) return DIMMED_OPACITY;
  const isSparse = busyUs < (endUs - startUs) / 2;
  return (kernel.panel.isPredicted ? PREDICTED_OPACITY : 1) * (isSparse ? SPARSE_OPACITY : 1);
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
function hoverText({ kernel, kernels, startUs, endUs }) {
  const { panel } = kernel;
  const location = escapeForPlotly(joinParts([kernel.layer, kernel.phase]));
  const name = escapeForPlotly(truncate(kernel.shortName, 60));
  const duration = formatDuration(endUs - startUs);
  if (kernels.length > 1) {
    return `<b>${kernels.length} bars in ${duration}</b>: click to zoom in<br>longest: ${location || name}`;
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
    if (panel.isHost || geometry.stripHeight === 0) continue;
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
    return { ...label, text, x: 0, xanchor: "left", xshift: -geometry.headingOutdent, y };
  });
  if (panel.endUs > range[1] && !panel.isHost) {
    const text = `ends at ${formatDuration(panel.endUs)} →`;
    const y = box.stripBottom + 0.6 * geometry.gap;
    labels.push({ ...label, text, x: 1, xanchor: "right", y, font: { size: geometry.labelFontSize } });
  }
  return labels;
}
