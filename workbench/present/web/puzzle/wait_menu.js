/**
 * @file The menu that adds a wait to the selected operation.
 *
 * A browser commits a closed `select` at every arrow key and digit, so that "14" would add a wait for 1. Here the keys
 * only choose, and Enter commits.
 */

/** @import { PuzzleBoard } from "./board.js" */
import { html } from "../core/dom.js";
import { awaitedBy, laneOf } from "./plan.js";

const PROMPT = "Type a number or use the arrow keys, and press Enter.";
const MAX_DIGITS = 2;

export class WaitMenu {
  #board;
  #operation;
  /** @type {number[]} */
  #candidates;
  #typed = "";
  /** @type {number | null} */
  #choice = null;
  #isKeyDown = false;

  /**
   * @param {PuzzleBoard} board
   * @param {number} operation The operation that is to wait.
   */
  constructor(board, operation) {
    this.#board = board;
    this.#operation = operation;
    const { operations } = board.puzzle;
    this.#candidates = [...operations.keys()].filter((other) => !this.#objection(other));
    this.status = html("span", { class: "lw-wait-status", "aria-live": "polite" });
    this.select = html(
      "select",
      {
        "aria-label": "Add a wait",
        title: "Press W to get here, or Shift-click the operation to wait for.",
        onkeydown: (event) => this.#onKeyDown(event),
        onchange: () => this.#onChange(),
        onfocus: () => this.#choose(null),
        onblur: () => this.#reset(),
      },
      html("option", { hidden: true, value: "" }, "Add a wait for…"),
      this.#candidates.map((index) =>
        html("option", { value: index }, `${index}: ${operations[index].title}, ${operations[index].role}`),
      ),
    );
  }

  /**
   * Return why the operation cannot be made to wait for another, or null if it can.
   * @param {number} other
   */
  #objection(other) {
    const { plan, puzzle } = this.#board;
    if (other >= puzzle.operations.length) return `There is no operation ${other}.`;
    if (other === this.#operation) return `${other} cannot wait for itself.`;
    if (laneOf(plan, other) === laneOf(plan, this.#operation)) return `${other} is on the same stream.`;
    if (awaitedBy(plan, this.#operation).includes(other)) return `${this.#operation} already waits for ${other}.`;
    return null;
  }

  /** @param {KeyboardEvent} event */
  #onKeyDown(event) {
    const { key } = event;
    const opensList = key === " " || key === "F4" || event.altKey;
    if (key === "Tab" || opensList || event.ctrlKey || event.metaKey || this.#isListOpen()) return;
    if (key.length > 1 && /^F\d/.test(key)) return;
    event.preventDefault();
    // Firefox changes the value in spite of preventDefault.
    this.#isKeyDown = true;
    setTimeout(() => {
      this.#isKeyDown = false;
    });

    if (key === "Enter") {
      this.#commit(this.#choice);
    } else if (key === "Escape") {
      this.#board.focusOperation(this.#operation);
    } else if (/^\d$/.test(key)) {
      this.#type(this.#typed.length < MAX_DIGITS ? this.#typed + key : key);
    } else if (key === "Backspace" || key === "Delete") {
      this.#type(this.#typed.slice(0, -1));
    } else {
      this.#step(key);
    }
  }

  #isListOpen() {
    return CSS.supports("selector(:open)") && this.select.matches(":open");
  }

  #onChange() {
    if (this.#isKeyDown) {
      this.#choose(this.#choice);
    } else if (this.select.value !== "") {
      this.#commit(Number(this.select.value));
    }
  }

  /** @param {string} digits */
  #type(digits) {
    this.#typed = digits;
    this.#choose(digits === "" ? null : Number(digits));
  }

  /** @param {string} key */
  #step(key) {
    const candidates = this.#candidates;
    const next = candidates.find((other) => other > (this.#choice ?? -1)) ?? candidates[0];
    const previous = candidates.findLast((other) => other < (this.#choice ?? 0)) ?? candidates.at(-1);
    /** @type {Record<string, number | undefined>} */
    const destinations = {
      ArrowDown: next,
      ArrowRight: next,
      ArrowUp: previous,
      ArrowLeft: previous,
      Home: candidates[0],
      PageUp: candidates[0],
      End: candidates.at(-1),
      PageDown: candidates.at(-1),
    };
    const destination = destinations[key];
    if (destination === undefined) return;
    this.#typed = "";
    this.#choose(destination);
  }

  /** @param {number | null} other */
  #choose(other) {
    this.#choice = other;
    const objection = other === null ? null : this.#objection(other);
    this.select.value = other === null || objection ? "" : String(other);
    if (this.#candidates.length === 0) {
      this.status.textContent = "No operation on another stream is left to wait for.";
    } else {
      this.status.textContent = other === null ? PROMPT : (objection ?? `Press Enter to wait for ${other}.`);
    }
  }

  /** @param {number | null} other */
  #commit(other) {
    this.#typed = "";
    if (other !== null && !this.#objection(other)) this.#board.toggleWait(this.#operation, other);
  }

  #reset() {
    this.#type("");
    this.status.textContent = "";
  }
}
