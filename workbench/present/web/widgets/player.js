/** @file A lesson's player, which moves a cursor through the timeline and names the kernels under it. */

import { html } from "../core/dom.js";
import { formatDuration } from "../core/format.js";
import { Widget } from "../core/widget.js";
import { linkedTimeline } from "../timeline/timeline.js";

const PLAY_MS = 14000;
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
      html("button", { onclick: () => this.#step("back") }, "‹ Back"),
      html("button", { onclick: () => this.#step("forward") }, "Step ›"),
    );
    this.node.append(html("div", { class: "lw-toolbar" }, this.#playButton, stepButtons, this.#slider), this.#status);
  }

  /** @override */
  onDispose() {
    this.#pause();
  }

  /** The timeline mounts after the player, so for a moment there is none. */
  get #playback() {
    return linkedTimeline(this.channel)?.playback;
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
    const advance = () => {
      if (!this.node.isConnected) return;
      const fraction = Math.min(startFraction + (performance.now() - startMs) / PLAY_MS, 1);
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
    const summary = html("b", {}, `${formatDuration(timeUs)}: ${running.length} running`);
    this.#status.replaceChildren(summary, ` ${running.join(", ")}`);
  }
}
