/** @file The cursor that a lesson's player moves through the timeline. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { TimelineWidget } from "./timeline.js" */
import { last } from "../core/arrays.js";
import { html } from "../core/dom.js";

const STOP_OFFSET_US = 0.5;

/** Follows the last panel, which is the one that a lesson is about. */
export class Playback {
  isTimed = true;
  cursor = html("div", { class: "lw-cursor", hidden: true });
  #timeline;
  #panel;

  /** @param {TimelineWidget} timeline */
  constructor(timeline) {
    this.#timeline = timeline;
    this.#panel = last(timeline.panels);
  }

  /** @returns {TimeRange} The part of the step that is in view. */
  range() {
    const [fromUs, toUs] = this.#timeline.range;
    return [Math.max(fromUs, 0), Math.min(toUs, this.#panel.endUs)];
  }

  /** Return, in order, a time just after the start of each kernel. */
  stopsUs() {
    return this.#panel.kernels
      .map((kernel) => kernel.startUs + Math.min(kernel.durationUs / 2, STOP_OFFSET_US))
      .sort((a, b) => a - b);
  }

  /**
   * Move the cursor, tell the layer graph which layers are running, and return a label for each running kernel.
   * @param {number} timeUs
   */
  showTime(timeUs) {
    const [fromUs, toUs] = this.#timeline.range;
    const { margin, plotWidth, plotHeight } = this.#timeline.geometry;
    this.cursor.hidden = timeUs < fromUs || timeUs > toUs;
    this.cursor.style.top = `${margin.t}px`;
    this.cursor.style.height = `${plotHeight}px`;
    this.cursor.style.left = `${margin.l + ((timeUs - fromUs) / (toUs - fromUs)) * plotWidth}px`;

    const running = this.#panel.kernels.filter((kernel) => kernel.startUs <= timeUs && timeUs < kernel.endUs);
    const sites = running.map((kernel) => kernel.operation?.site ?? null);
    this.#timeline.channel.send("running", sites);
    return running.map((kernel) => `${kernel.layer || kernel.shortName} (${kernel.phase || "unmatched"})`);
  }
}
