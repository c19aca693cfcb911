/** @file The controls and the legend above the timeline. */

/** @import { Highlight } from "./highlight.js" */
/** @import { ColourMode } from "./payload.js" */
/** @import { TimelineWidget } from "./timeline.js" */
import { button, html } from "../core/dom.js";
import { truncate } from "../core/format.js";
import { legendKey } from "../core/legend.js";
import { exportButtons } from "../export/buttons.js";

const MAX_LEGEND_ENTRIES = 14; // Print and a saved picture have them all.
const MOUSE_HINT = "Click a bar or gap · drag to measure · Ctrl+wheel, W A S D";
const TOUCH_HINT = "Tap a bar or a gap · pinch to zoom";
const SHORTCUTS = [
  "W, S or Ctrl+wheel: zoom",
  "A, D, Shift+wheel or Shift+drag: pan",
  "F: zoom to the selection",
  "Comma, full stop: select the previous or next bar",
  "0 or double-click: reset the zoom",
  "Esc: clear the selection",
].join("\n");

export class TimelineToolbar {
  #timeline;
  #highlightStatus = html("span", { class: "lw-muted lw-highlight-count", role: "status" });
  #legend = html("div", { class: "lw-legend" });

  /** @param {TimelineWidget} timeline */
  constructor(timeline) {
    this.#timeline = timeline;
    const controls = html(
      "div",
      { class: "lw-toolbar" },
      this.#colourMenu(),
      this.#searchBox(),
      timeline.panels.some((panel) => panel.hasCriticalPath) &&
        this.#checkbox("critical", "Critical path", "The longest chain of dependent operations"),
      timeline.panels.some((panel) => panel.isHost) &&
        this.#checkbox("launches", "Launch arrows", "From a call on the CPU to the kernel that it launched"),
      this.#highlightStatus,
      html("span", { class: "lw-group" }, this.#zoomButtons(), exportButtons(timeline, "timeline")),
    );
    this.elements = [controls, this.#legend];
  }

  /**
   * Show the timeline's current legend, and how many kernels are highlighted.
   * @param {Highlight} highlight
   */
  update(highlight) {
    this.#updateLegend();
    const { focus } = this.#timeline.state;
    const count = `${highlight.count.toLocaleString("en")} highlighted`;
    if (focus) {
      const clearButton = labelledButton("×", "Clear the selection", () => this.#timeline.channel.send("focus", null));
      this.#highlightStatus.replaceChildren(`${count} in ${truncate(String(focus.name), 30)} `, clearButton);
    } else {
      this.#highlightStatus.textContent = highlight.isActive ? count : "";
    }
  }

  #updateLegend() {
    const keys = this.#timeline.legend().map(legendKey);
    const extraKeys = keys.slice(MAX_LEGEND_ENTRIES);
    for (const key of extraKeys) key.classList.add("lw-paper-only");
    const hasPriorities = this.#timeline.panels.some((panel) => panel.highPriorityLanes.length > 0);
    this.#legend.replaceChildren(...keys);
    if (extraKeys.length > 0) this.#legend.append(html("span", { class: "lw-screen" }, `and ${extraKeys.length} more`));
    if (hasPriorities) this.#legend.append(html("span", { class: "lw-key" }, "★ high priority"));
    this.#legend.append(
      html("span", { class: "lw-spacer" }),
      html("span", { class: "lw-muted lw-screen lw-mouse-hint", title: SHORTCUTS }, MOUSE_HINT),
      html("span", { class: "lw-muted lw-screen lw-touch-hint" }, TOUCH_HINT),
    );
  }

  #colourMenu() {
    const { colourModes, state } = this.#timeline;
    const options = [...colourModes].map(([mode, name]) =>
      html("option", { value: mode, selected: mode === state.colour }, name),
    );
    const select = html("select", {}, options);
    select.addEventListener("change", () =>
      this.#timeline.restyle({ colour: /** @type {ColourMode} */ (select.value) }),
    );
    return html("label", { title: "What a bar's colour stands for" }, "Colour by ", select);
  }

  #searchBox() {
    const input = html("input", {
      type: "search",
      placeholder: "Find…",
      title: `Part of the name of a kernel or its ${this.#timeline.layerTitle.toLowerCase()}`,
      "aria-label": "Find a layer or kernel",
      value: this.#timeline.state.search,
    });
    input.addEventListener("input", () => this.#timeline.restyle({ search: input.value }));
    return input;
  }

  /**
   * @param {"critical" | "launches"} setting
   * @param {string} text
   * @param {string} tooltip
   */
  #checkbox(setting, text, tooltip) {
    const checkbox = html("input", { type: "checkbox", checked: this.#timeline.state[setting] });
    checkbox.addEventListener("change", () => this.#timeline.restyle({ [setting]: checkbox.checked }));
    return html("label", { title: tooltip }, checkbox, ` ${text}`);
  }

  /** Select what is in view, in the panel with the most lanes. A finger or a keyboard cannot drag a range. */
  #measureView() {
    const { panels, range } = this.#timeline;
    const candidates = panels.filter(({ isHost }) => !isHost);
    const widest = candidates.reduce((best, panel) => (panel.laneNames.length > best.laneNames.length ? panel : best));
    this.#timeline.select(widest, { range });
  }

  #zoomButtons() {
    const timeline = this.#timeline;
    const buttons = [
      button("Measure", "Add up the kernels that are in view", () => this.#measureView()),
      labelledButton("+", "Zoom in", () => timeline.setRange(timeline.scaledRange(0.5))),
      labelledButton("−", "Zoom out", () => timeline.setRange(timeline.scaledRange(2))),
      labelledButton("Reset", "Reset the zoom", () => timeline.setRange(null)),
    ];
    if (timeline.fullRange.some((us, end) => us !== timeline.defaultRange[end])) {
      buttons.push(
        labelledButton("All", "Show every timeline to its end", () => timeline.setRange(timeline.fullRange)),
      );
    }
    return buttons;
  }
}

/**
 * Create a button whose text is too short to explain it, so screen readers get its tooltip instead.
 * @param {string} text
 * @param {string} label
 * @param {() => unknown} onclick
 */
function labelledButton(text, label, onclick) {
  return html("button", { title: label, "aria-label": label, onclick }, text);
}
