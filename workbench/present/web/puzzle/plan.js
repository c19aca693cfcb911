/** @file Reading and editing a plan. No function changes its argument, so earlier plans can be kept for Undo. */

/** @import { Placement, Plan } from "./payload.js" */

/**
 * @param {Placement} plan
 * @param {number} operation
 */
export function laneOf(plan, operation) {
  return plan.lanes.findIndex((lane) => lane.includes(operation));
}

/**
 * Return the operations that `operation` waits for.
 * @param {Placement} plan
 * @param {number} operation
 */
export function awaitedBy(plan, operation) {
  const waits = plan.waits.filter(([waiting]) => waiting === operation);
  return waits.map(([, awaited]) => awaited).sort((a, b) => a - b);
}

/**
 * Return the lanes after moving some operations.
 * @param {Placement} plan
 * @param {number[]} moved
 * @param {{ lane: number, position?: number }} destination `position` counts the operations that stay. Without it, each
 *     operation goes after the last one on that lane that comes earlier in the step. By itself, that never causes a
 *     deadlock.
 */
export function lanesAfterMove(plan, moved, { lane, position }) {
  const lanes = plan.lanes.map((operations) => operations.filter((other) => !moved.includes(other)));
  const source = plan.lanes.find((operations) => moved.every((operation) => operations.includes(operation)));
  // Operations from one lane keep their order. Those from several take the step's.
  const block = source?.filter((operation) => moved.includes(operation)) ?? moved.toSorted((a, b) => a - b);
  let earliest = 0;
  for (const [offset, operation] of block.entries()) {
    const inStepOrder = Math.max(lanes[lane].findLastIndex((other) => other < operation) + 1, earliest);
    const index = position === undefined ? inStepOrder : position + offset;
    lanes[lane].splice(index, 0, operation);
    earliest = index + 1;
  }
  return lanes;
}

/**
 * Return the waits after adding this one or, if it exists, removing it.
 * @param {Placement} plan
 * @param {number} operation
 * @param {number} awaited
 * @returns {Placement["waits"]}
 */
export function waitsAfterToggle(plan, operation, awaited) {
  const others = plan.waits.filter((wait) => wait[0] !== operation || wait[1] !== awaited);
  return others.length < plan.waits.length ? others : [...others, [operation, awaited]];
}

/**
 * Write a plan as engine/spec/hand_plan.py parses it. "0-2w1_1" has 0 and 2 on one lane, 1 on another, and 2 waits for 1.
 * @param {Plan} plan
 */
export function formatPlan(plan) {
  /** @param {number} operation */
  const formatOperation = (operation) => [operation, ...(plan.ownWaits ? awaitedBy(plan, operation) : [])].join("w");
  const lanes = plan.lanes.map((lane) => lane.map(formatOperation).join("-"));
  return lanes.join("_").replace(/_+$/, "");
}
