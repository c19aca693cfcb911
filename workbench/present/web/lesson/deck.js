/**
 * @file Shows one slide of a lesson at a time, and keeps its number in the URL's fragment.
 *
 * An offline file holds all of its lessons. The workbench sends one, and a click on another's button, which has a
 * `data-action`, asks the server for that one.
 */

import { find, findAll, html } from "../core/dom.js";
import { mountWidgets } from "../core/mounting.js";
import { fragmentParameter, setFragmentParameter, ViewState } from "../core/view_state.js";
import { LAYOUT_EVENT, Widget } from "../core/widget.js";

/** A presenter's remote control sends Page Up and Page Down. */
const KEY_DIRECTIONS = new Map([
  ["ArrowLeft", -1],
  ["ArrowRight", 1],
  ["PageUp", -1],
  ["PageDown", 1],
]);

export class DeckWidget extends Widget {
  #lessons = findAll(this.node, ".lw-lesson");
  #lesson = this.#lessons[0];
  #index = 0;
  #back = find(this.node, "[name=back]");
  #next = find(this.node, "[name=next]");
  #workbench;
  /** @type {ViewState<{ large: boolean }>} */
  #state;

  /**
   * @param {HTMLElement} node
   * @param {{ large: boolean, workbench: string | null }} payload Only an offline file has the workbench's URL.
   */
  constructor(node, { large, workbench }) {
    super(node);
    this.#workbench = workbench;
    this.#state = new ViewState("lessons", { large });
  }

