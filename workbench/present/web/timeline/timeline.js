/**
 * @file The timeline widget: one or more panels of kernels on a shared time axis.
 *
 * This class holds the state and handles events. The other modules in this folder compute from that state:
 *
 *     payload ─▶ panel.js ─▶ colours.js, highlight.js ─▶ geometry.js, bars.js ─▶ figure.js ─▶ Plotly
 *     once                   when a filter changes       at every zoom or resize
 */

/** @import { Channel, Focus, TimeRange } from "../core/channel.js" */
/** @import { Bar } from "./bars.js" */
/** @import { Kernel } from "./panel.js" */
/** @import { ColourMode, TimelinePayload } from "./payload.js" */
import { html } from "../core/dom.js";
import { widgetAt } from "../core/mounting.js";
import { textScale } from "../core/theme.js";
import { ViewState } from "../core/view_state.js";
import { Widget } from "../core/widget.js";
import { plotToSvg } from "../export/buttons.js";
import { visibleBars } from "./bars.js";
import { availableColourModes, colourKernels } from "./colours.js";
import { concurrencyNote, kernelDetails } from "./details.js";
import { BAR_TRACE, buildFigure } from "./figure.js";
import { TimelineGeometry } from "./geometry.js";
import { Highlight, isInFocus } from "./highlight.js";
import { Panel, ROUNDING_US } from "./panel.js";
import { Playback } from "./playback.js";
import { TimelineToolbar } from "./toolbar.js";

/**
 * The selected kernel, as the URL keeps it.
 * @typedef {object} KernelReference
 * @property {number} panel
 * @property {number} index
 * @property {string} panelTitle Tells whether the panel at that position still shows the same schedule.
 * @property {number | null} site
 * @property {string} layer
 */

/**
 * @typedef {object} TimelineState
 * @property {TimeRange | null} range Null for the default zoom.
 * @property {ColourMode} colour
 * @property {string} search
 * @property {boolean} critical
 * @property {Focus | null} focus
 * @property {KernelReference | null} kernel
 */

export const TIMELINE_SELECTOR = "[data-widget=timeline]";

const PLOTLY_CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

/** Clicking a merged bar zooms in on it, with this many times its length on either side. */
const MERGED_BAR_CONTEXT = 4;

export class TimelineWidget extends Widget {
  #plot = /** @type {PlotlyElement} */ (html("div", { class: "lw-plot" }));
  #details = html("div", { class: "lw-details", hidden: true });
  #toolbar;
  #scale;
  /** @type {ViewState<TimelineState>} */
  #viewState;
  #colouring;
  #highlight;
  /** @type {Bar[]} */
  #bars = [];
  #isPanning = false;

  /**
   * @param {HTMLElement} node
   * @param {TimelinePayload} payload
   */
  constructor(node, { key, panels, strings, colour, critical, focus = null, layerTitle = "Layer" }) {
    super(node);
    this.#scale = textScale(node);
    this.layerTitle = layerTitle;
    this.panels = panels.map((data) => new Panel(data, strings));
    this.colourModes = availableColourModes(this.panels);
    this.fullRange = rangeOf(this.panels);
    const fittedPanels = this.panels.filter((panel) => panel.setsRange);
    this.defaultRange = fittedPanels.length > 0 ? rangeOf(fittedPanels) : this.fullRange;

    /** @type {TimelineState} */
    const defaults = { range: null, colour, critical, search: "", kernel: null, focus };
    this.#viewState = new ViewState(key, defaults);
    this.#adaptRestoredState();

    this.#colouring = colourKernels(this.panels, this.state.colour);
    this.#highlight = new Highlight(this.panels, this.state);
    /** @type {TimelineGeometry} */
    this.geometry = this.#layOut();
    /** @type {Playback} */
    this.playback = new Playback(this);
    this.#toolbar = new TimelineToolbar(this);
  }

