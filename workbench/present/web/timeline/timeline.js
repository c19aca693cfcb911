/**
 * @file The timeline widget: one or more panels of kernels on a shared time axis.
 *
 * This class holds the state, which gestures.js, overview.js and toolbar.js change. The other modules compute from it:
 *
 *     payload ─▶ panel.js ─▶ colours.js, highlight.js, selection.js ─▶ geometry.js, bars.js ─▶ figure.js ─▶ Plotly
 *     once                   when a filter or the selection changes    at every zoom or resize
 */

/** @import { Channel, Focus, TimeRange } from "../core/channel.js" */
/** @import { Bar } from "./bars.js" */
/** @import { Kernel, Panel } from "./panel.js" */
/** @import { ColourMode, TimelinePayload } from "./payload.js" */
/** @import { SelectionReference } from "./selection.js" */
import { html } from "../core/dom.js";
import { joinParts } from "../core/format.js";
import { widgetAt } from "../core/mounting.js";
import { EXPORT_FONT, FONT, TEXT_COLOUR, textScale } from "../core/theme.js";
import { ViewState } from "../core/view_state.js";
import { Widget } from "../core/widget.js";
import { plotToSvg } from "../export/buttons.js";
import { visibleBars } from "./bars.js";
import { availableColourModes, colourKernels } from "./colours.js";
import { DetailsBox } from "./details.js";
import { buildFigure } from "./figure.js";
import { TimelineGeometry } from "./geometry.js";
import { Gestures } from "./gestures.js";
import { Highlight, isInFocus } from "./highlight.js";
import { concurrencyNote, describeHighlight, describeSelection, readingGuide } from "./notes.js";
import { Overview } from "./overview.js";
import { ROUNDING_US, readPanels } from "./panel.js";
import { Playback } from "./playback.js";
import { clampRange, padRange, rangeOf } from "./ranges.js";
import { isTimeRange, resolveSelection } from "./selection.js";
import { TimelineToolbar } from "./toolbar.js";

/**
 * @typedef {object} TimelineState
 * @property {TimeRange | null} range Null for the default zoom.
 * @property {ColourMode} colour
 * @property {string} search
 * @property {boolean} critical
 * @property {boolean} launches Whether a trace shows arrows from the host's calls to their kernels.
 * @property {Focus | null} focus
 * @property {SelectionReference | null} selection
 */

export const TIMELINE_SELECTOR = "[data-widget=timeline]";

const PLOTLY_CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

/** Zooming in on something leaves this many times its length on either side. */
const MERGED_BAR_CONTEXT = 4;
const KERNEL_CONTEXT = 1.5;
const RANGE_CONTEXT = 0.05;
/** A movement has ended when the view has stood still for this long. */
const SETTLE_MS = 150;

