/** @file What is drawn over the bars: their names, the selection with its arrows and twins, and the host's launches. */

/** @import { Font } from "../core/text_layout.js" */
/** @import { Bar } from "./bars.js" */
/** @import { Scene } from "./figure.js" */
/** @import { Kernel } from "./panel.js" */
/** @import { Link } from "./relations.js" */
import { last } from "../core/arrays.js";
import { escapeForPlotly, formatDuration } from "../core/format.js";
import { TOP_LEVEL } from "../core/layer_names.js";
import { isLight } from "../core/perceived_colour.js";
import { textWidth, truncateToWidth } from "../core/text_layout.js";
import { TEXT_COLOUR } from "../core/theme.js";

const MIN_LABELLED_PIXELS = 34;
const MIN_LABEL_LETTERS = 4;
const LABEL_PADDING = 3;
const MIN_OUTLINE_PIXELS = 5;
const MAX_SELECTION_ARROWS = 12;
const MAX_TWIN_OUTLINES = 24;
const MAX_LAUNCH_ARROWS = 40;
const SHADE = "rgba(47,143,199,0.2)";
const SHADE_EDGE = "#2F8FC7";

/** The text colour for each kind of bar. Plotly makes a class of each name, by which timeline.css keeps the colour. */
const LABEL_COLOURS = { onDark: "#FFFFFF", onLight: "#111111", onPage: TEXT_COLOUR };

/** @param {number} us */
export function toMs(us) {
  return us / 1000;
}

/**
 * Return traces that write each bar's name in its visible part, if there is room. Plotly's own bar text is centred on
 * the whole bar, and measures every label in the DOM, which is slow.
 * @param {Scene} scene
 */
export function labelTraces({ bars, range, geometry, colouring }) {
  const usPerPixel = (range[1] - range[0]) / geometry.plotWidth;
  const font = { size: geometry.labelFontSize, family: geometry.fontFamily };
  /** @type {Map<number, number>} Where the last label ends, by its y. Kernels in one row can overlap. */
  const labelEndsUs = new Map();
  const labels = bars.flatMap((bar) => {
    const startUs = Math.max(bar.startUs, range[0]);
    const pixels = (Math.min(bar.endUs, range[1]) - startUs) / usPerPixel;
    if (bar.kernels.length > 1 || pixels < MIN_LABELLED_PIXELS * geometry.scale) return [];
    const text = barName(bar.kernel, 0.94 * pixels - 2 * LABEL_PADDING, font);
    if (text.endsWith("…") && text.length <= MIN_LABEL_LETTERS) return [];
    const y = geometry.laneY(bar.kernel);
    if (startUs < (labelEndsUs.get(y) ?? -Infinity)) return [];
    labelEndsUs.set(y, startUs + textWidth(text, font) * usPerPixel);
    const x = toMs(startUs + LABEL_PADDING * usPerPixel);
    return [{ text, x, y, ground: groundOf(bar, colouring.colourOf(bar.kernel)) }];
  });
  return Object.entries(LABEL_COLOURS).map(([uid, color]) => {
    const own = labels.filter(({ ground }) => ground === uid);
    return {
      type: "scatter",
      uid,
      mode: "text",
      hoverinfo: "skip",
      textposition: "middle right",
      textfont: { ...font, color },
      x: own.map(({ x }) => x),
      y: own.map(({ y }) => y),
      text: own.map(({ text }) => escapeForPlotly(text)),
    };
  });
}

/**
 * @param {Bar} bar
 * @param {string} colour
 */
function groundOf({ isHighlighted, kernel }, colour) {
  if (!isHighlighted || kernel.panel.isPredicted) return "onPage";
  return isLight(colour) ? "onLight" : "onDark";
}

/**
 * Return as much of a kernel's layer and name as fits.
 * @param {Kernel} kernel
 * @param {number} maxWidth
 * @param {Font} font
 */
function barName({ panel, layer, shortName }, maxWidth, font) {
  if (panel.isTrace || !layer || layer === TOP_LEVEL) return truncateToWidth(shortName, maxWidth, font);
  if (textWidth(`${layer} · ${shortName.slice(0, 6)}…`, font) <= maxWidth) {
    return truncateToWidth(`${layer} · ${shortName}`, maxWidth, font);
  }
  // Neighbouring layers differ at the end of their names, so the outer modules are dropped first.
  const parts = layer.split(".");
  const endings = parts.map((_, index) => (index === 0 ? layer : `…${parts.slice(index).join(".")}`));
  const fitting = [...endings, last(parts)].find((text) => textWidth(text, font) <= maxWidth && /\p{L}/u.test(text));
  return fitting ?? truncateToWidth(layer, maxWidth, font);
}

/**
 * Return the outlines and the shading that show the selection.
 * @param {Scene} scene
 * @returns {PlotlyAttributes[]}
 */
export function selectionShapes(scene) {
  const { selected, geometry } = scene;
  if (!selected) return [];
  if (selected.kind === "kernel") {
    const twins = selected.twins.flatMap(({ kernels }) => kernels.slice(0, MAX_TWIN_OUTLINES));
    return [outline(selected.kernel, "selected", scene), ...twins.map((twin) => outline(twin, "twin", scene))];
  }
  const { lanesTop, stripBottom } = geometry.boxOf(selected.panel);
  const [y0, y1] = selected.kind === "gap" ? rowEdges(selected.gap, scene) : [lanesTop, stripBottom];
  const [x0, x1] = selected.range.map(toMs);
  return [
    { type: "rect", name: selected.kind, x0, x1, y0, y1, fillcolor: SHADE, line: { color: SHADE_EDGE, width: 1 } },
  ];
}

