/** @file Which kernels the search, the critical path and the focus highlight. */

/** @import { Focus } from "../core/channel.js" */
/** @import { Kernel, Panel } from "./panel.js" */
import { sum } from "../core/arrays.js";

/** The kernels that pass all three filters. With no filter active, that is every kernel. */
export class Highlight {
  #kernels;
  #durationsUs;

  /**
   * @param {Panel[]} panels
   * @param {{ search: string, critical: boolean, focus: Focus | null }} filters
   */
  constructor(panels, { search, critical, focus }) {
    const query = String(search).trim().toLowerCase(); // A link that was edited by hand may hold any JSON value.
    const matches = cachedMatcher(query);
    /** @param {Kernel} kernel */
    const passes = (kernel) => {
      if (critical && !kernel.operation?.isCritical) return false;
      if (!isInFocus(kernel, focus)) return false;
      return matches(kernel.name) || matches(kernel.layer) || matches(kernel.operation?.name ?? "");
    };

    this.isActive = Boolean(query || critical || focus);
    const kernelsByPanel = panels.map((panel) => (this.isActive ? panel.kernels.filter(passes) : []));
    this.#kernels = new Set(kernelsByPanel.flat());
    this.#durationsUs = new Map(
      panels.map((panel, index) => [panel, sum(kernelsByPanel[index].map((kernel) => kernel.durationUs))]),
    );
  }

  get count() {
    return this.#kernels.size;
  }

  /** @param {Kernel} kernel */
  has(kernel) {
    return !this.isActive || this.#kernels.has(kernel);
  }

  /**
   * Return the total duration of a panel's highlighted kernels.
   * @param {Panel} panel
   */
  durationUs(panel) {
    return this.#durationsUs.get(panel) ?? 0;
  }
}

/**
 * @param {Kernel} kernel
 * @param {Focus | null} focus
 */
export function isInFocus({ layer, operation }, focus) {
  if (focus?.layer && layer !== focus.layer) return false;
  if (focus?.operations && !(operation && focus.operations.includes(operation.index))) return false;
  if (!focus?.sites) return true;
  const site = operation?.site;
  return site != null && (focus.siteRanges ?? [focus.sites]).some(([first, last]) => site >= first && site <= last);
}

/**
 * Return a function that tests whether a text contains `query`. Kernel names are long and repeat, so it caches.
 * @param {string} query In lowercase.
 * @returns {(text: string) => boolean}
 */
function cachedMatcher(query) {
  const results = new Map();
  return (text) => {
    if (!results.has(text)) results.set(text, text.toLowerCase().includes(query));
    return results.get(text);
  };
}
