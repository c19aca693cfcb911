/** @file The colours and names that all parts of the board share. */

/** @import { PuzzleOperation } from "./payload.js" */
import { formatDuration } from "../core/format.js";
import { BLUE, BROWN, GREEN, GREY, ORANGE, PINK } from "../core/theme.js";

/** The phases have the colours that they have in the timelines. */
export const KIND_COLOURS = new Map([
  ["forward", BLUE],
  ["loss", PINK],
  ["backward", ORANGE],
  ["weight gradient", BROWN],
  ["update", GREEN],
]);

/** @param {PuzzleOperation} operation */
export function operationColour(operation) {
  return KIND_COLOURS.get(operation.kind) ?? GREY;
}

/**
 * @param {PuzzleOperation} operation
 * @param {number} index
 */
export function describeOperation(operation, index) {
  return `${index}: ${operation.title}, ${operation.role}, ${formatDuration(operation.cost)}`;
}

/**
 * Every puzzle was recorded on a GPU, so its lanes are streams.
 * @param {number} lane
 */
export function laneName(lane) {
  return `stream ${lane}`;
}
