/**
 * @file The layer graph widget. Selecting a box highlights its kernels, and selecting a kernel finds its box.
 *
 * The timeline owns the selection. The graph asks for a change with a "focus" message, and shows what the timeline
 * then reports in a "selection" message.
 */

/** @import { GraphSelection } from "../core/channel.js" */
/** @import { LegendEntry } from "../core/legend.js" */
/** @import { LayerBox } from "./box.js" */
/** @import { NetworkPayload } from "./payload.js" */
import { last } from "../core/arrays.js";
import { button, html, svg } from "../core/dom.js";
import { TOP_LEVEL } from "../core/layer_names.js";
import { legendKey } from "../core/legend.js";
import { paletteColour, textScale } from "../core/theme.js";
import { ViewState } from "../core/view_state.js";
import { Widget } from "../core/widget.js";
import { exportButtons } from "../export/buttons.js";
import { linkedTimeline, TIMELINE_SELECTOR } from "../timeline/timeline.js";
import { CRITICAL_COLOUR } from "./box.js";
import { drawGraph, exportDrawing } from "./drawing.js";
import { groupCalls, initiallyExpanded } from "./grouping.js";
import { scrollToBox, scrollToBranches } from "./scrolling.js";

export class NetworkWidget extends Widget {
  #pane = html("div", { class: "lw-graph" });
  #legend = html("div", { class: "lw-legend" });
  #drawing = svg("svg");
  #calls;
  /** @type {ViewState<{ open: string[] }>} The expanded modules. */
  #viewState;
  /** @type {LayerBox[]} */
  #boxes = [];
  /** @type {GraphSelection} */
  #selection = { focus: null, site: null };

  /**
   * @param {HTMLElement} node
   * @param {NetworkPayload} payload
   */
  constructor(node, { key, layers, calls, laneNoun }) {
    super(node);
    this.#calls = calls;
    this.#viewState = new ViewState(key, { open: initiallyExpanded(calls) });
    this.laneNoun = laneNoun;
    this.isTimed = calls.some((call) => call.lanes);
    this.layers = new Map(
      Object.entries(layers).map(([name, [kind, parameterCount]]) => [name, { kind, parameterCount }]),
    );
  }

