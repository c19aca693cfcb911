/** @file Printing a standalone HTML file. */

import { LAYOUT_EVENT } from "../core/widget.js";

/**
 * Redraw the charts at the paper's width just before printing.
 *
 * A browser shrinks the whole page if a chart is wider than the paper, and it lays out the paper before any chart can
 * redraw. So this applies the print rules to the screen for the duration, and has the charts follow at once.
 */
export function fitChartsToPaperWhenPrinting() {
  const printRules = [...document.styleSheets]
    .flatMap((sheet) => [...sheet.cssRules])
    .filter((rule) => rule instanceof CSSMediaRule)
    .filter((rule) => rule.media.mediaText === "print");

  /** @param {string} media */
  const applyRulesTo = (media) => {
    for (const rule of printRules) rule.media.mediaText = media;
    window.dispatchEvent(new Event(LAYOUT_EVENT));
  };
  window.addEventListener("beforeprint", () => applyRulesTo("all"));
  window.addEventListener("afterprint", () => applyRulesTo("print"));
}
