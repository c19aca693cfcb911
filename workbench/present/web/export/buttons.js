/** @file The buttons that save a chart as SVG or PNG. */

/** @import { LegendEntry } from "../core/legend.js" */
/** @import { Size } from "./picture.js" */
import { button, html } from "../core/dom.js";
import { EXPORT_FONT } from "../core/theme.js";
import { readCaption } from "./caption.js";
import { composePicture, composeSlide } from "./picture.js";

/**
 * A widget that can be saved as a picture.
 * @typedef {object} Exportable
 * @property {HTMLElement} node
 * @property {() => string | Promise<string>} toSvg Returns the chart's markup, without a legend.
 * @property {() => LegendEntry[]} legend
 * @property {() => string[]} [pictureNotes] Returns sentences that explain the chart's highlighting.
 */

const MIN_PLOT_WIDTH = 640;
const SLIDE_FONT_SIZE = 16;
const SLIDE_LABEL_GAP = 5; // Between a bar and the label that stands on it.
const PNG_SCALE = 2;
const MAX_CANVAS_SIDE = 16000; // Browsers refuse a much larger canvas.
const MAX_FILE_STEM_LENGTH = 200;

/**
 * @param {Exportable} chart
 * @param {string} name Ends the file's name. A chart that is only numbered ("chart-2") uses its heading instead.
 */
export function exportButtons(chart, name) {
  return html(
    "span",
    { class: "lw-export" },
    button("SVG", "Save this chart as SVG", () => save(chart, name, "svg")),
    button("PNG", "Save this chart as PNG", () => save(chart, name, "png")),
  );
}

/**
 * Return the SVG markup of a Plotly chart, without its legend.
 * @param {PlotlyFigure} figure
 * @param {Size} size
 */
function figureToSvg({ data, layout }, size) {
  const font = { ...layout.font, family: EXPORT_FONT };
  const bareLayout = { ...structuredClone(layout), showlegend: false, font };
  return Plotly.toImage({ data, layout: bareLayout }, { format: "svg", imageDataOnly: true, ...size });
}

/**
 * Return the SVG markup of a drawn chart at its present size, without its legend.
 * @param {PlotlyElement} plot
 */
export function plotToSvg(plot) {
  return figureToSvg(plot, { width: Math.max(plot.clientWidth, MIN_PLOT_WIDTH), height: plot.layout.height });
}

/**
 * Return the SVG markup of a drawn chart, laid out afresh in type that can be read on a slide.
 * @param {PlotlyElement} plot
 * @param {Size} size
 */
function plotToSlideSvg({ data, layout }, size) {
  const font = { ...layout.font, size: SLIDE_FONT_SIZE };
  /** @param {PlotlyAttributes} axis */
  const withFont = (axis) => ({ ...axis, title: { ...axis.title, font: { size: SLIDE_FONT_SIZE } } });
  const annotations = layout.annotations?.map((/** @type {PlotlyAttributes} */ label) =>
    label.yanchor === "bottom" ? { ...label, yshift: SLIDE_LABEL_GAP } : label,
  );
  const slideLayout = { ...layout, font, annotations, xaxis: withFont(layout.xaxis), yaxis: withFont(layout.yaxis) };
  return figureToSvg({ data, layout: slideLayout }, size);
}

/**
 * A chart that can take any shape is saved as a slide. A timeline or a layer graph keeps the shape that it has.
 * @param {Exportable} chart
 * @param {string} name
 * @param {"svg" | "png"} format
 */
async function save(chart, name, format) {
  const caption = readCaption(chart.node);
  /** @type {PlotlyElement | null} */
  const figure = chart.node.querySelector("[data-widget=figure] > .js-plotly-plot");
  const headline = name === "speedup" ? caption.verdict : caption.heading;
  const markup = figure
    ? await composeSlide((size) => plotToSlideSvg(figure, size), headline, caption, chart.legend())
    : composePicture(await chart.toSvg(), caption, chart.legend(), chart.pictureNotes?.() ?? []);
  const pngScale = figure ? 1 : PNG_SCALE;
  const blob = format === "svg" ? new Blob([markup], { type: "image/svg+xml" }) : await renderPng(markup, pngScale);
  const topic = name.startsWith("chart-") && caption.heading ? caption.heading : name;
  const fileName = `${fileStem(`${caption.fileStem} ${topic}`)}.${format}`;
  html("a", { href: URL.createObjectURL(blob), download: fileName }).click();
}

/**
 * Reduce a text to lowercase letters, digits and hyphens.
 * @param {string} text
 */
function fileStem(text) {
  const words = text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  return words.join("-").slice(-MAX_FILE_STEM_LENGTH);
}

/**
 * @param {string} markup
 * @param {number} wantedScale
 * @returns {Promise<Blob>}
 */
async function renderPng(markup, wantedScale) {
  const image = html("img", { src: `data:image/svg+xml,${encodeURIComponent(markup)}` });
  await image.decode();
  const scale = Math.min(wantedScale, MAX_CANVAS_SIDE / Math.max(image.width, image.height));
  const canvas = html("canvas", { width: image.width * scale, height: image.height * scale });
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve, reject) => {
    canvas.toBlob((blob) => (blob ? resolve(blob) : reject(new Error("The browser could not encode the PNG."))));
  });
}
