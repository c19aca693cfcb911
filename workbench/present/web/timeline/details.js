/** @file The timeline's prose: the selected kernel's details, and the note under the plot. */

/** @import { Kernel, Operation, Panel } from "./panel.js" */
import { html } from "../core/dom.js";
import { formatDuration, joinParts, plural, truncate } from "../core/format.js";

const MAX_KERNEL_NAME_LENGTH = 220;

/**
 * Return the contents of the box that describes a kernel.
 * @param {Kernel} kernel
 * @param {string} layerTitle
 * @param {() => void} onClose
 */
export function kernelDetails(kernel, layerTitle, onClose) {
  const title = html("b", {}, `${kernel.panel.title}: ${kernel.shortName}`);
  const closeButton = html("button", { title: "Close", "aria-label": "Close", onclick: onClose }, "×");
  const list = html("dl");
  for (const [name, text] of Object.entries(kernelFacts(kernel, layerTitle))) {
    if (text) list.append(html("dt", {}, name), html("dd", {}, text));
  }
  return [html("header", {}, title, closeButton), list];
}

/**
 * Return a note that explains why a strip counts more kernels than there are lanes, or null if none does.
 * A trace needs no such note, since its rows are the real streams.
 * @param {Panel[]} panels
 */
export function concurrencyNote(panels) {
  const panel = panels
    .filter(({ operations, isPredicted }) => operations.length > 0 && !isPredicted)
    .findLast(({ maxConcurrency, plannedLaneCount }) => maxConcurrency > plannedLaneCount);
  if (!panel) return null;
  const { title, laneNoun, maxConcurrency, plannedLaneCount } = panel;
  const lanes = plannedLaneCount === 1 ? `1 ${laneNoun}` : `${plannedLaneCount} ${plural(laneNoun)}`;
  return html(
    "p",
    { class: "lw-muted lw-crowding" },
    `The grey strips count kernels, not ${plural(laneNoun)}: “${title}” runs up to ${maxConcurrency} at once on ${lanes}. `,
    "cuDNN may run one operation's kernels concurrently on its own streams, ",
    "and a kernel may start while the previous one is finishing.",
  );
}

/**
 * Return each fact's text by its name. A fact that does not apply has no text.
 * @param {Kernel} kernel
 * @param {string} layerTitle
 */
function kernelFacts(kernel, layerTitle) {
  const { panel, operation, durationUs, serialUs } = kernel;
  const timing = `${formatDuration(durationUs)}, from ${formatDuration(kernel.startUs)} on ${panel.laneLabel(kernel.lane)}`;
  const waits = operation?.waitsFor.map(describeAwaited).join("; ");
  return {
    [layerTitle]: joinParts([kernel.layer, kernel.phase, panel.hasFragments && panel.fragmentLabel(kernel)]),
    Operation: operation && joinParts([operation.name, operation.isCritical && "on the critical path"], ", "),
    Shapes: operation?.shapes,
    [panel.isPredicted ? "Predicted" : "Measured"]: timing,
    Slowdown: serialUs
      ? `${(durationUs / serialUs).toFixed(2)}× the ${formatDuration(serialUs)} that it takes when run serially`
      : null,
    Launch: kernel.launch,
    "Waits for": operation && (waits || `only its own ${panel.laneNoun}`),
    Kernel: panel.isPredicted ? null : truncate(kernel.name, MAX_KERNEL_NAME_LENGTH),
  };
}

/** @param {Operation} operation */
function describeAwaited({ name, layer, kernels }) {
  const kernel = kernels.at(-1);
  return kernel ? `${name} in ${layer} (${kernel.panel.laneLabel(kernel.lane)})` : `${name} in ${layer}`;
}