  /** @override */
  onMount() {
    const { node, signal } = this;
    if (this.#workbench !== null) this.#workOffline(this.#workbench);
    this.#setUpLargeType();
    this.#keepWithinWindow();
    this.#back.addEventListener("click", () => this.#move(-1));
    this.#next.addEventListener("click", () => this.#move(1));
    node.addEventListener("click", (event) => this.#onLessonButton(event));
    window.addEventListener("click", (event) => this.#closeMenus(event.target), { signal });
    window.addEventListener("keydown", (event) => this.#onKeyDown(event), { signal });
    window.addEventListener("hashchange", () => this.#followUrl(), { signal });
    this.#followUrl();
  }

  get #slides() {
    return findAll(this.#lesson, ".lw-slide");
  }

  /** @param {string | null | undefined} slug */
  #lessonNamed(slug) {
    return this.#lessons.find((lesson) => lesson.dataset.lesson === slug);
  }

  #followUrl() {
    if (!this.node.isConnected) return;
    const number = Number.parseInt(fragmentParameter("slide") ?? "", 10) || 1;
    this.#show(this.#lessonNamed(fragmentParameter("lesson")) ?? this.#lessons[0], number - 1);
  }

  /** @param {number} direction */
  #move(direction) {
    this.#show(this.#lesson, this.#index + direction);
  }

  /**
   * @param {HTMLElement} lesson
   * @param {number} index The nearest slide is shown if there is none with this index.
   */
  #show(lesson, index) {
    this.#lesson = lesson;
    const slides = this.#slides;
    this.#index = Math.min(Math.max(index, 0), slides.length - 1);
    for (const other of this.#lessons) other.hidden = other !== lesson;
    for (const [position, slide] of slides.entries()) slide.hidden = position !== this.#index;
    if (this.#workbench === null) this.#nameLessonInUrl();
    if (this.#lessons.length > 1) setFragmentParameter("lesson", lesson.dataset.lesson ?? null);
    setFragmentParameter("slide", String(this.#index + 1));
    this.#updateBar();
    window.dispatchEvent(new Event(LAYOUT_EVENT)); // The slide may have been drawn at another size.
    mountWidgets(slides[this.#index]);
  }

  #updateBar() {
    const { lesson: slug = "", title = "" } = this.#lesson.dataset;
    find(this.node, "h1").textContent = title;
    for (const button of findAll(this.node, ".lw-lesson-menu button")) {
      button.setAttribute("aria-current", String(button.dataset.action === slug));
    }
    const links = this.#slides.map((_, index) => {
      const slide = String(index + 1);
      const fragment = new URLSearchParams(this.#lessons.length > 1 ? { lesson: slug, slide } : { slide });
      const onclick = (/** @type {MouseEvent} */ event) => {
        if (event.ctrlKey || event.metaKey || event.shiftKey) return;
        event.preventDefault();
        this.#show(this.#lesson, index);
        find(this.node, ".lw-slide-links [aria-current]").focus();
      };
      const isCurrent = index === this.#index;
      return html("a", { href: `#${fragment}`, "aria-current": isCurrent && "step", onclick }, slide);
    });
    find(this.node, ".lw-slide-links").replaceChildren(...links);
    // A disabled button would lose the keyboard's focus.
    this.#back.setAttribute("aria-disabled", String(this.#index === 0));
    this.#next.setAttribute("aria-disabled", String(this.#index === links.length - 1));
  }

  /** @param {KeyboardEvent} event */
  #onKeyDown(event) {
    const { key, target } = event;
    if (key === "Escape") this.#closeMenus(null);
    const direction = KEY_DIRECTIONS.get(key);
    const hasModifier = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
    if (!direction || hasModifier || event.defaultPrevented || !this.node.isConnected) return;
    const usesArrows = target instanceof Element && target.matches("input:not([type=checkbox]), select, textarea");
    if (usesArrows && key.startsWith("Arrow")) return;
    event.preventDefault();
    this.#move(direction);
  }

  /** @param {Event} event */
  #onLessonButton(event) {
    const slug = event.target instanceof HTMLElement && event.target.dataset.action;
    if (!slug) return;
    this.#closeMenus(null);
    const lesson = this.#lessonNamed(slug);
    if (!lesson) return;
    event.stopPropagation(); // There is no need to ask the server.
    this.#show(lesson, 0);
  }

  /** @param {EventTarget | null} clicked A menu stays open if this is its own button. */
  #closeMenus(clicked) {
    for (const menu of findAll(this.node, ".lw-menu")) {
      if (!(clicked instanceof Node && find(menu, "summary").contains(clicked))) menu.removeAttribute("open");
    }
  }

  #setUpLargeType() {
    const checkbox = /** @type {HTMLInputElement} */ (find(this.node, "[name=large]"));
    const apply = () => {
      this.node.classList.toggle("lw-large", checkbox.checked);
      window.dispatchEvent(new Event(LAYOUT_EVENT));
    };
    checkbox.checked = this.#state.values.large;
    checkbox.addEventListener("change", () => {
      this.#state.update({ large: checkbox.checked });
      apply();
    });
    apply();
  }

  /** Tell the style sheet how much of the window is above the deck. That changes when a run's status appears. */
  #keepWithinWindow() {
    const page = this.node.closest("[data-testid=stMainBlockContainer]") ?? document.body;
    const measure = () => {
      const topPx = this.node.getBoundingClientRect().top - page.getBoundingClientRect().top;
      this.node.style.setProperty("--above", `${Math.ceil(topPx)}px`);
    };
    // Resizing what an observer watches from its callback is reported as an error.
    const observer = new ResizeObserver(() => requestAnimationFrame(measure));
    observer.observe(page);
    this.signal.addEventListener("abort", () => observer.disconnect());
    measure();
  }

  /** Without this, a link to a slide would open that slide of whichever lesson its reader saw last. */
  #nameLessonInUrl() {
    const url = new URL(location.href);
    url.searchParams.set("lesson", this.#lesson.dataset.lesson ?? "");
    history.replaceState(history.state, "", url);
  }

  /**
   * Point the exercises at the workbench that the file came from, and hide the buttons for lessons that it lacks.
   * @param {string} workbench
   */
  #workOffline(workbench) {
    this.node.classList.add("lw-offline");
    for (const link of findAll(this.node, ".lw-exercise")) {
      link.setAttribute("href", new URL(link.getAttribute("href") ?? "", workbench).href);
    }
    for (const button of findAll(this.node, "[data-action]")) button.hidden = !this.#lessonNamed(button.dataset.action);
  }
}
