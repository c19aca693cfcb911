/** @file The small buttons inside the layer graph's drawing. */

import { svg } from "../core/dom.js";
import { GRID_COLOUR, TEXT_COLOUR } from "../core/theme.js";

export const TOGGLE_SIZE = 15;

/**
 * @param {string} sign
 * @param {string} label
 * @param {() => unknown} action
 * @param {{ x: number, y: number }} corner
 */
export function toggleButton(sign, label, action, { x, y }) {
  const attributes = {
    class: "lw-toggle",
    role: "button",
    tabindex: 0,
    "aria-label": label,
    transform: `translate(${x} ${y})`,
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
export function keyHandler(actions) {
  return (/** @type {KeyboardEvent} */ event) => {
    const action = actions[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  };
}