/**
 * @param {Kernel} kernel
 * @param {"selected" | "twin"} name
 * @param {Scene} scene
 */
function outline(kernel, name, scene) {
  const { range, geometry, inkColour } = scene;
  const minLengthUs = (MIN_OUTLINE_PIXELS * (range[1] - range[0])) / geometry.plotWidth;
  const paddingUs = Math.max(minLengthUs - kernel.durationUs, 0) / 2;
  const [y0, y1] = rowEdges(kernel, scene);
  const line = { color: inkColour, width: 2, dash: name === "twin" ? "3px,2px" : "solid" };
  return { type: "rect", name, x0: toMs(kernel.startUs - paddingUs), x1: toMs(kernel.endUs + paddingUs), y0, y1, line };
}

/**
 * @param {Pick<Kernel, "panel" | "lane">} position
 * @param {Scene} scene
 */
function rowEdges(position, { geometry }) {
  const y = geometry.laneY(position);
  return [y - geometry.rowHeight / 2, y + geometry.rowHeight / 2];
}

/**
 * Return a label at the edge of each panel whose twin of the selected kernel is out of view.
 * @param {Scene} scene
 */
export function twinPointers({ selected, range, geometry }) {
  const twins = selected?.kind === "kernel" ? selected.twins : [];
  return twins.flatMap(({ kernels }) => {
    if (kernels.length === 0 || kernels.some(({ startUs, endUs }) => startUs < range[1] && endUs > range[0])) return [];
    const [twin] = kernels;
    const text = `twin at ${formatDuration(twin.startUs)}`;
    const edge =
      twin.startUs < range[0]
        ? { text: `← ${text}`, x: 0, xanchor: "left" }
        : { text: `${text} →`, x: 1, xanchor: "right" };
    const font = { size: geometry.labelFontSize };
    const y = geometry.boxOf(twin.panel).lanesBottom + geometry.stripHeight / 2;
    return [
      { ...edge, name: "twin", xref: "paper", y, showarrow: false, font, bgcolor: SHADE, bordercolor: SHADE_EDGE },
    ];
  });
}

/**
 * Return an arrow for each of the selection's links. Waits come first, since there may be too many to draw.
 * @param {Scene} scene
 */
export function selectionArrows(scene) {
  const links = scene.selected?.links ?? [];
  return links
    .filter(({ from, to }) => from.startUs <= scene.range[1] && to.startUs >= scene.range[0])
    .filter(({ kind, from }) => kind !== "dependency" || from.endUs >= scene.range[0])
    .sort((a, b) => Number(b.kind === "wait") - Number(a.kind === "wait"))
    .slice(0, MAX_SELECTION_ARROWS)
    .map((link) => arrow(link, scene));
}

/**
 * @param {Link} link
 * @param {Scene} scene
 */
function arrow({ kind, from, to }, { geometry, range, inkColour }) {
  // Plotly leaves out an arrow that has an end outside the view.
  const inView = (/** @type {number} */ us) => toMs(Math.min(Math.max(us, range[0]), range[1]));
  // Between neighbours on one row, an arrow from the end of the first would have no length.
  const isSameRow = from.panel === to.panel && from.lane === to.lane;
  const tailUs = isSameRow || kind === "launch" ? (from.startUs + from.endUs) / 2 : from.endUs;
  const drop = isSameRow ? 0.3 * geometry.rowHeight : 0; // Below the bars' names.
  return {
    name: kind,
    text: "",
    x: inView(to.startUs),
    y: geometry.laneY(to) + drop,
    axref: "x",
    ayref: "y",
    ax: inView(tailUs),
    ay: geometry.laneY(from) + drop,
    arrowhead: 2,
    arrowsize: kind === "dependency" ? 1.3 : 1,
    arrowwidth: kind === "dependency" ? 1.2 : 2,
    arrowcolor: inkColour,
  };
}

/**
 * Return a trace of thin arrows from the host's calls to the kernels that they launched, where both are in view.
 * If there are too many, each part of the view gets the arrow of its longest kernel.
 * @param {Scene} scene
 */
export function launchTrace({ bars, range, geometry, showsLaunches }) {
  const isInView = (/** @type {Kernel} */ { startUs }) => range[0] <= startUs && startUs <= range[1];
  /** @type {{ from: Kernel, to: Kernel }[]} */
  let launches = [];
  for (const { kernel: to, isHighlighted } of showsLaunches ? bars : []) {
    const from = to.launchedBy;
    // A CUDA graph's launch gets one arrow, to its first kernel.
    if (from && isHighlighted && isInView(from) && isInView(to) && from.launched[0] === to) launches.push({ from, to });
  }
  if (launches.length > MAX_LAUNCH_ARROWS) {
    const binUs = (range[1] - range[0]) / MAX_LAUNCH_ARROWS;
    launches.sort((a, b) => a.to.durationUs - b.to.durationUs);
    launches = [...new Map(launches.map((launch) => [Math.floor(launch.to.startUs / binUs), launch])).values()];
  }
  const colour = "rgba(128,134,146,0.75)";
  const halfRow = geometry.rowHeight / 2 - 1;
  return {
    type: "scatter",
    uid: "launches",
    mode: "lines+markers",
    hoverinfo: "skip",
    x: launches.flatMap(({ from, to }) => [toMs(from.startUs), toMs(to.startUs), null]),
    y: launches.flatMap(({ from, to }) => [geometry.laneY(from) + halfRow, geometry.laneY(to) - halfRow, null]),
    line: { color: colour, width: 1 },
    marker: {
      symbol: "arrow",
      angleref: "previous",
      color: colour,
      line: { width: 0 },
      size: launches.flatMap(() => [0, 7, 0]),
    },
  };
}
