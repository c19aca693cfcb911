/** @file The graph above a lesson's recorded timeline. Its boxes light up as they run, and a click finds their bars. */

/** @import { Focus } from "../core/channel.js" */
import { GREY } from "../core/theme.js";
import { Widget } from "../core/widget.js";
import { BoxGraph } from "./box_graph.js";

/** @typedef {{ name: string, sites: [first: number, last: number], inputs: number[] }} SlideBox */

export class LayerBoxesWidget extends Widget {
  #boxes;
  /** @type {Focus | null} */
  #focus = null;

  /**
   * @param {HTMLElement} node
   * @param {SlideBox[]} boxes From lessons/layer_boxes.py.
   */
  constructor(node, boxes) {
    super(node);
    this.#boxes = boxes;
  }

  /** @override */
  onMount() {
    const boxes = this.#boxes.map((box) => ({ ...box, colour: GREY, onclick: () => this.#toggleFocus(box) }));
    const graph = new BoxGraph(boxes, getComputedStyle(this.node).fontFamily);
    this.node.style.setProperty("--height", `${graph.heightEm}em`);
    this.node.append(graph.element);

    /** @type {(index: number, site: number | null | undefined) => boolean} */
    const contains = (index, site) => site != null && boxes[index].sites[0] <= site && site <= boxes[index].sites[1];
    this.channel.on("running", (sites) => {
      graph.mark("lw-running", (index) => sites.some((site) => contains(index, site)));
    });
    this.channel.on("selection", ({ focus, site }) => {
      this.#focus = focus;
      graph.mark("lw-picked", (index) => contains(index, focus?.sites?.[0] ?? site));
    });
  }

  /** @param {SlideBox} box */
  #toggleFocus({ name, sites }) {
    this.channel.send("focus", this.#focus?.sites?.[0] === sites[0] ? null : { name, sites });
  }
}