  /** @override */
  onMount() {
    this.#legend.hidden = !this.isTimed;
    this.node.append(this.#toolbar(), this.#legend, this.#pane);
    this.#draw();
    scrollToBranches(this.#pane, this.#boxes);

    this.channel.on("selection", (selection) => this.#onSelection(selection));
    this.channel.on("running", (sites) => this.#onRunning(sites));
    if (this.channel.container.querySelector(TIMELINE_SELECTOR)) {
      linkedTimeline(this.channel)?.announceSelection(); // A timeline that mounts later announces it by itself.
    } else {
      this.channel.on("focus", (focus) => this.#onSelection({ focus, site: null }));
    }
  }

  /** @override */
  onResize() {
    this.#draw();
  }

  /** @param {LayerBox} box */
  toggleSelection(box) {
    if (this.#isSelected(box)) {
      this.channel.send("focus", null);
    } else {
      this.#focusOn([box]);
    }
  }

  /**
   * @param {string} module
   * @param {number} anchorSite A site of the box that was clicked.
   */
  expand(module, anchorSite) {
    this.#setExpanded([...this.#expanded, module], anchorSite);
  }

  /**
   * @param {string} module
   * @param {number} anchorSite A site of the box that was clicked.
   */
  collapse(module, anchorSite) {
    const others = this.#expanded.filter((other) => other !== module);
    this.#setExpanded(others, anchorSite);
  }

  /** @returns {LegendEntry[]} */
  legend() {
    if (!this.isTimed) return [];
    const lanes = [...new Set(this.#boxes.map((box) => box.lane))].sort((a, b) => a - b);
    return [
      ...lanes.map((lane) => ({ name: `${this.laneNoun} ${lane}`, colour: paletteColour(lane) })),
      { name: "critical path, forward", colour: CRITICAL_COLOUR, outline: true },
    ];
  }

  toSvg() {
    return exportDrawing(this.#drawing);
  }

  get #expanded() {
    return this.#viewState.values.open;
  }

  #toolbar() {
    const expandAll = () => {
      const collapsed = this.#boxes.filter((box) => box.group.isCollapsed).map((box) => box.group.module);
      this.#setExpanded([...new Set([...this.#expanded, ...collapsed])]);
    };
    const buttons = [
      button("Expand", "Open every module by one level", expandAll),
      button("Collapse", "Close every module", () => this.#setExpanded([TOP_LEVEL])),
    ];
    return html(
      "div",
      { class: "lw-toolbar" },
      html("span", { class: "lw-group" }, buttons),
      html("span", { class: "lw-muted lw-spacer" }, this.isTimed && "Click a box to highlight its kernels."),
      exportButtons(this, "network"),
    );
  }

  /**
   * @param {string[]} modules
   * @param {number} [anchorSite] The box with this site stays under the pointer, and keeps the keyboard focus.
   */
  #setExpanded(modules, anchorSite) {
    const anchor = () => this.#boxes.find((box) => box.group.contains(anchorSite))?.element;
    const anchorTop = () => anchor()?.getBoundingClientRect().top ?? 0;
    const topBefore = anchorTop();
    const hadFocus = this.#pane.contains(document.activeElement);

    this.#viewState.update({ open: modules });
    this.#draw();
    this.#pane.scrollTop += anchorTop() - topBefore;
    if (hadFocus) anchor()?.focus();
  }

  #draw() {
    const groups = groupCalls(this.#calls, new Set(this.#expanded));
    const fit = { availableWidth: this.#pane.clientWidth - 4, scale: textScale(this.node) };
    const { boxes, drawing } = drawGraph(groups, this, fit);
    this.#boxes = boxes;
    this.#drawing = drawing;
    this.#pane.replaceChildren(drawing);
    this.#legend.replaceChildren(...this.legend().map(legendKey));
    this.#showSelection();
  }

  /** @param {LayerBox} box */
  #isSelected({ group }) {
    const sites = this.#selection.focus?.sites;
    if (!sites) return group.contains(this.#selection.site);
    return group.firstSite <= sites[1] && sites[0] <= group.lastSite;
  }

  #showSelection() {
    const selected = this.#boxes.filter((box) => this.#isSelected(box));
    this.#markBoxes("lw-picked", selected);

    const sites = this.#selection.focus?.sites;
    if (!sites) return;
    if (selected.length === 0) {
      this.channel.send("focus", null);
    } else if (selected[0].group.firstSite < sites[0] || last(selected).group.lastSite > sites[1]) {
      // A collapsed module's box stands for all of its layers, so the timeline must highlight them all.
      this.#focusOn(selected);
    }
  }

  /** @param {LayerBox[]} boxes Consecutive boxes. */
  #focusOn(boxes) {
    this.channel.send("focus", { sites: [boxes[0].group.firstSite, last(boxes).group.lastSite], name: boxes[0].name });
  }

  /** @param {GraphSelection} selection */
  #onSelection(selection) {
    this.#selection = selection;
    this.#showSelection();
    const first = this.#boxes.find((box) => this.#isSelected(box));
    if (first) scrollToBox(this.#pane, first);
  }

  /** @param {(number | null)[]} sites */
  #onRunning(sites) {
    const running = this.#boxes.filter(({ group }) => sites.some((site) => group.contains(site)));
    this.#markBoxes("lw-running", running);
    if (running.length > 0) scrollToBox(this.#pane, running.find((box) => box.group.isCritical) ?? running[0]);
  }

  /**
   * Give a CSS class to these boxes, and take it from the others.
   * @param {string} className
   * @param {LayerBox[]} marked
   */
  #markBoxes(className, marked) {
    for (const box of this.#boxes) box.element.classList.toggle(className, marked.includes(box));
  }
}
