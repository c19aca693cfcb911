/** @file Which operations of the board are selected. */

/** @import { Placement } from "./payload.js" */
import { laneOf } from "./plan.js";

export class OperationSelection {
  /** @type {number | null} The operation that had the focus last. The inspector describes it. */
  current = null;
  /** @type {Set<number>} Operations that move together. */
  group = new Set();
  /** @type {number | null} Where a range starts. */
  #anchor = null;

  /**
   * Return the operations that move when this one is moved.
   * @param {number} operation
   */
  movingWith(operation) {
    return this.group.has(operation) ? [...this.group] : [operation];
  }

  /** @param {number} operation */
  toggle(operation) {
    if (!this.group.delete(operation)) this.group.add(operation);
    this.#anchor = operation;
  }

  /**
   * Select a run of one lane, from the start of the range to `end`. Across lanes, just add `end`.
   * @param {Placement} plan
   * @param {number} end
   */
  extendTo(plan, end) {
    this.#anchor ??= this.current ?? end;
    const lane = plan.lanes[laneOf(plan, end)];
    if (!lane.includes(this.#anchor)) {
      this.group.add(this.#anchor).add(end);
      return;
    }
    const [first, last] = [lane.indexOf(this.#anchor), lane.indexOf(end)].sort((a, b) => a - b);
    this.group = new Set(lane.slice(first, last + 1));
  }

  clearGroup() {
    this.group.clear();
    this.#anchor = null;
  }
}
