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
import { last, sum } from "../core/arrays.js";
import { button, html } from "../core/dom.js";
import { TOP_LEVEL } from "../core/layer_names.js";
import { legendKey } from "../core/legend.js";
import { GREY, paletteColour } from "../core/theme.js";
import { ViewState } from "../core/view_state.js";
import { Widget } from "../core/widget.js";
import { exportButtons } from "../export/buttons.js";
import { linkedTimeline, TIMELINE_SELECTOR } from "../timeline/timeline.js";
import { CRITICAL_COLOUR } from "./box.js";
import { drawGraph, exportDrawing } from "./drawing.js";
import { keepLabelsInView } from "./frame.js";
import { groupCalls } from "./grouping.js";
import { firstBranches, initiallyExpanded } from "./initial_view.js";
import { GraphOverview } from "./overview.js";
import { GraphViewport } from "./viewport.js";

export class NetworkWidget extends Widget {
  #viewport = new GraphViewport(() => this.#onMove());
  #overview = new GraphOverview(this.#viewport);
  #legend = html("div", { class: "lw-legend" });
  /** @type {ViewState<{ open: string[], unfolded: number[] }>} The expanded modules, and the unfolded repeats. */
  #viewState;
  /** @type {LayerBox[]} */
  #boxes = [];
  /** @type {GraphSelection} */
  #selection = { focus: null, site: null };

  /**
   * @param {HTMLElement} node
   * @param {NetworkPayload} network
   */
  constructor(node, network) {
    super(node);
    const { key, layers, calls, tasks, laneNoun } = network;
    this.network = network;
    this.#viewState = new ViewState(key, { open: initiallyExpanded(network), unfolded: /** @type {number[]} */ ([]) });
    this.laneNoun = laneNoun;
    this.isTimed = laneNoun !== undefined;
    this.totalUs = sum([...calls, ...tasks].map((work) => work.cost ?? 0));
    this.layers = new Map(
      Object.entries(layers).map(([name, [kind, parameterCount]]) => [name, { kind, parameterCount }]),
    );
  }

