/** @file The line under the lanes, which describes the selected operation and edits its waits. */

/** @import { PuzzleBoard } from "./board.js" */
import { html } from "../core/dom.js";
import { formatDuration, joinParts, truncate } from "../core/format.js";
import { awaitedBy } from "./plan.js";
import { WaitMenu } from "./wait_menu.js";

const MAX_WRITES_LENGTH = 90;

/**
 * @param {PuzzleBoard} board
 * @returns {HTMLElement[]}
 */
export function inspectorContents(board) {
  const { plan } = board;
  const { current: selected, group } = board.selection;
  if (group.size > 1) {
    const numbers = [...group].sort((a, b) => a - b).join(", ");
    const advice = `${numbers}. Drag one of them, or use the arrow keys, to move them all. Escape clears the selection.`;
    return [html("span", {}, html("b", {}, `${group.size} operations are selected: `), advice)];
  }
  if (selected === null) {
    const instructions = [
      "Drag an operation to another stream or position. Or reach it with Tab, and move it with the arrow keys.",
      " Ctrl-click or Space selects several.",
      plan.ownWaits && " Select one to give it a wait.",
    ];
    return [html("span", { class: "lw-muted" }, instructions)];
  }

  const { title, role, name, cost, critical, reads, writes } = board.puzzle.operations[selected];
  const sentences = [
    `${name}, ${formatDuration(cost)} alone${critical ? ", on the critical path" : ""}.`,
    reads.length > 0 && `Reads ${reads.join(" and ")}.`,
    `Writes ${truncate(writes.join(" and "), MAX_WRITES_LENGTH)}.`,
  ];
  const description = html("span", {}, html("b", {}, `${selected} ${title}, ${role}: `), joinParts(sentences, " "));
  return plan.ownWaits ? [description, ...waitControls(board, selected)] : [description];
}

/**
 * Return the menu that adds a wait to an operation, and a button that removes each of its waits.
 * @param {PuzzleBoard} board
 * @param {number} selected
 */
function waitControls(board, selected) {
  const menu = new WaitMenu(board, selected);
  const removeButtons = awaitedBy(board.plan, selected).map((index) => {
    const remove = () => board.toggleWait(selected, index);
    return html("button", { "aria-label": `Remove the wait for ${index}`, onclick: remove }, `${index} ×`);
  });
  return [menu.status, html("span", { class: "lw-group" }, menu.select, removeButtons)];
}
