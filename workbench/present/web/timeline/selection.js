/** @file What is selected: a kernel, a gap or a range of time. The URL keeps a reference, which is resolved here. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Gap, GapReason } from "./gaps.js" */
/** @import { Kernel, Panel } from "./panel.js" */
/** @import { Link } from "./relations.js" */
/** @import { Twin } from "./twins.js" */
import { explainGap, gapAt } from "./gaps.js";
import { linksOf } from "./relations.js";
import { twinsOf } from "./twins.js";

/**
 * A selection as the URL keeps it. It has one of `kernel`, `gap` and `range`.
 * @typedef {object} SelectionReference
 * @property {number} panel
 * @property {string} panelTitle Tells whether the panel at that position still shows the same schedule.
 * @property {{ index: number, site: number | null, layer: string }} [kernel]
 * @property {{ lane: number, timeUs: number }} [gap]
 * @property {TimeRange} [range]
 */

/** @typedef {{ panel: Panel, range: TimeRange, links: Link[] }} SelectedPart */
/** @typedef {SelectedPart & { kind: "kernel", kernel: Kernel, twins: Twin[] }} SelectedKernel */
/** @typedef {SelectedPart & { kind: "gap", gap: Gap, reason: GapReason }} SelectedGap */
/** @typedef {SelectedPart & { kind: "range" }} SelectedRange */
/** @typedef {SelectedKernel | SelectedGap | SelectedRange} Selected */

/**
 * Return what a reference points to, or null if these panels do not have it.
 * @param {SelectionReference | null} reference
 * @param {Panel[]} panels
 * @returns {Selected | null}
 */
export function resolveSelection(reference, panels) {
  const panel = reference && panels[reference.panel];
  if (!panel || panel.title !== reference.panelTitle) return null;

  const kernel = reference.kernel && panel.kernels[reference.kernel.index];
  if (kernel) {
    const twins = twinsOf(kernel, panels);
    return { kind: "kernel", panel, range: [kernel.startUs, kernel.endUs], links: linksOf(kernel), kernel, twins };
  }

  const gap = reference.gap && gapAt(panel, reference.gap.lane, reference.gap.timeUs);
  if (gap) {
    const reason = explainGap(gap);
    const links = gap.next ? linksOf(gap.next).filter(({ from }) => from === reason.source) : [];
    return { kind: "gap", panel, range: [gap.startUs, gap.endUs], links, gap, reason };
  }

  const { range } = reference;
  return isTimeRange(range) ? { kind: "range", panel, range, links: [] } : null;
}

/**
 * Return whether a value is a range of some length. A link that was edited by hand may hold any JSON.
 * @param {unknown} value
 * @returns {value is TimeRange}
 */
export function isTimeRange(value) {
  return Array.isArray(value) && value.length === 2 && value.every(Number.isFinite) && value[1] > value[0];
}
