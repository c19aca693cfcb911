/** @file The types of the JSON that charts/network.py builds. */

/**
 * @typedef {object} NetworkPayload
 * @property {string} key Identifies the view's state in the URL.
 * @property {Record<string, [kind: string, parameterCount: number]>} layers
 * @property {LayerCall[]} calls In the order of the forward pass.
 * @property {StepTask[]} tasks In the order of their phases.
 * @property {Repeat[]} repeats Each comes before those inside it.
 * @property {string} [laneNoun] "stream", "thread" or "process", if the network has been timed.
 */

/**
 * What a box can stand for. The last five properties exist only if the network has been timed.
 * @typedef {object} Work
 * @property {string} layer
 * @property {string[]} operations
 * @property {number} [cost] Its time in µs, forward and backward.
 * @property {number} [critical] Its time in µs on the critical path.
 * @property {Record<number, number>} [lanes] The time in µs on each lane. Of a layer, only the forward pass counts.
 * @property {boolean} [onPath] Whether its forward pass is on the critical path.
 * @property {boolean} [fused] Whether its forward pass ran in a kernel that is counted under another layer.
 */

/**
 * @typedef {object} CallPosition
 * @property {number} site The call's number.
 * @property {number[]} after The sites whose outputs it reads.
 * @property {string} shape Its output's shape.
 * @property {Record<string, string>} [returns] For a module that ends with this call, its output's shape if different.
 */

/** @typedef {Work & CallPosition} LayerCall One call of a layer. */

/** @typedef {Work & { isInput: boolean }} StepTask Work outside the network, such as the optimizer's. */

/**
 * Identical blocks, each of which reads from the one before it.
 * @typedef {object} Repeat
 * @property {string} parent The module that contains them, or "".
 * @property {number} start The index of the first block's first call.
 * @property {number} length How many calls a block has.
 * @property {number} count
 */

export {};
