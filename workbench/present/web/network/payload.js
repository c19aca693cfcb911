/** @file The types of the JSON that charts/network.py builds. */

/**
 * @typedef {object} NetworkPayload
 * @property {string} key Identifies the view's state in the URL.
 * @property {Record<string, [kind: string, parameterCount: number]>} layers
 * @property {LayerCall[]} calls In the order of the forward pass.
 * @property {string} [laneNoun] "stream", "thread" or "process", if the network has been timed.
 */

/**
 * One call of a layer. The last four properties exist only if the network has been timed.
 * @typedef {object} LayerCall
 * @property {number} site The call's number.
 * @property {string} layer
 * @property {string[]} operations
 * @property {number[]} after The sites whose outputs it reads.
 * @property {string} shape Its output's shape.
 * @property {Record<string, string>} [returns] For a module that ends with this call, its output's shape if different.
 * @property {number} [cost] Its time in µs, forward and backward.
 * @property {number} [critical] Its time in µs on the critical path.
 * @property {boolean} [onPath] Whether its forward pass is on the critical path.
 * @property {Record<number, number>} [lanes] The time in µs of its forward pass on each lane.
 */

export {};
