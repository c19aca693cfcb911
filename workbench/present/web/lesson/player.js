/** @file A lesson's player, which moves a cursor through a timeline or a diagram, and names the kernels under it. */

import { html } from "../core/dom.js";
import { formatDuration } from "../core/format.js";
import { widgetAt } from "../core/mounting.js";
import { Widget } from "../core/widget.js";
import { linkedTimeline } from "../timeline/timeline.js";
import { DiagramWidget } from "./diagram.js";

/** Playing takes this long for each kernel, up to a limit. */
const KERNEL_PLAY_MS = 1200;
const MAX_PLAY_MS = 14000;
const SLIDER_MAX = 1000;

export class PlayerWidget extends Widget {
  #timeUs = -1;
  /** @type {number | null} The pending animation frame, while it plays. */
  #frameId = null;

  #playButton = html("button", { class: "lw-primary", onclick: () => this.#togglePlay() }, "Play");
  #slider = html("input", {
    type: "range",
    min: 0,
    max: SLIDER_MAX,
    value: 0,
    "aria-label": "Time in the step",
    oninput: () => {
      this.#pause();
      this.#seekFraction(this.#sliderFraction);
    },
  });
  #status = html("div", { class: "lw-now", role: "status" }, "Press Play, or step from one kernel to the next.");

  /** @override */
  onMount() {
    const stepButtons = html(
      "span",
      { class: "lw-group" },
      this.#stepButton("‹", "Previous kernel", "back"),
      this.#stepButton("›", "Next kernel", "forward"),
    );
    this.node.append(this.#playButton, stepButtons, this.#slider, this.#status);
  }

  /** @override */
  onDispose() {
    this.#pause();
  }

  /**
   * @param {string} text
   * @param {string} label
   * @param {"forward" | "back"} direction
   */
  #stepButton(text, label, direction) {
    return html("button", { title: label, "aria-label": label, onclick: () => this.#step(direction) }, text);
  }

  get #playback() {
    const diagram = this.channel.container.querySelector("[data-widget=diagram]");
    return widgetAt(diagram, DiagramWidget) ?? linkedTimeline(this.channel)?.playback;
  }

  get #sliderFraction() {
    return this.#slider.valueAsNumber / SLIDER_MAX;
  }

  #togglePlay() {
    if (this.#frameId === null) {
      this.#play();
    } else {
      this.#pause();
    }
  }

  #play() {
    const startFraction = this.#sliderFraction < 1 ? this.#sliderFraction : 0;
    const startMs = performance.now();
    const playMs = Math.min(KERNEL_PLAY_MS * (this.#playback?.stopsUs().length ?? 1), MAX_PLAY_MS);
    const advance = () => {
      if (!this.node.checkVisibility()) return this.#pause();
      const fraction = Math.min(startFraction + (performance.now() - startMs) / playMs, 1);
      this.#seekFraction(fraction);
      if (fraction < 1) {
        this.#frameId = requestAnimationFrame(advance);
      } else {
        this.#pause();
      }
    };
    this.#playButton.textContent = "Pause";
    advance();
  }

  #pause() {
    if (this.#frameId !== null) cancelAnimationFrame(this.#frameId);
    this.#frameId = null;
    this.#playButton.textContent = "Play";
  }

  /**
   * Go to the start of the next or the previous kernel.
   * @param {"forward" | "back"} direction
   */
  #step(direction) {
    this.#pause();
    const stopsUs = this.#playback?.stopsUs() ?? [];
    const nextUs =
      direction === "forward" ? stopsUs.find((us) => us > this.#timeUs) : stopsUs.findLast((us) => us < this.#timeUs);
    this.#seek(nextUs ?? Math.max(this.#timeUs, 0));
  }

  /** @param {number} fraction Of the visible part of the step. */
  #seekFraction(fraction) {
    if (!this.#playback) return;
    const [fromUs, toUs] = this.#playback.range();
    this.#seek(fromUs + fraction * (toUs - fromUs));
  }

  /** @param {number} timeUs */
  #seek(timeUs) {
    if (!this.#playback) return;
    this.#timeUs = timeUs;
    const [fromUs, toUs] = this.#playback.range();
    const running = this.#playback.showTime(timeUs);
    this.#slider.value = String(((timeUs - fromUs) / (toUs - fromUs)) * SLIDER_MAX);
    const summary = html("b", {}, this.#playback.isTimed ? `At ${formatDuration(timeUs)}:` : "Running:");
    this.#status.replaceChildren(summary, ` ${[...new Set(running)].join(", ") || "no kernel"}`);
  }
}
