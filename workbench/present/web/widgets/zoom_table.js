/** @file A table whose rows are times in the timeline, such as a trace's gaps or steps. */

/** @import { TimeRange } from "../core/channel.js" */
import { button, find, findAll, html } from "../core/dom.js";
import { Widget } from "../core/widget.js";

/** Adds to each row of the table that Python rendered a button that zooms the timeline to that row's time. */
export class ZoomTableWidget extends Widget {
  #ranges;

  /**
   * @param {HTMLElement} node
   * @param {(TimeRange | null)[]} ranges One for each row; null if the timeline does not reach that time.
   */
  constructor(node, ranges) {
    super(node);
    this.#ranges = ranges;
  }

  /** @override */
  onMount() {
    if (!this.#ranges.some(Boolean)) return;
    find(this.node, "thead tr").append(html("th", { class: "lw-screen" }));
    for (const [index, row] of findAll(this.node, "tbody tr").entries()) {
      const range = this.#ranges[index];
      const show = range && button("Show", "Zoom the timeline to this time", () => this.channel.send("zoom", range));
      row.append(html("td", { class: "lw-number lw-screen" }, show));
    }
  }
}
