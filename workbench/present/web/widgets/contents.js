/** @file The list of a view's sections, which stays in sight and marks the one being read. */

import { findAll, html } from "../core/dom.js";
import { Widget } from "../core/widget.js";

const CURRENT_SECTION_WITHIN_PX = 120; // Of the list's lower edge.

export class ContentsWidget extends Widget {
  #view = this.node.parentElement ?? this.node;
  #sections = findAll(this.#view, "[data-title]");
  // These are buttons, not links, because the URL's fragment holds the timeline's zoom.
  #buttons = this.#sections.map((section) => html("button", { "data-section": section.id }, section.dataset.title));

  /** @override */
  onMount() {
    const { signal } = this;
    this.node.append(html("nav", { "aria-label": "Contents" }, this.#buttons));
    this.#view.addEventListener("click", (event) => this.#scrollToSection(event), { signal });
    document.addEventListener("scroll", () => this.#markCurrentSection(), { capture: true, passive: true, signal });
    this.#markCurrentSection();
  }

  /**
   * Follow a click on any of the view's buttons that names a section.
   * @param {Event} event
   */
  #scrollToSection({ target }) {
    const id = target instanceof HTMLElement ? target.dataset.section : undefined;
    const section = this.#sections.find((candidate) => candidate.id === id);
    if (!section) return;
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  }

  #markCurrentSection() {
    const limit = this.node.getBoundingClientRect().bottom + CURRENT_SECTION_WITHIN_PX;
    const tops = this.#sections.map((section) => section.getBoundingClientRect().top);
    const current = Math.max(0, tops.indexOf(Math.max(...tops.filter((top) => top < limit))));
    for (const [index, button] of this.#buttons.entries()) {
      button.setAttribute("aria-current", String(index === current));
    }
  }
}
