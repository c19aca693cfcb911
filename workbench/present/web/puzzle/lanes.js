/** @file The lanes of the board. Each operation is a chip, which the pointer or the keyboard selects and moves. */

/** @import { PuzzleBoard } from "./board.js" */
/** @import { PuzzleOperation } from "./payload.js" */
import { find, html } from "../core/dom.js";
import { joinParts, truncate } from "../core/format.js";
import { ChipDrag } from "./drag.js";
import { describeOperation, laneName, operationColour } from "./labels.js";
import { awaitedBy, laneOf } from "./plan.js";

const PRIMARY_BUTTON = 0;

export class LaneEditor {
  #board;

  /** @param {PuzzleBoard} board */
  constructor(board) {
    this.#board = board;
    /** @type {HTMLElement[]} */
    this.chips = board.puzzle.operations.map((operation, index) => this.#createChip(operation, index));
    /** @type {HTMLElement[]} */
    this.rows = board.puzzle.start.lanes.map((_, lane) => {
      const attributes = { class: "lw-lane", role: "group", "aria-label": laneName(lane) };
      return html("div", attributes, html("span", {}, laneName(lane)), html("div"));
    });
    this.element = html("div", { class: "lw-lanes" }, this.rows);
  }

  /** Arrange the chips as in the board's plan. */
  draw() {
    const { plan } = this.#board;
    const focusedChip = this.chips.find((chip) => chip === document.activeElement);
    for (const [lane, row] of this.rows.entries()) {
      const container = find(row, ":scope > div");
      const chips = plan.lanes[lane].map((index) => this.chips[index]);
      const shown = container.children;
      const isUnchanged = chips.length === shown.length && chips.every((chip, position) => chip === shown[position]);
      if (!isUnchanged) container.replaceChildren(...chips);
    }
    for (const [index, chip] of this.chips.entries()) {
      const awaited = awaitedBy(plan, index);
      const waits = awaited.length > 0 ? `waits for ${awaited.join(", ")}` : "";
      const label = find(chip, "em");
      if (label.textContent !== waits) label.textContent = waits;
      chip.ariaLabel = joinParts([chip.title, laneName(laneOf(plan, index)), waits], ", ");
    }
    if (focusedChip !== document.activeElement) focusedChip?.focus(); // Moving an element takes the focus from it.
  }

  /**
   * @param {PuzzleOperation} operation
   * @param {number} index
   */
  #createChip(operation, index) {
    return html(
      "div",
      {
        class: "lw-chip",
        role: "button",
        tabindex: 0,
        "data-operation": index,
        style: `--colour:${operationColour(operation)}`,
        title: describeOperation(operation, index),
        onfocus: () => this.#board.select(index),
        onkeydown: (event) => this.#onKeyDown(event, index),
        onpointerdown: (event) => this.#onPointerDown(event, index),
        oncontextmenu: (event) => event.ctrlKey && event.preventDefault(), // On a Mac, Ctrl-click opens a menu.
      },
      html("span", {}, html("b", {}, String(index)), ` ${operation.title}`),
      html("small", {}, truncate(operation.role, 16)),
      html("em"),
    );
  }

  /**
   * @param {KeyboardEvent} event
   * @param {number} index
   */
  #onKeyDown(event, index) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const action = this.#keyActions(index, event.shiftKey)[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  /**
   * @param {number} index The operation that has the focus.
   * @param {boolean} withShift
   * @returns {Record<string, () => void>}
   */
  #keyActions(index, withShift) {
    const board = this.#board;
    const lane = laneOf(board.plan, index);
    const operations = board.plan.lanes[lane];
    const moving = board.selection.movingWith(index);
    const position = operations.findIndex((operation) => moving.includes(operation));
    const staying = operations.filter((operation) => !moving.includes(operation));

    /** @param {-1 | 1} step */
    const sideways = (step) => {
      const neighbour = operations[operations.indexOf(index) + step];
      if (!withShift) {
        board.move(index, { lane, position: Math.min(Math.max(position + step, 0), staying.length) });
      } else if (neighbour !== undefined) {
        board.selection.extendTo(board.plan, neighbour);
        board.focusOperation(neighbour);
      }
    };
    return {
      ArrowUp: () => board.move(index, { lane: lane - 1 }),
      ArrowDown: () => board.move(index, { lane: lane + 1 }),
      ArrowLeft: () => sideways(-1),
      ArrowRight: () => sideways(1),
      " ": () => board.toggleSelected(index),
      Escape: () => board.selectOnly(index),
      w: () => board.focusWaitMenu(index),
      W: () => board.focusWaitMenu(index),
    };
  }

  /**
   * @param {PointerEvent} event
   * @param {number} index
   */
  #onPointerDown(event, index) {
    if (event.button !== PRIMARY_BUTTON) return;
    const board = this.#board;
    const { plan, selection } = board;
    if (event.shiftKey && plan.ownWaits && selection.current !== null && selection.current !== index) {
      event.preventDefault(); // The selected chip keeps the focus.
      board.toggleWait(selection.current, index);
    } else if (event.shiftKey) {
      selection.extendTo(plan, index);
      board.focusOperation(index);
    } else if (event.ctrlKey || event.metaKey) {
      if (selection.group.size === 0 && selection.current !== null && selection.current !== index) {
        selection.toggle(selection.current);
      }
      board.toggleSelected(index);
    } else if (board.selectsSeveral) {
      new ChipDrag(board, this, index, event).start(() => board.toggleSelected(index));
    } else {
      if (!selection.group.has(index)) board.selectOnly(index);
      new ChipDrag(board, this, index, event).start(() => board.selectOnly(index));
    }
  }
}
