/** @file Dragging a chip, and those that are selected with it. This uses pointer events, which work with a finger as well as a mouse. */

/** @import { PuzzleBoard } from "./board.js" */
/** @import { LaneEditor } from "./lanes.js" */

/** @typedef {{ lane: number, position: number }} DropTarget */

/** A pointer that has moved fewer pixels than this is still clicking. */
const DRAG_THRESHOLD = 4;
const HALF_ROW_GAP = 2;

/** One drag, from the press until the release or Escape. */
export class ChipDrag {
  #listeners = new AbortController();
  #board;
  #editor;
  #operation;
  #moving;
  #chip;
  #chipRect;
  #press;
  /** @type {HTMLElement | null} The copy of the chip that follows the pointer. */
  #ghost = null;
  /** @type {DropTarget | null} */
  #target = null;

  /**
   * @param {PuzzleBoard} board
   * @param {LaneEditor} editor
   * @param {number} operation
   * @param {PointerEvent} press
   */
  constructor(board, editor, operation, press) {
    this.#board = board;
    this.#editor = editor;
    this.#operation = operation;
    this.#moving = board.selection.movingWith(operation);
    this.#chip = editor.chips[operation];
    this.#chipRect = this.#chip.getBoundingClientRect();
    this.#press = press;
  }

  /** @param {() => void} onClick Called if the pointer is released without having moved. */
  start(onClick) {
    const options = { signal: this.#listeners.signal };
    window.addEventListener("pointermove", (event) => this.#follow(event), options);
    window.addEventListener("pointerup", () => this.#drop(onClick), options);
    window.addEventListener("pointercancel", () => this.#stop(), options);
    window.addEventListener("keydown", (event) => event.key === "Escape" && this.#stop(), options);
  }

  /** @param {PointerEvent} event */
  #follow(event) {
    const dx = event.clientX - this.#press.clientX;
    const dy = event.clientY - this.#press.clientY;
    if (!this.#ghost && Math.hypot(dx, dy) < DRAG_THRESHOLD) return;

    this.#ghost ??= this.#createGhost();
    const boardRect = this.#board.node.getBoundingClientRect();
    this.#ghost.style.left = `${this.#chipRect.left - boardRect.left + dx}px`;
    this.#ghost.style.top = `${this.#chipRect.top - boardRect.top + dy}px`;
    this.#setTarget(this.#targetAt(event));
  }

  /** @param {() => void} onClick */
  #drop(onClick) {
    const target = this.#target;
    this.#stop();
    if (!this.#ghost) onClick();
    if (target) this.#board.move(this.#operation, target);
  }

  #stop() {
    this.#listeners.abort();
    this.#ghost?.remove();
    for (const operation of this.#moving) this.#editor.chips[operation].classList.remove("lw-dragged");
    this.#setTarget(null);
  }

  #createGhost() {
    const ghost = /** @type {HTMLElement} */ (this.#chip.cloneNode(true));
    ghost.className = "lw-chip lw-ghost";
    ghost.inert = true;
    this.#board.node.append(ghost);
    if (this.#moving.length > 1) ghost.dataset.count = String(this.#moving.length);
    for (const operation of this.#moving) this.#editor.chips[operation].classList.add("lw-dragged");
    return ghost;
  }

  /**
   * Return the chips on a lane, other than the dragged ones.
   * @param {number} lane
   */
  #otherChips(lane) {
    const others = this.#board.plan.lanes[lane].filter((operation) => !this.#moving.includes(operation));
    return others.map((operation) => this.#editor.chips[operation]);
  }

  /**
   * @param {PointerEvent} pointer
   * @returns {DropTarget | null}
   */
  #targetAt({ clientX, clientY }) {
    const underPointer = document.elementFromPoint(clientX, clientY);
    const lane = this.#editor.rows.findIndex((row) => row.contains(underPointer));
    if (lane < 0) return null;

    // A lane's chips wrap like text, so a chip comes before the pointer if it is on an earlier line, or to its left.
    const chipsBefore = this.#otherChips(lane).filter((chip) => {
      const rect = chip.getBoundingClientRect();
      if (rect.bottom + HALF_ROW_GAP < clientY) return true;
      return rect.top - HALF_ROW_GAP <= clientY && rect.left + rect.width / 2 < clientX;
    });
    return { lane, position: chipsBefore.length };
  }

  /**
   * Remember where the chip would land, and mark that lane and the chip next to that position.
   * @param {DropTarget | null} target
   */
  #setTarget(target) {
    this.#target = target;
    for (const [lane, row] of this.#editor.rows.entries()) row.classList.toggle("lw-over", lane === target?.lane);
    for (const chip of this.#editor.chips) delete chip.dataset.drop;
    if (!target) return;

    const others = this.#otherChips(target.lane);
    if (target.position < others.length) {
      others[target.position].dataset.drop = "before";
    } else if (others.length > 0) {
      others[others.length - 1].dataset.drop = "after";
    }
  }
}
