/** @file Shows a glossary term's definition while the term is pointed at or has the focus. See glossary.py. */

import { html } from "./dom.js";

const MARGIN_PX = 8;

/** Listen on the whole document, so that terms in any view, present or future, have their definitions. */
export function showDefinitionsOfTerms() {
  // It is outside the view, where a scrolling table cannot clip it.
  const tooltip = html("div", { class: "lw-definition", role: "tooltip" });
  /** @type {Element | null} */
  let shownTerm = null;

  /** @param {Element | null} term */
  function show(term) {
    shownTerm = term;
    if (!term?.isConnected) return tooltip.remove();
    tooltip.textContent = term.getAttribute("aria-description");
    document.body.append(tooltip);
    const { left, top, bottom } = term.getBoundingClientRect();
    const fitsBelow = bottom + tooltip.offsetHeight + MARGIN_PX < window.innerHeight;
    const rightmost = document.documentElement.clientWidth - tooltip.offsetWidth - MARGIN_PX;
    tooltip.style.left = `${Math.max(MARGIN_PX, Math.min(left, rightmost))}px`;
    tooltip.style.top = `${fitsBelow ? bottom + MARGIN_PX / 2 : top - tooltip.offsetHeight - MARGIN_PX / 2}px`;
  }

  /** @param {Event} event */
  const follow = ({ target }) => show(target instanceof Element ? target.closest(".lw-term") : null);
  document.addEventListener("pointerover", follow);
  document.addEventListener("focusin", follow);
  document.addEventListener("focusout", () => show(null));
  document.addEventListener("scroll", () => show(shownTerm), { capture: true, passive: true });
  document.addEventListener("keydown", ({ key }) => key === "Escape" && show(null));
}
