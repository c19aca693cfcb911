/** @file Colours the kernels by phase, layer, fragment, kind or lane. */

/** @import { LegendEntry } from "../core/legend.js" */
/** @import { Kernel, Panel } from "./panel.js" */
/** @import { ColourMode } from "./payload.js" */
import { last } from "../core/arrays.js";
import { compareNames } from "../core/format.js";
import { isPseudoLayer, parentModules } from "../core/layer_names.js";
import {
  BLUE,
  BROWN,
  CRIMSON,
  GREEN,
  GREY,
  LIME,
  OLIVE,
  ORANGE,
  PINK,
  PURPLE,
  paletteColour,
  RED,
  SKY,
  TURQUOISE,
} from "../core/theme.js";

/**
 * @typedef {object} Colouring
 * @property {(kernel: Kernel) => string} colourOf
 * @property {LegendEntry[]} legend
 */

/** The kinds that `kind_of` in engine/analysis/kernel_names.py returns, and then those of charts/host_panel.py. */
const KIND_COLOURS = {
  convolution: BLUE,
  "elementwise or other": ORANGE,
  normalisation: GREEN,
  pooling: PINK,
  "matrix product": SKY,
  reduction: RED,
  "copy or layout": LIME,
  optimizer: BROWN,
  communication: PURPLE,
  "CPU operator": GREY,
  DataLoader: OLIVE,
  "launch call": TURQUOISE,
  "waiting for the GPU": CRIMSON,
};

/** @type {Partial<Record<ColourMode, Map<string, string>>>} Groups that always have the same colour, in legend order. */
const FIXED_COLOURS = {
  phase: new Map(
    Object.entries({ input: GREY, forward: BLUE, loss: PINK, backward: ORANGE, merge: PURPLE, update: GREEN }),
  ),
  kind: new Map(Object.entries(KIND_COLOURS)),
};

/** A network with fewer top-level modules than this is coloured by the modules one level down. */
const MIN_TOP_MODULES = 4;

/**
 * Return the modes that these panels have the data for, each with its name in the menu.
 * @param {Panel[]} panels
 * @returns {Map<ColourMode, string>}
 */
export function availableColourModes(panels) {
  const modes = new Map();
  if (panels.some((panel) => panel.operations.length > 0 || panel.kernels.some((kernel) => kernel.phase))) {
    modes.set("phase", "phase");
    modes.set("layer", "layer");
    modes.set("fragment", last(panels).fragmentNoun);
  }
  modes.set("kind", "kernel kind");
  modes.set("lane", last(panels).laneNoun);
  return modes;
}

/**
 * @param {Panel[]} panels
 * @param {ColourMode} mode
 * @returns {Colouring}
 */
export function colourKernels(panels, mode) {
  const kernels = panels.flatMap((panel) => panel.kernels);
  const groupOf = groupingFor(mode, kernels);
  const fixedColours = FIXED_COLOURS[mode] ?? new Map();

  /** @type {Map<string, string>} */
  const colours = new Map();
  for (const kernel of kernels) {
    const group = groupOf(kernel);
    if (!group || colours.has(group)) continue;
    // The layer graph also colours a run's lanes by their numbers.
    const index = mode === "lane" && !kernel.panel.isTrace ? kernel.lane : colours.size;
    colours.set(group, fixedColours.get(group) ?? paletteColour(index));
  }

  const legend = [...colours].map(([name, colour]) => ({ name, colour }));
  // Layers stay in the order in which they ran.
  if (mode !== "layer") {
    const order = [...fixedColours.keys()];
    legend.sort((a, b) => order.indexOf(a.name) - order.indexOf(b.name) || compareNames(a.name, b.name));
  }
  return { colourOf: (kernel) => colours.get(groupOf(kernel)) ?? GREY, legend };
}

/**
 * Return the function that names a kernel's group in the legend. A kernel in no group gets "", and is grey.
 * @param {ColourMode} mode
 * @param {Kernel[]} kernels
 * @returns {(kernel: Kernel) => string}
 */
function groupingFor(mode, kernels) {
  switch (mode) {
    case "phase":
      return (kernel) => kernel.phase;
    case "kind":
      return (kernel) => kernel.kind;
    case "fragment":
      return (kernel) => kernel.panel.fragmentLabel(kernel);
    case "lane":
      return ({ panel, track }) => (panel.isHost || track === panel.unmatchedLane ? "" : panel.laneNames[track]);
    case "layer": {
      const modules = outerModules([...new Set(kernels.map((kernel) => kernel.layer))]);
      return (kernel) => modules.get(kernel.layer) ?? "";
    }
  }
}

/**
 * Map each layer to the module whose colour it takes.
 * @param {string[]} layers
 */
function outerModules(layers) {
  /** @type {(layer: string, depth: number) => string} */
  const moduleAt = (layer, depth) => parentModules(layer)[depth] ?? layer;
  const topModules = new Set(layers.filter((layer) => !isPseudoLayer(layer)).map((layer) => moduleAt(layer, 0)));
  const depth = topModules.size < MIN_TOP_MODULES ? 1 : 0;
  // A list of blocks that is most of the network, such as a transformer's, gets a colour for each block.
  const layersByModule = Map.groupBy(layers, (layer) => moduleAt(layer, depth));
  const entries = [...layersByModule.values()].flatMap((members) => {
    const ownDepth = members.length > layers.length / 2 ? depth + 1 : depth;
    return members.map((layer) => /** @type {const} */ ([layer, moduleAt(layer, ownDepth)]));
  });
  return new Map(entries);
}