  /** @override */
  onMount() {
    this.#legend.hidden = !this.isTimed;
    const frame = html("div", { class: "lw-graph-frame" }, this.#viewport.pane, this.#overview.element);
    this.node.append(this.#toolbar(), this.#legend, frame);
    this.#draw();
    const branches = firstBranches(this.#boxes);
    this.#viewport.showRow(branches.length > 0 ? branches : this.#boxes.slice(0, 1));

    this.channel.on("selection", (selection) => this.#onSelection(selection));
    if (this.channel.container.querySelector(TIMELINE_SELECTOR)) {
      linkedTimeline(this.channel)?.announceSelection(); // A timeline that mounts later announces it by itself.
    } else {
      this.channel.on("focus", (focus) => this.#onSelection({ focus, site: null }));
    }
  }

  /** @override */
  onResize() {
    this.#viewport.refresh();
  }

  /** @param {LayerBox} box */
  toggleSelection(box) {
    if (this.#isSelected(box)) {
      this.channel.send("focus", null);
    } else if (box.group.task) {
      this.channel.send("focus", { layer: box.name, name: box.name });
    } else {
      this.#focusOn([box]);
    }
  }

  /**
   * @param {string} module
   * @param {number} [anchorSite] A site of the box that was clicked.
   */
  expand(module, anchorSite) {
    this.#changeView({ open: [...this.#expanded, module] }, anchorSite);
  }

  /**
   * @param {string} module
   * @param {number} [anchorSite] A site of the box that was clicked.
   */
  collapse(module, anchorSite) {
    const others = this.#expanded.filter((other) => other !== module);
    this.#changeView({ open: others }, anchorSite);
  }

  /**
   * @param {number} repeat Its index in the payload.
   * @param {number} anchorSite The site of its first call.
   */
  toggleFold(repeat, anchorSite) {
    const { unfolded } = this.#viewState.values;
    const others = unfolded.filter((other) => other !== repeat);
    this.#changeView({ unfolded: unfolded.includes(repeat) ? others : [...others, repeat] }, anchorSite);
  }

  /** @returns {LegendEntry[]} */
  legend() {
    if (!this.isTimed) return [];
    const groups = this.#boxes.map((box) => box.group);
    const unfused = groups.filter((group) => !group.isFused);
    const lanes = [...new Set(unfused.map((group) => group.mainLane))].sort((a, b) => a - b);
    return [
      ...lanes.map((lane) => ({ name: `${this.laneNoun} ${lane}`, colour: paletteColour(lane) })),
      ...(unfused.length < groups.length ? [{ name: "fused into a neighbour", colour: GREY }] : []),
      { name: "critical path, forward", colour: CRITICAL_COLOUR, outline: true },
    ];
  }

  /** Return the sentences that explain a saved picture. */
  pictureNotes() {
    const isFolded = this.#viewport.drawing.querySelector(".lw-repeat") !== null;
    return [
      this.isTimed &&
        "Percentages are shares of the total time, forward and backward. A stronger colour marks a costlier box.",
      isFolded && "A count such as ×4 marks identical blocks that are drawn once, with their figures added up.",
    ].filter((note) => note !== false);
  }

  toSvg() {
    return exportDrawing(this.#viewport.drawing);
  }

  get #expanded() {
    return this.#viewState.values.open;
  }

  #toolbar() {
    const expandAll = () => {
      const collapsed = this.#boxes.filter((box) => box.group.isCollapsed).map((box) => box.group.module);
      this.#changeView({ open: [...new Set([...this.#expanded, ...collapsed])] });
    };
    const buttons = [
      button("Expand", "Open every module by one level", expandAll),
      button("Collapse", "Close every module", () => this.#changeView({ open: [TOP_LEVEL], unfolded: [] })),
    ];
    return html(
      "div",
      { class: "lw-toolbar" },
      html("span", { class: "lw-group" }, buttons),
      this.#viewport.controls,
      this.isTimed && button("Costliest", "Select the costliest layer, then the next", () => this.#selectCostliest()),
      html("span", { class: "lw-spacer" }),
      exportButtons(this, "network"),
    );
  }

  #onMove() {
    this.#overview.placeWindow();
    keepLabelsInView(this.#viewport.drawing, this.#viewport.visible);
  }

  #selectCostliest() {
    const ranked = this.#boxes.toSorted((a, b) => b.heat - a.heat);
    const next = ranked[(ranked.findLastIndex((box) => this.#isSelected(box)) + 1) % ranked.length];
    if (next) this.toggleSelection(next);
  }

  /**
   * @param {{ open?: string[], unfolded?: number[] }} changes
   * @param {number} [anchorSite] The box with this site stays under the pointer, and keeps the keyboard focus.
   *   By default, it is the box in the middle of the pane.
   */
  #changeView(changes, anchorSite = this.#viewport.middleOf(this.#boxes)?.group.firstSite) {
    const anchor = () => this.#boxes.find((box) => box.group.contains(anchorSite))?.element;
    const before = anchor()?.getBoundingClientRect();
    const { pane } = this.#viewport;
    const hadFocus = pane.contains(document.activeElement);

    this.#viewState.update(changes);
    this.#draw();
    const after = anchor()?.getBoundingClientRect();
    if (before && after) pane.scrollBy(after.left - before.left, after.top - before.top);
    if (hadFocus) anchor()?.focus({ preventScroll: true });
  }

  #draw() {
    const { open, unfolded } = this.#viewState.values;
    const { boxes, drawing } = drawGraph(groupCalls(this.network, new Set(open), new Set(unfolded)), this);
    this.#boxes = boxes;
    this.#viewport.show(drawing);
    this.#overview.draw(boxes);
    this.#onMove();
    this.#legend.replaceChildren(...this.legend().map(legendKey));
    this.#showSelection();
  }

  /** @param {LayerBox} box */
  #isSelected({ group }) {
    const { focus, site, layer } = this.#selection;
    if (!focus?.sites) return group.task ? (focus?.layer ?? layer) === group.module : group.contains(site);
    const focused = focus.siteRanges ?? [focus.sites];
    return group.siteRanges.some(([first, last]) => focused.some(([from, to]) => first <= to && from <= last));
  }

  #showSelection() {
    const selected = this.#boxes.filter((box) => this.#isSelected(box));
    this.#markBoxes("lw-picked", selected);
    this.#overview.mark(selected);

    const { focus } = this.#selection;
    if (!focus?.sites) return;
    const focused = focus.siteRanges ?? [focus.sites];
    const calls = selected.flatMap((box) => box.group.calls);
    if (selected.length === 0) {
      this.channel.send("focus", null);
    } else if (calls.some(({ site }) => !focused.some(([from, to]) => from <= site && site <= to))) {
      // A collapsed or folded box stands for all of its layers, so the timeline must highlight them all.
      this.#focusOn(selected);
    }
  }

  /** @param {LayerBox[]} boxes */
  #focusOn(boxes) {
    const ranges = boxes.flatMap((box) => box.group.siteRanges).sort((a, b) => a[0] - b[0]);
    const repeats = boxes[0].group.repeatCount;
    this.channel.send("focus", {
      sites: [ranges[0][0], last(ranges)[1]],
      siteRanges: ranges.length > 1 ? ranges : undefined,
      name: repeats > 1 ? `${repeats} × ${boxes[0].name}` : boxes[0].name,
    });
  }

  /** @param {GraphSelection} selection */
  #onSelection(selection) {
    this.#selection = selection;
    this.#showSelection();
    const first = this.#boxes.find((box) => this.#isSelected(box));
    if (first) this.#viewport.reveal(first);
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
