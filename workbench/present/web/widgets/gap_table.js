/** @file A trace's table of idle gaps. */

/** @import { TimeRange } from "../core/channel.js" */
import { button, find, findAll, html } from "../core/dom.js";
import { Widget } from "../core/widget.js";

/** Adds to each row of the table that Python rendered a button that zooms the timeline to that gap. */
export class GapTableWidget extends Widget {
  #ranges;

  /**
   * @param {HTMLElement} node
   * @param {(TimeRange | null)[]} ranges One for each row; null if the timeline does not reach that gap.
   */
  constructor(node, ranges) {
    super(node);
    this.#ranges = ranges;
  }

  /** @override */
  onMount() {
    find(this.node, "thead tr").append(html("th", { class: "lw-screen" }));
    for (const [index, row] of findAll(this.node, "tbody tr").entries()) {
      const range = this.#ranges[index];
      const show = range && button("Show", "Zoom the timeline to this gap", () => this.channel.send("zoom", range));
      row.append(html("td", { class: "lw-number lw-screen" }, show));
    }
  }
}