export class TimelineWidget extends Widget {
  #plot = /** @type {PlotlyElement} */ (
    html("div", { class: "lw-plot", tabindex: 0, role: "group", "aria-label": "Timeline. W, A, S and D move about." })
  );
  #caption = html("p", { class: "lw-paper lw-timeline-caption" });
  #details = new DetailsBox(this);
  #overview = new Overview(this);
  #gestures = new Gestures(this, this.#plot);
  #toolbar;
  /** @type {ViewState<TimelineState>} */
  #viewState;
  #colouring;
  #highlight;
  #selected;
  /** @type {TimeRange | null} The view during a movement. Browsers limit how often a page may change its URL. */
  #movingRange = null;
  #settleTimer = 0;
  #frameId = 0;
  /** @type {Bar[]} */
  bars = [];

  /**
   * @param {HTMLElement} node
   * @param {TimelinePayload} payload
   */
  constructor(node, { key, panels, strings, colour, critical, focus = null, layerTitle = "Layer" }) {
    super(node);
    this.layerTitle = layerTitle;
    this.panels = readPanels(panels, strings);
    this.colourModes = availableColourModes(this.panels);
    this.fullRange = rangeOf(this.panels);
    const fittedPanels = this.panels.filter((panel) => panel.setsRange);
    /** @type {TimeRange} */
    this.defaultRange = [0, rangeOf(fittedPanels.length > 0 ? fittedPanels : this.panels)[1]];

    /** @type {TimelineState} */
    const defaults = { range: null, colour, critical, launches: true, search: "", selection: null, focus };
    this.#viewState = new ViewState(key, defaults);
    this.#adaptRestoredState();

    this.#colouring = colourKernels(this.panels, this.state.colour);
    this.#highlight = new Highlight(this.panels, this.state);
    this.#selected = resolveSelection(this.state.selection, this.panels);
    /** @type {TimelineGeometry} */
    this.geometry = this.#layOut();
    /** @type {Playback} */
    this.playback = new Playback(this);
    this.#toolbar = new TimelineToolbar(this);
  }

  /** @override */
  async onMount() {
    const overlays = [this.playback.cursor, ...this.#gestures.elements, this.#details.element];
    const stage = html("div", { class: "lw-stage" }, this.#plot, overlays);
    const note = concurrencyNote(this.panels) ?? "";
    this.node.append(...this.#toolbar.elements, this.#overview.element, stage, this.#caption, note);
    await this.#showState();
    if (this.signal.aborted) return;

    this.#gestures.listen();
    this.#plot.on("plotly_relayout", () => this.#onRelayout());
    this.channel.on("focus", (focus) => this.#onFocus(focus));
    this.channel.on("zoom", (range) => {
      this.setRange(range);
      this.node.scrollIntoView({ block: "center", behavior: "smooth" });
    });
    this.announceSelection();
  }

  /** @override */
  onResize() {
    this.#draw();
  }

  /** @override */
  onDispose() {
    clearTimeout(this.#settleTimer);
    cancelAnimationFrame(this.#frameId);
    Plotly.purge(this.#plot);
  }

  get state() {
    return this.#viewState.values;
  }

  /** @returns {TimeRange} The range in view. */
  get range() {
    const { range } = this.state;
    return this.#movingRange ?? (isTimeRange(range) ? range : this.defaultRange);
  }

  /** @param {TimeRange | null} range Null restores the default zoom. */
  setRange(range) {
    clearTimeout(this.#settleTimer);
    this.#movingRange = null;
    this.#viewState.update({ range: range && clampRange(range, this.fullRange) });
    this.#draw();
  }

  /**
   * Show a range as one of many steps of a movement. It draws at most once per frame, and coarsely until it ends.
   * @param {TimeRange} range
   */
  moveTo(range) {
    this.#movingRange = clampRange(range, this.fullRange);
    cancelAnimationFrame(this.#frameId);
    clearTimeout(this.#settleTimer);
    this.#frameId = requestAnimationFrame(() => {
      if (!this.#movingRange) return;
      this.#draw();
      this.#settleTimer = setTimeout(() => this.setRange(this.#movingRange), SETTLE_MS);
    });
  }

  /**
   * Return the view zoomed around a time.
   * @param {number} factor Below 1 zooms in.
   * @returns {TimeRange}
   */
  scaledRange(factor, anchorUs = (this.range[0] + this.range[1]) / 2) {
    const [fromUs, toUs] = this.range;
    return [anchorUs - (anchorUs - fromUs) * factor, anchorUs + (toUs - anchorUs) * factor];
  }

  zoomToSelection() {
    const selected = this.#selected;
    if (selected) this.setRange(padRange(selected.range, selected.kind === "range" ? RANGE_CONTEXT : KERNEL_CONTEXT));
  }

  /**
   * Change the colours, a filter or the selection, and redraw.
   * @param {Partial<Omit<TimelineState, "range">>} changes
   */
  restyle(changes) {
    this.#viewState.update(changes);
    if ("colour" in changes) this.#colouring = colourKernels(this.panels, this.state.colour);
    if ("search" in changes || "critical" in changes || "focus" in changes) {
      this.#highlight = new Highlight(this.panels, this.state);
    }
    if ("selection" in changes) {
      this.#selected = resolveSelection(this.state.selection, this.panels);
      this.announceSelection();
    }
    return this.#showState();
  }

  /**
   * @param {Panel} panel
   * @param {Pick<SelectionReference, "kernel" | "gap" | "range">} part
   */
  async select(panel, part) {
    const hadFocus = this.#details.element.contains(document.activeElement);
    await this.restyle({ selection: { panel: this.panels.indexOf(panel), panelTitle: panel.title, ...part } });
    if (hadFocus) this.#plot.focus({ preventScroll: true });
    this.#details.element.scrollIntoView({ block: "nearest" });
  }

  clearSelection() {
    if (this.#selected) this.restyle({ selection: null });
  }

  /**
   * Select a bar's kernel or, if it merges several, zoom in on them.
   * @param {Bar} bar
   */
  openBar({ kernel, kernels, startUs, endUs }) {
    if (kernels.length > 1) {
      this.setRange(padRange([startUs, endUs], MERGED_BAR_CONTEXT));
    } else {
      this.#selectKernel(kernel);
    }
  }

  /**
   * Select a kernel, and pan to it if it is out of view.
   * @param {Kernel} kernel
   */
  goToKernel(kernel) {
    this.#reveal([kernel]);
    this.#selectKernel(kernel);
  }

  /**
   * Select the next or the previous bar on the selected kernel's row. With none selected, select the first in view.
   * @param {1 | -1} direction
   */
  selectNeighbour(direction) {
    const current = this.#selectedKernel;
    const row = current?.panel.kernelsByLane[current.lane];
    const kernel = current && row ? row[row.indexOf(current) + direction] : this.bars[0]?.kernel;
    if (kernel) this.goToKernel(kernel);
  }

  /** Tell the layer graph and the layer table what is selected. */
  announceSelection() {
    const kernel = this.#selectedKernel;
    this.channel.send("selection", {
      focus: this.state.focus,
      site: kernel?.operation?.site ?? null,
      layer: kernel?.layer,
    });
  }

  legend() {
    return this.#colouring.legend;
  }

  /** Return sentences that explain the highlighting, outlines and arrows to someone who sees only a picture. */
  pictureNotes() {
    const hasLaunches = this.state.launches && this.panels.some(({ isHost }) => isHost);
    return [
      describeHighlight(this.state),
      this.#selected ? describeSelection(this.#selected) : "",
      hasLaunches ? "Grey arrows lead from calls on the CPU to the kernels that they launched." : "",
    ].filter(Boolean);
  }

  /** Return the plot as SVG markup for white paper, without the space that the details box covers on the page. */
  async toSvg() {
    this.#details.show(null);
    try {
      await this.#draw(TEXT_COLOUR, EXPORT_FONT);
      return await plotToSvg(this.#plot);
    } finally {
      await this.#showState();
    }
  }

  /** @returns {Kernel | null} */
  get #selectedKernel() {
    return this.#selected?.kind === "kernel" ? this.#selected.kernel : null;
  }

  /** @param {Kernel} kernel */
  #selectKernel(kernel) {
    if (!isInFocus(kernel, this.state.focus)) this.channel.send("focus", null);
    const { panel, index, operation, layer } = kernel;
    this.select(panel, { kernel: { index, site: operation?.site ?? null, layer } });
  }

  /**
   * Pan to the first of some kernels, unless one of them is in view.
   * @param {Kernel[]} kernels
   */
  #reveal(kernels) {
    const [fromUs, toUs] = this.range;
    if (kernels.length === 0 || kernels.some(({ startUs, endUs }) => startUs < toUs && endUs > fromUs)) return;
    const startUs = kernels[0].startUs - (toUs - fromUs) / 3;
    this.setRange([startUs, startUs + toUs - fromUs]);
  }

  /** The saved state may come from a view of another schedule, or of another trace. */
  #adaptRestoredState() {
    const { colour, selection, focus } = this.state;
    if (!this.colourModes.has(colour)) {
      const [firstMode] = this.colourModes.keys();
      this.#viewState.update({ colour: firstMode });
    }
    // A kernel's index means nothing under another schedule, so its layer is highlighted instead.
    if (selection && selection.panelTitle !== this.panels[selection.panel]?.title) {
      const { kernel } = selection;
      /** @type {Focus | null} */
      const layerFocus = kernel?.site == null ? null : { sites: [kernel.site, kernel.site], name: kernel.layer };
      this.#viewState.update({ selection: null, focus: focus ?? layerFocus });
    }
  }

  #showState() {
    const guide = readingGuide(this.panels, this.colourModes.get(this.state.colour) ?? "");
    this.#caption.textContent = joinParts([guide, ...this.pictureNotes()], " ");
    this.#toolbar.update(this.#highlight);
    this.#details.show(this.#selected);
    return this.#draw();
  }

  #layOut(fontFamily = FONT) {
    const height = this.#details.element.offsetHeight; // This is 0 while the box is hidden, as in print.
    return new TimelineGeometry({
      panels: this.panels,
      highlight: this.#highlight,
      width: this.node.clientWidth,
      scale: textScale(this.node),
      fontFamily,
      details: this.#selected && height > 0 && !this.fillsHeight ? { panel: this.#selected.panel, height } : null,
      height: this.fillsHeight ? this.#plot.parentElement?.clientHeight : undefined,
    });
  }

  #draw(inkColour = getComputedStyle(this.node).color, fontFamily = FONT) {
    const { panels, range } = this;
    this.geometry = this.#layOut(fontFamily);
    this.#details.element.style.top = `${this.geometry.detailsTop}px`;
    this.#overview.update();
    const usPerPixel = (range[1] - range[0]) / this.geometry.plotWidth;
    this.bars = visibleBars(panels, range, usPerPixel, this.#highlight, this.#movingRange !== null);
    const { data, layout } = buildFigure({
      panels,
      range,
      bars: this.bars,
      geometry: this.geometry,
      colouring: this.#colouring,
      selected: this.#selected,
      showsLaunches: this.state.launches,
      inkColour,
    });
    return Plotly.react(this.#plot, data, layout, PLOTLY_CONFIG);
  }

  /** Follow a range that was set through Plotly's own interface. */
  #onRelayout() {
    /** @type {TimeRange} */
    const range = this.#plot.layout.xaxis.range.map((/** @type {number} */ ms) => 1000 * ms);
    if (range.some((us, end) => Math.abs(us - this.range[end]) > ROUNDING_US)) this.setRange(range);
  }

  /**
   * A selected kernel stays selected only if it is in the new focus.
   * @param {Focus | null} focus
   */
  #onFocus(focus) {
    const kernel = this.#selectedKernel;
    const keepsSelection = !kernel || (focus && isInFocus(kernel, focus));
    this.restyle({ focus, selection: keepsSelection ? this.state.selection : null });
    if (!focus) return;
    const fitted = this.panels.filter(({ setsRange }) => setsRange);
    this.#reveal(fitted.flatMap(({ kernels }) => kernels.filter((other) => this.#highlight.has(other))));
  }
}

/**
 * Return the first timeline on a channel, or null if there is none or it has not been mounted yet.
 * @param {Channel} channel
 */
export function linkedTimeline(channel) {
  return widgetAt(channel.container.querySelector(TIMELINE_SELECTOR), TimelineWidget);
}
