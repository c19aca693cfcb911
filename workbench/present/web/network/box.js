/** @file One box of the layer graph: its text, its share of the time, and its buttons for expanding and collapsing. */

/** @import { Rectangle } from "../core/graph_layout.js" */
/** @import { CallGroup } from "./grouping.js" */
/** @import { NetworkWidget } from "./network.js" */
import { last, sum } from "../core/arrays.js";
import { svg } from "../core/dom.js";
import { formatCount, formatDuration, joinParts } from "../core/format.js";
import { isPseudoLayer, parentModules } from "../core/layer_names.js";
import { textWidth, truncateToWidth } from "../core/text_layout.js";
import { GREY, paletteColour, TEXT_COLOUR } from "../core/theme.js";
import { keyHandler, TOGGLE_SIZE, toggleButton } from "./toggle.js";

export const BOX_WIDTH = 164;
export const BOX_HEIGHT = 52;
export const CRITICAL_COLOUR = "currentColor";
export const TITLE_FONT = { size: 12.5, weight: 600 };

const TEXT_LEFT = 12;
const TEXT_WIDTH = BOX_WIDTH - 16;
const TOGGLE_PITCH = TOGGLE_SIZE + 3;
const BODY_FONT = { size: 11, weight: 400 };
const SHARE_FONT = { size: 11.5, weight: 700 };

export class LayerBox {
  #graph;

  /**
   * @param {CallGroup} group
   * @param {NetworkWidget} graph
   * @param {Rectangle} bounds
   * @param {number} heat Its time relative to the costliest box's, from 0 to 1.
   */
  constructor(group, graph, bounds, heat) {
    this.#graph = graph;
    this.group = group;
    this.bounds = bounds;
    this.heat = heat;
    this.colour = group.isFused ? GREY : paletteColour(group.mainLane);
    this.name = group.isInlineCode ? group.calls[0].operations.join(", ") : group.module;

    const parent = group.isInlineCode ? group.module : parentModules(group.module).at(-1);
    const collapsible = parent && !isPseudoLayer(parent) ? parent : null;
    const select = () => graph.toggleSelection(this);
    const expand = () => group.isCollapsed && graph.expand(group.module, group.firstSite);
    const collapse = () => collapsible && graph.collapse(collapsible, group.firstSite);

    /** @type {SVGElement[]} */
    const toggles = [];
    const nextCorner = () => ({ x: BOX_WIDTH - 1 - (toggles.length + 1) * TOGGLE_PITCH, y: 4 });
    if (group.isCollapsed) toggles.push(toggleButton("+", `Open ${group.module}`, expand, nextCorner()));
    if (collapsible) toggles.push(toggleButton("−", `Close ${collapsible}`, collapse, nextCorner()));

    const attributes = {
      class: "lw-node",
      "data-module": group.module,
      tabindex: 0,
      transform: `translate(${bounds.x} ${bounds.y})`,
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
    const { group, name, colour } = this;
    const { kind, shape, parameterCount } = this.#describe();
    const { isTimed, laneNoun, totalUs } = this.#graph;
    const hasTime = isTimed && (!group.isFused || group.costUs > 0);
    const share = hasTime ? formatShare(group.costUs, totalUs) : "";
    const time = hasTime && formatDuration(group.costUs);
    const parameters = parameterCount > 0 && `${formatCount(parameterCount)} params`;
    const tooltip = [
      `${name} (${kind})`,
      shape,
      parameterCount > 0 && `${parameterCount.toLocaleString("en")} parameters`,
      hasTime && `${time}, ${share} of the time; ${formatDuration(group.criticalUs)} of the critical path`,
      group.repeatCount > 1 && `These figures add up its ${group.repeatCount} repeats.`,
      group.isFused && "Its forward pass was fused into a neighbour's kernel, and is counted there.",
      isTimed && !group.isFused && `Mostly on ${laneNoun} ${group.mainLane}`,
    ];

    const titleWidth = TEXT_WIDTH - TOGGLE_PITCH * toggleCount;
    const { title, omittedParent } = shortenPath(name, titleWidth);
    const subtitle = joinParts([shape, omittedParent === null ? kind : `in ${omittedParent}`]);
    const shareWidth = share ? textWidth(share, SHARE_FONT) + 5 : 0;
    const facts = joinParts([group.isFused ? "fused" : time, parameters]);
    return [
      svg("title", {}, joinParts(tooltip, "\n")),
      svg("rect", {
        class: "lw-box",
        width: BOX_WIDTH,
        height: BOX_HEIGHT,
        rx: 6,
        fill: colour,
        "fill-opacity": isTimed ? 0.05 + 0.45 * this.heat : 0.14,
        stroke: group.isCritical ? CRITICAL_COLOUR : GREY,
        "stroke-width": group.isCritical ? 1.6 : 0.8,
        "stroke-dasharray": group.isFused && "4 3",
      }),
      svg("rect", { x: 3, y: 5, width: 5, height: BOX_HEIGHT - 10, rx: 2, fill: colour }),
      textLine(title, { y: 16, maxWidth: titleWidth, font: TITLE_FONT }),
      textLine(subtitle, { y: 31 }),
      hasTime && textLine(share, { y: 45, font: SHARE_FONT }),
      textLine(facts, { x: TEXT_LEFT + shareWidth, y: 45, maxWidth: TEXT_WIDTH - shareWidth }),
    ];
  }

  /** @returns {{ kind: string, shape: string, parameterCount: number }} */
  #describe() {
    const { module, calls, shownCalls, task, isInlineCode } = this.group;
    if (task) return { kind: task.operations.join(", "), shape: "", parameterCount: 0 };
    const lastCall = last(shownCalls);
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
 * @param {number} partUs
 * @param {number} totalUs
 */
export function formatShare(partUs, totalUs) {
  const percent = totalUs > 0 ? (100 * partUs) / totalUs : 0;
  if (percent < 0.05) return "<0.1%";
  return `${percent.toFixed(percent < 9.95 ? 1 : 0)}%`;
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
  const named = parts.findLastIndex((part) => !/^\d+\.$/.test(part)); // A bare index would say nothing.
  return { title, omittedParent: parts.length > 0 ? parts.slice(Math.max(named, 0)).join("").slice(0, -1) : null };
}

/**
 * @param {string} text
 * @param {{ x?: number, y: number, maxWidth?: number, font?: typeof BODY_FONT }} options
 */
export function textLine(text, { x = TEXT_LEFT, y, maxWidth = TEXT_WIDTH, font = BODY_FONT }) {
  const attributes = { x, y, "font-size": font.size, "font-weight": font.weight, fill: TEXT_COLOUR };
  return svg("text", attributes, truncateToWidth(text, maxWidth, font));
}
