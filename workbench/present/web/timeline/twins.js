/**
 * @file Finds a kernel's twin: the same work under another schedule.
 *
 * Schedules rewrite the step, so an operation's index means nothing under another. The search starts from the kernels
 * of the same layer and phase, and narrows them by call site, fragment, operation and name, as far as any still match.
 */

/** @import { Kernel, Panel } from "./panel.js" */

/**
 * @typedef {object} Twin
 * @property {Panel} panel
 * @property {Kernel[]} kernels Several if that schedule splits the work, and none if it has no such work.
 * @property {"kernel" | "operation" | "layer"} match The most specific thing that they share with the kernel.
 */

/**
 * Return a kernel's twin in each of the other panels. A kernel that was not matched to a layer has none.
 * @param {Kernel} kernel
 * @param {Panel[]} panels
 * @returns {Twin[]}
 */
export function twinsOf(kernel, panels) {
  if (!kernel.layer || !kernel.phase) return [];
  return panels.filter((panel) => panel !== kernel.panel).map((panel) => twinIn(panel, kernel));
}

/**
 * @param {Panel} panel
 * @param {Kernel} kernel
 * @returns {Twin}
 */
function twinIn(panel, kernel) {
  const own = sameLayerCall(kernel.panel, kernel);
  const fragments = Map.groupBy(sameLayerCall(panel, kernel), ({ fragment }) => fragment);
  const sameFragment = kernel.panel.hasFragments && fragments.get(kernel.fragment);
  const matches = (sameFragment ? [sameFragment] : [...fragments.values()]).map((candidates) =>
    closestMatch(
      kernel,
      own.filter(({ fragment }) => fragment === kernel.fragment),
      candidates,
    ),
  );
  const match = /** @type {const} */ (["kernel", "operation"]).find((level) => matches.some((m) => m.match === level));
  const closest = matches.filter((candidate) => !match || candidate.match === match);
  return { panel, kernels: closest.flatMap(({ kernels }) => kernels), match: match ?? "layer" };
}

/**
 * Return the kernels in the order of their operations, which unlike that of their start times is the same everywhere.
 * @param {Panel} panel
 * @param {Kernel} kernel
 */
function sameLayerCall(panel, { layer, phase, operation }) {
  const kernels = panel.kernels.filter((other) => other.layer === layer && other.phase === phase);
  kernels.sort((a, b) => (a.operation?.index ?? 0) - (b.operation?.index ?? 0));
  const atSite = kernels.filter((other) => other.operation?.site === operation?.site);
  return atSite.length > 0 ? atSite : kernels;
}

/**
 * @param {Kernel} kernel
 * @param {Kernel[]} own The kernels of its layer call and fragment, itself included.
 * @param {Kernel[]} candidates The same under the other schedule.
 * @returns {Omit<Twin, "panel">}
 */
function closestMatch(kernel, own, candidates) {
  const sameOperation = (/** @type {Kernel} */ other) => other.operation?.name === kernel.operation?.name;
  const sameName = (/** @type {Kernel} */ other) => other.name === kernel.name;
  for (const isSame of [(/** @type {Kernel} */ other) => sameOperation(other) && sameName(other), sameName]) {
    const kernels = candidates.filter(isSame);
    if (kernels.length > 0) return { kernels: inSamePosition(kernel, own.filter(isSame), kernels), match: "kernel" };
  }

  // Another batch size or another cuDNN engine runs the operation with other kernels.
  const operationsOf = (/** @type {Kernel[]} */ kernels) => [...new Set(kernels.map(({ operation }) => operation))];
  const sameOperator = (/** @type {Kernel} */ other) => operatorOf(other) === operatorOf(kernel);
  for (const isSame of [sameOperation, sameOperator]) {
    const operations = operationsOf(candidates.filter(isSame));
    const chosen = inSamePosition(kernel.operation, operationsOf(own.filter(isSame)), operations);
    const kernels = candidates.filter(({ operation }) => chosen.includes(operation));
    if (kernels.length > 0) return { kernels, match: "operation" };
  }
  return { kernels: candidates, match: "layer" };
}

/**
 * Return an operation's name without the part that a rewrite adds, as in "convolution_backward (input gradient)".
 * @param {Kernel} kernel
 */
function operatorOf({ operation }) {
  return operation?.name.split(" (")[0];
}

/**
 * Return the one of `others` that has the position of `item` in `own`, or all of them if their numbers differ.
 * @template T
 * @param {T} item
 * @param {T[]} own
 * @param {T[]} others
 */
function inSamePosition(item, own, others) {
  return own.length === others.length ? [others[own.indexOf(item)]] : others;
}
