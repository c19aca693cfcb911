/** @file The module hierarchy that a layer's name encodes. */

/** The layer name of operations that the network runs outside any submodule. */
export const TOP_LEVEL = "(top level)";

/**
 * Return the modules that contain a layer, outermost first: "a.b.c" gives "a" and "a.b".
 * PyTorch separates the levels with dots, and Caffe files conventionally with slashes.
 * @param {string} layer
 */
export function parentModules(layer) {
  return [...layer.matchAll(/[./]/g)].map((separator) => layer.slice(0, separator.index));
}

/**
 * Return whether a name, such as "(input)" or "(loss)", stands for work outside the network's modules.
 * @param {string} layer
 */
export function isPseudoLayer(layer) {
  return layer.startsWith("(");
}
