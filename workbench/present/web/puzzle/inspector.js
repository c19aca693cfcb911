/** @file The line under the lanes, which describes the selected operation and edits its waits. */

/** @import { PuzzleBoard } from "./board.js" */
import { html } from "../core/dom.js";
import { formatDuration, joinParts, truncate } from "../core/format.js";
import { describeOperation } from "./labels.js";
import { awaitedBy, laneOf } from "./plan.js";

const MAX_WRITES_LENGTH = 90;

/**
 * @param {PuzzleBoard} board
 * @returns {HTMLElement[]}
 */
export function inspectorContents(board) {
  const { selected, plan } = board;
  if (selected === null) {
    const instructions = [
      "Drag an operation to another stream or position. Or reach it with Tab, and move it with the arrow keys.",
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
  return plan.ownWaits ? [description, waitControls(board, selected)] : [description];
}

/**
 * Return a menu that adds a wait to an operation, and a button that removes each of its waits.
 * @param {PuzzleBoard} board
 * @param {number} selected
 */
function waitControls(board, selected) {
  const { plan, puzzle } = board;
  const awaited = awaitedBy(plan, selected);

  const menu = html(
    "select",
    { "aria-label": "Add a wait", title: "Press W to get here, or Shift-click the operation to wait for." },
    html("option", { hidden: true }, "Add a wait for…"),
  );
  for (const [index, operation] of puzzle.operations.entries()) {
    if (laneOf(plan, index) === laneOf(plan, selected) || awaited.includes(index)) continue;
    menu.append(html("option", { value: index }, describeOperation(operation, index)));
  }
  menu.addEventListener("change", () => board.toggleWait(selected, Number(menu.value)));

  const removeButtons = awaited.map((index) => {
    const remove = () => board.toggleWait(selected, index);
    return html("button", { "aria-label": `Remove the wait for ${index}`, onclick: remove }, `${index} ×`);
  });
  return html("span", { class: "lw-group" }, menu, removeButtons);
}
