/** @file One box of the layer graph: its text, and its buttons for expanding and collapsing. */

/** @import { CallGroup } from "./grouping.js" */
/** @import { NetworkWidget } from "./network.js" */
import { last, sum } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { formatCount, formatDuration, joinParts } from "../core/format.js";
import { isPseudoLayer, parentModules } from "../core/layer_names.js";
import { textWidth, truncateToWidth } from "../core/text_layout.js";
import { GREY, GRID_COLOUR, paletteColour, TEXT_COLOUR } from "../core/theme.js";

export const BOX_WIDTH = 164;
export const BOX_HEIGHT = 52;
export const CRITICAL_COLOUR = "currentColor";

const TEXT_LEFT = 12;
const TEXT_WIDTH = BOX_WIDTH - 16;
const TOGGLE_SIZE = 15;
const TOGGLE_PITCH = 18;
const TITLE_FONT = { size: 12.5, weight: 600 };
const BODY_FONT = { size: 11, weight: 400 };

export class LayerBox {
  #graph;

  /**
   * @param {CallGroup} group
   * @param {NetworkWidget} graph
   * @param {{ left: number, top: number }} position
   */
  constructor(group, graph, { left, top }) {
    this.#graph = graph;
    this.group = group;
    this.top = top;
    this.lane = group.mainLane;
    this.name = group.isInlineCode ? group.calls[0].operations.join(", ") : group.module;

    const parent = group.isInlineCode ? group.module : parentModules(group.module).at(-1);
    const collapsible = parent && !isPseudoLayer(parent) ? parent : null;
    const select = () => graph.toggleSelection(this);
    const expand = () => group.isCollapsed && graph.expand(group.module, group.firstSite);
    const collapse = () => collapsible && graph.collapse(collapsible, group.firstSite);

    /** @type {SVGElement[]} */
    const toggles = [];
    if (group.isCollapsed) toggles.push(toggleButton("+", `Open ${group.module}`, expand, toggles.length));
    if (collapsible) toggles.push(toggleButton("−", `Close ${collapsible}`, collapse, toggles.length));

    const attributes = {
      class: "lw-node",
      "data-module": group.module,
      tabindex: 0,
      transform: `translate(${left} ${top})`,
      onclick: select,
      onkeydown: keyHandler({ Enter: select, " ": select, "+": expand, "=": expand, "-": collapse, "−": collapse }),
    };
    this.element = svg("g", attributes, this.#contents(toggles.length), toggles);
  }

  /**
   * Return the tooltip, the background, and three lines of text.
   * @param {number} toggleCount
   */
  #contents(toggleCount) {
    const { group, name, lane } = this;
    const { kind, shape, parameterCount } = this.#describe();
    const { isTimed, laneNoun } = this.#graph;
    const facts = joinParts([
      isTimed && formatDuration(group.costUs),
      parameterCount > 0 && `${formatCount(parameterCount)} parameters`,
    ]);
    const timing = isTimed && `mostly on ${laneNoun} ${lane}; ${formatDuration(group.criticalUs)} of the critical path`;

    const titleWidth = TEXT_WIDTH - TOGGLE_PITCH * toggleCount;
    const { title, omittedParent } = shortenPath(name, titleWidth);
    const subtitle = joinParts([shape, omittedParent === null ? kind : `in ${omittedParent}`]);
    const colour = paletteColour(lane);
    return [
      svg("title", {}, joinParts([`${name} (${kind})`, shape, facts, timing], "\n")),
      svg("rect", {
        class: "lw-box",
        width: BOX_WIDTH,
        height: BOX_HEIGHT,
        rx: 6,
        fill: colour,
        "fill-opacity": 0.14,
        stroke: group.isCritical ? CRITICAL_COLOUR : GREY,
        "stroke-width": group.isCritical ? 2 : 0.6,
      }),
      svg("rect", { x: 3, y: 5, width: 5, height: BOX_HEIGHT - 10, rx: 2, fill: colour }),
      textLine(title, { y: 16, maxWidth: titleWidth, font: TITLE_FONT }),
      textLine(subtitle, { y: 31 }),
      textLine(facts, { y: 45 }),
    ];
  }

  /** @returns {{ kind: string, shape: string, parameterCount: number }} */
  #describe() {
    const { module, calls, isInlineCode } = this.group;
    const lastCall = last(calls);
    if (isInlineCode) return { kind: module, shape: lastCall.shape, parameterCount: 0 };
    if (isPseudoLayer(module))
      return { kind: calls[0].operations.join(", "), shape: lastCall.shape, parameterCount: 0 };

    const { layers } = this.#graph;
    const layerNames = [...new Set(calls.map((call) => call.layer))];
    return {
      kind: layers.get(module)?.kind ?? "",
      shape: new Map(Object.entries(lastCall.returns ?? {})).get(module) ?? lastCall.shape,
      parameterCount: sum(layerNames.map((layer) => layers.get(layer)?.parameterCount ?? 0)),
    };
  }
}

/**
 * Drop the outer modules from a name such as "features.3.conv" until the rest fits in a box's title.
 * @param {string} name
 * @param {number} maxWidth
 * @returns {{ title: string, omittedParent: string | null }} The second is the innermost module that was dropped.
 */
function shortenPath(name, maxWidth) {
  const parts = name.split(/(?<=[./])/); // Each part keeps its separator.
  let title = parts.pop() ?? "";
  while (parts.length > 0 && textWidth(last(parts) + title, TITLE_FONT) <= maxWidth) title = parts.pop() + title;
  return { title, omittedParent: parts.length > 0 ? last(parts).slice(0, -1) : null };
}

/**
 * @param {string} text
 * @param {{ y: number, maxWidth?: number, font?: typeof BODY_FONT }} options
 */
function textLine(text, { y, maxWidth = TEXT_WIDTH, font = BODY_FONT }) {
  const attributes = { x: TEXT_LEFT, y, "font-size": font.size, "font-weight": font.weight, fill: TEXT_COLOUR };
  return svg("text", attributes, truncateToWidth(text, maxWidth, font));
}

/**
 * @param {string} sign
 * @param {string} label
 * @param {() => unknown} action
 * @param {number} slot Its position, counted from the right.
 */
function toggleButton(sign, label, action, slot) {
  const attributes = {
    class: "lw-toggle",
    role: "button",
    tabindex: 0,
    "aria-label": label,
    transform: `translate(${BOX_WIDTH - 1 - (slot + 1) * TOGGLE_PITCH} 4)`,
    onkeydown: keyHandler({ Enter: action, " ": action }),
    onclick: (/** @type {MouseEvent} */ event) => {
      event.stopPropagation(); // Otherwise the click would also select the box.
      action();
    },
  };
  return svg(
    "g",
    attributes,
    svg("title", {}, label),
    svg("rect", { width: TOGGLE_SIZE, height: TOGGLE_SIZE, rx: 3, fill: GRID_COLOUR }),
    svg("text", { x: TOGGLE_SIZE / 2, y: 12, "font-size": 13, "text-anchor": "middle", fill: TEXT_COLOUR }, sign),
  );
}

/**
 * Return a keydown listener that runs the action for the key. Ctrl or Cmd with + and − is left to the browser's zoom.
 * @param {Record<string, () => unknown>} actions
 */
function keyHandler(actions) {
  return (/** @type {KeyboardEvent} */ event) => {
    const action = actions[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  };
}
