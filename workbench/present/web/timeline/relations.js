/** @file What a kernel waited for, and what a call on the host launched. */

/** @import { Kernel, Operation } from "./panel.js" */
import { last } from "../core/arrays.js";

/**
 * An arrow's meaning. A "wait" is for another lane, and a "dependency" was met by the order of work on one lane, or by
 * an earlier wait. A "launch" goes from the host to the GPU.
 * @typedef {"wait" | "dependency" | "launch"} LinkKind
 */

/** @typedef {{ kind: LinkKind, from: Kernel, to: Kernel }} Link */

/**
 * Return the links that lead to a kernel, the last to finish first. For a bar on the host, those that leave it.
 * @param {Kernel} kernel
 * @returns {Link[]}
 */
export function linksOf(kernel) {
  if (kernel.panel.isHost) return launchedWithin(kernel).map(({ from, to }) => ({ kind: "launch", from, to }));
  /** @type {Link[]} */
  const links = kernel.operation ? operationLinks(kernel.operation, kernel) : [];
  if (kernel.awaited) links.push({ kind: "wait", from: kernel.awaited, to: kernel });
  if (kernel.launchedBy) links.push({ kind: "launch", from: kernel.launchedBy, to: kernel });
  return links.sort((a, b) => b.from.endUs - a.from.endUs);
}

/**
 * Return the bars on the host that enclose a bar on its own thread, outermost first.
 * @param {Kernel} call
 */
export function enclosingOperators(call) {
  return call.panel
    .kernelsOfTrack(call.track)
    .filter((bar) => bar.lane < call.lane && bar.startUs <= call.startUs && call.startUs < bar.endUs)
    .sort((a, b) => a.lane - b.lane);
}

/**
 * Return a link to one of an operation's kernels from the last kernel of each operation that it needed.
 * @param {Operation} operation
 * @param {Kernel} to
 * @returns {Link[]}
 */
function operationLinks(operation, to) {
  const awaited = tracedOperations(operation.waitsFor);
  return [...new Set([...awaited, ...tracedOperations(operation.after)])].map((source) => {
    const from = last(source.kernels);
    return { kind: awaited.has(source) && from.lane !== to.lane ? "wait" : "dependency", from, to };
  });
}

/**
 * Replace each operation that launched no kernel by those that it needed in turn.
 * @param {Operation[]} operations
 */
function tracedOperations(operations) {
  const reached = new Set(operations);
  for (const { kernels, waitsFor, after } of reached) {
    if (kernels.length > 0) continue;
    for (const source of [...waitsFor, ...after]) reached.add(source);
  }
  return new Set([...reached].filter(({ kernels }) => kernels.length > 0));
}

/**
 * Return the launches that a call made, or that were made while an operator ran.
 * @param {Kernel} bar
 */
function launchedWithin(bar) {
  const calls =
    bar.launched.length > 0
      ? [bar]
      : bar.panel.kernelsOfTrack(bar.track).filter(({ startUs }) => bar.startUs <= startUs && startUs < bar.endUs);
  return calls.flatMap((from) => from.launched.map((to) => ({ from, to })));
}
