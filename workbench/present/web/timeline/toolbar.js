/** @file The controls and the legend above the timeline. */

/** @import { Highlight } from "./highlight.js" */
/** @import { ColourMode } from "./payload.js" */
/** @import { TimelineWidget } from "./timeline.js" */
import { html } from "../core/dom.js";
import { truncate } from "../core/format.js";
import { legendKey } from "../core/legend.js";
import { exportButtons } from "../export/buttons.js";

const MAX_LEGEND_ENTRIES = 14; // A saved picture has them all.

export class TimelineToolbar {
  #timeline;
  #highlightStatus = html("span", { class: "lw-muted", role: "status" });
  #legend = html("div", { class: "lw-legend" });

  /** @param {TimelineWidget} timeline */
  constructor(timeline) {
    this.#timeline = timeline;
    const controls = html(
      "div",
      { class: "lw-toolbar" },
      this.#colourMenu(),
      this.#searchBox(),
      timeline.panels.some((panel) => panel.hasCriticalPath) && this.#criticalPathCheckbox(),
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
    const entries = this.#timeline.legend();
    this.#legend.replaceChildren(...entries.slice(0, MAX_LEGEND_ENTRIES).map(legendKey));
    if (entries.length > MAX_LEGEND_ENTRIES) this.#legend.append(`and ${entries.length - MAX_LEGEND_ENTRIES} more`);

    const hasPriorities = this.#timeline.panels.some((panel) => panel.highPriorityLanes.length > 0);
    const hint = ["Drag to zoom, click a bar for details.", hasPriorities && " ★ high priority"];
    this.#legend.append(html("span", { class: "lw-spacer" }), html("span", { class: "lw-muted lw-screen" }, hint));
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

  #criticalPathCheckbox() {
    const checkbox = html("input", { type: "checkbox", checked: this.#timeline.state.critical });
    checkbox.addEventListener("change", () => this.#timeline.restyle({ critical: checkbox.checked }));
    return html("label", { title: "The longest chain of dependent operations" }, checkbox, " Critical path");
  }

  #zoomButtons() {
    const timeline = this.#timeline;
    const panButton = labelledButton("Pan", "Drag to pan instead of to zoom", () => {
      panButton.ariaPressed = String(timeline.togglePanning());
    });
    const buttons = [
      labelledButton("+", "Zoom in", () => timeline.scaleRange(0.5)),
      labelledButton("−", "Zoom out", () => timeline.scaleRange(2)),
      panButton,
      labelledButton("Reset", "Reset the zoom", () => timeline.setRange(null)),
    ];
    if (timeline.fullRange[1] > timeline.defaultRange[1]) {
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
