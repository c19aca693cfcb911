/** @file The sentences under a timeline: on the page, in print and in a saved picture. */

/** @import { Panel } from "./panel.js" */
/** @import { Selected } from "./selection.js" */
/** @import { TimelineState } from "./timeline.js" */
import { last } from "../core/arrays.js";
import { html } from "../core/dom.js";
import { formatDuration, formatShare, joinParts, plural } from "../core/format.js";
import { nameOf } from "./gaps.js";
import { summariseRange } from "./range_summary.js";

/**
 * Return a note that explains why a strip counts more kernels than there are lanes, or null if none does.
 * A trace needs no such note, since its rows are the real streams.
 * @param {Panel[]} panels
 */
export function concurrencyNote(panels) {
  const [panel] = panels
    .filter(({ operations, isPredicted }) => operations.length > 0 && !isPredicted)
    .filter(({ maxConcurrency, plannedLaneCount }) => maxConcurrency > plannedLaneCount)
    .sort((a, b) => b.maxConcurrency - a.maxConcurrency);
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
 * Return how to read the timeline, for a reader who cannot point at it.
 * @param {Panel[]} panels
 * @param {string} colourMode Its name in the menu.
 */
export function readingGuide(panels, colourMode) {
  const { laneNoun, barNoun } = last(panels);
  const host = panels.some(({ isHost }) => isHost) && "The CPU's rows show each thread's operators and CUDA calls.";
  const rows = `Each row is one ${laneNoun}, and each bar one ${barNoun} or several short ones, coloured by ${colourMode}.`;
  return joinParts([rows, `The grey strip counts the ${plural(barNoun)} that run at once.`, host], " ");
}

/**
 * Return a sentence that says which bars are highlighted, or "" if no filter is active.
 * @param {TimelineState} state
 */
export function describeHighlight({ focus, search, critical }) {
  const query = String(search).trim();
  const conditions = joinParts(
    [
      focus && `belong to ${focus.name}`,
      query && `match “${query}”`,
      critical && "lie on the critical path, the longest chain of dependent operations",
    ],
    " and ",
  );
  return conditions && `Bars in full colour ${conditions}. The others are faded.`;
}

/**
 * Return sentences that explain the outlines, arrows and shading of a selection.
 * @param {Selected} selected
 */
export function describeSelection(selected) {
  const { panel, range, links } = selected;
  const length = formatDuration(range[1] - range[0]);
  if (selected.kind === "gap") {
    return `Shaded: ${panel.laneLabel(selected.gap.lane)} was idle for ${length}. ${selected.reason.evidence}`;
  }
  if (selected.kind === "range") {
    const { busyUs, overlapUs } = summariseRange(panel, range);
    const overlap = formatShare(overlapUs / (busyUs || 1));
    return `Shaded: ${length} of ${panel.fullTitle}, busy for ${formatDuration(busyUs)}, ${overlap} of that overlapped.`;
  }
  const arrows = panel.isHost ? "Arrows lead to what it launched." : "Arrows come from what it waited for.";
  const hasTwins = selected.twins.some(({ kernels }) => kernels.length > 0);
  return joinParts(
    [
      `Outlined: ${nameOf(selected.kernel)}, ${length}.`,
      links.length > 0 && arrows,
      hasTwins && "Dotted outlines mark the same work in the other timelines.",
    ],
    " ",
  );
}