  /** @override */
  async onMount() {
    const stage = html("div", { class: "lw-stage" }, this.#plot, this.playback.cursor, this.#details);
    this.node.append(...this.#toolbar.elements, stage, concurrencyNote(this.panels) ?? "");
    this.#toolbar.update(this.#highlight);
    this.#showDetails();
    await this.#draw();
    if (this.signal.aborted) return;

    this.#plot.on("plotly_relayout", () => this.#onDragged());
    this.#plot.on("plotly_doubleclick", () => this.setRange(null));
    this.#plot.on("plotly_click", ({ points: [point] }) => {
      if (point.curveNumber === BAR_TRACE) this.#onBarClicked(this.#bars[point.pointNumber]);
    });
    this.channel.on("focus", (focus) => this.#onFocus(focus));
    this.channel.on("zoom", ([fromUs, toUs]) => {
      this.setRange([Math.max(fromUs, 0), toUs]);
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
    Plotly.purge(this.#plot);
  }

  get state() {
    return this.#viewState.values;
  }

  /** @returns {TimeRange} The range in view. */
  get range() {
    const { range } = this.state;
    return range && range[1] > range[0] ? range : this.defaultRange;
  }

  /** @param {TimeRange | null} range Null restores the default zoom. */
  setRange(range) {
    this.#viewState.update({ range });
    this.#draw();
  }

  /**
   * Zoom around the middle of the view.
   * @param {number} factor Below 1 zooms in.
   */
  scaleRange(factor) {
    const [fromUs, toUs] = this.range;
    const lengthUs = (toUs - fromUs) * factor;
    const startUs = Math.max((fromUs + toUs - lengthUs) / 2, 0);
    this.setRange([startUs, startUs + lengthUs]);
  }

  /** Switch dragging between zooming and panning, and return whether it now pans. */
  togglePanning() {
    this.#isPanning = !this.#isPanning;
    this.#draw();
    return this.#isPanning;
  }

  /**
   * Change the colours, a filter or the selection, and redraw.
   * @param {Partial<Omit<TimelineState, "range">>} changes
   */
  restyle(changes) {
    this.#viewState.update(changes);
    if ("colour" in changes) this.#colouring = colourKernels(this.panels, this.state.colour);
    this.#highlight = new Highlight(this.panels, this.state);
    this.#toolbar.update(this.#highlight);
    this.#showDetails();
    if ("kernel" in changes || "focus" in changes) this.announceSelection();
    return this.#draw();
  }

  /** Tell the layer graph what is selected. */
  announceSelection() {
    this.channel.send("selection", { focus: this.state.focus, site: this.#selectedKernel?.operation?.site ?? null });
  }

  legend() {
    return this.#colouring.legend;
  }

  /** Return the plot as SVG markup, without the empty space that the details box covers on the page. */
  async toSvg() {
    this.#details.hidden = true;
    try {
      await this.#draw();
      return await plotToSvg(this.#plot);
    } finally {
      this.#showDetails();
      await this.#draw();
    }
  }

  /** @returns {Kernel | null} */
  get #selectedKernel() {
    const reference = this.state.kernel;
    return (reference && this.panels[reference.panel]?.kernels[reference.index]) ?? null;
  }

  /** The saved state may come from a view of another schedule, or of another trace. */
  #adaptRestoredState() {
    const { colour, kernel, focus } = this.state;
    if (!this.colourModes.has(colour)) {
      const [firstMode] = this.colourModes.keys();
      this.#viewState.update({ colour: firstMode });
    }
    // A kernel's index means nothing under another schedule, so its layer is highlighted instead.
    if (kernel && kernel.panelTitle !== this.panels[kernel.panel]?.title) {
      /** @type {Focus | null} */
      const layerFocus = kernel.site == null ? null : { sites: [kernel.site, kernel.site], name: kernel.layer };
      this.#viewState.update({ kernel: null, focus: focus ?? layerFocus });
    }
  }

  #showDetails() {
    const kernel = this.#selectedKernel;
    this.#details.hidden = !kernel;
    if (!kernel) return;
    this.#details.replaceChildren(...kernelDetails(kernel, this.layerTitle, () => this.restyle({ kernel: null })));
  }

  #layOut() {
    const kernel = this.#details.hidden ? null : this.#selectedKernel;
    return new TimelineGeometry({
      panels: this.panels,
      highlight: this.#highlight,
      width: this.node.clientWidth,
      scale: this.#scale,
      details: kernel && { panel: kernel.panel, height: this.#details.offsetHeight },
    });
  }

  #draw() {
    const { panels, range } = this;
    this.geometry = this.#layOut();
    this.#details.style.top = `${this.geometry.detailsTop}px`;
    this.#bars = visibleBars(panels, range, (range[1] - range[0]) / this.geometry.plotWidth, this.#highlight);
    const { data, layout } = buildFigure({
      panels,
      range,
      bars: this.#bars,
      geometry: this.geometry,
      colouring: this.#colouring,
      selected: this.#selectedKernel,
      outlineColour: getComputedStyle(this.node).color,
      dragMode: this.#isPanning ? "pan" : "zoom",
    });
    return Plotly.react(this.#plot, data, layout, PLOTLY_CONFIG);
  }

  /** Take over the range that the user has zoomed or panned to in Plotly. */
  #onDragged() {
    /** @type {TimeRange} */
    const range = this.#plot.layout.xaxis.range.map((/** @type {number} */ ms) => Number((ms * 1000).toFixed(3)));
    if (range.some((us, end) => Math.abs(us - this.range[end]) > ROUNDING_US)) this.setRange(range);
  }

  /** @param {Bar | undefined} bar */
  async #onBarClicked(bar) {
    if (!bar) return;
    if (bar.kernelCount > 1) {
      const contextUs = MERGED_BAR_CONTEXT * (bar.endUs - bar.startUs);
      this.setRange([Math.max(bar.startUs - contextUs, 0), bar.endUs + contextUs]);
      return;
    }
    if (!isInFocus(bar.kernel, this.state.focus)) this.channel.send("focus", null);
    const { panel, index, operation, layer } = bar.kernel;
    const site = operation?.site ?? null;
    await this.restyle({ kernel: { panel: this.panels.indexOf(panel), index, panelTitle: panel.title, site, layer } });
    this.#details.scrollIntoView({ block: "nearest" });
  }

  /**
   * The selected kernel stays selected only if it is in the new focus.
   * @param {Focus | null} focus
   */
  #onFocus(focus) {
    const kernel = this.#selectedKernel;
    const keepsKernel = focus && kernel && isInFocus(kernel, focus);
    this.restyle({ focus, kernel: keepsKernel ? this.state.kernel : null });
  }
}

/**
 * Return the first timeline on a channel, or null if there is none or it has not been mounted yet.
 * @param {Channel} channel
 */
export function linkedTimeline(channel) {
  return widgetAt(channel.container.querySelector(TIMELINE_SELECTOR), TimelineWidget);
}

/**
 * Return a range that shows all of these panels, with a small margin.
 * @param {Panel[]} panels
 * @returns {TimeRange}
 */
function rangeOf(panels) {
  return [0, 1.01 * Math.max(...panels.map((panel) => panel.endUs), 1)];
}
