/** @file The buttons that save a chart as SVG or PNG. */

/** @import { LegendEntry } from "../core/legend.js" */
import { button, html } from "../core/dom.js";
import { EXPORT_FONT } from "../core/theme.js";
import { readCaption } from "./caption.js";
import { composePicture } from "./picture.js";

/**
 * A widget that can be saved as a picture.
 * @typedef {object} Exportable
 * @property {HTMLElement} node
 * @property {() => string | Promise<string>} toSvg Returns the chart's markup, without a legend.
 * @property {() => LegendEntry[]} legend
 */

const MIN_PLOT_WIDTH = 640;
const PNG_SCALE = 2;
const MAX_CANVAS_SIDE = 16000; // Browsers refuse a much larger canvas.
const MAX_FILE_STEM_LENGTH = 150;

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
 * @param {PlotlyElement} plot
 */
export function plotToSvg(plot) {
  const font = { ...plot.layout.font, family: EXPORT_FONT };
  const layout = { ...structuredClone(plot.layout), showlegend: false, font };
  const size = { width: Math.max(plot.clientWidth, MIN_PLOT_WIDTH), height: plot.layout.height };
  return Plotly.toImage({ data: plot.data, layout }, { format: "svg", imageDataOnly: true, ...size });
}

/**
 * @param {Exportable} chart
 * @param {string} name
 * @param {"svg" | "png"} format
 */
async function save(chart, name, format) {
  const caption = readCaption(chart.node);
  const markup = composePicture(await chart.toSvg(), caption, chart.legend());
  const blob = format === "svg" ? new Blob([markup], { type: "image/svg+xml" }) : await renderPng(markup);
  const topic = name.startsWith("chart-") && caption.heading ? caption.heading : name;
  const fileName = `${fileStem(`${caption.title} ${topic}`)}.${format}`;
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
 * @returns {Promise<Blob>}
 */
async function renderPng(markup) {
  const image = html("img", { src: `data:image/svg+xml,${encodeURIComponent(markup)}` });
  await image.decode();
  const scale = Math.min(PNG_SCALE, MAX_CANVAS_SIDE / Math.max(image.width, image.height));
  const canvas = html("canvas", { width: image.width * scale, height: image.height * scale });
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve, reject) => {
    canvas.toBlob((blob) => (blob ? resolve(blob) : reject(new Error("The browser could not encode the PNG."))));
  });
}
