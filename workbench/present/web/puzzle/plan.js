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
  return plan.waits.filter(([waiting]) => waiting === operation).map(([, awaited]) => awaited);
}

/**
 * Return the lanes after moving an operation.
 * @param {Placement} plan
 * @param {number} operation
 * @param {{ lane: number, position?: number }} destination By default, the operation goes after the last one on that
 *     lane that comes earlier in the step. By itself, that never causes a deadlock.
 */
export function lanesAfterMove(plan, operation, { lane, position }) {
  const lanes = plan.lanes.map((operations) => operations.filter((other) => other !== operation));
  lanes[lane].splice(position ?? lanes[lane].findLastIndex((other) => other < operation) + 1, 0, operation);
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
