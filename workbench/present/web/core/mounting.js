/** @file Creates the widgets that a view's HTML asks for, and disposes of those that have left the page. */

/** @import { Widget } from "./widget.js" */
import { findAll } from "./dom.js";

/** @type {Record<string, new (node: HTMLElement, payload: any) => Widget>} */
const widgetClasses = {};

/** @type {Map<Element, Widget>} */
const mountedWidgets = new Map();

/** @param {typeof widgetClasses} classes The class for each value of the `data-widget` attribute. */
export function registerWidgets(classes) {
  Object.assign(widgetClasses, classes);
}

/**
 * Mount, one after another, the visible widgets under `root` that are not mounted yet.
 * Each then gets a `data-drawn` attribute, which holds the milliseconds that it took.
 * @param {HTMLElement} root
 */
export async function mountWidgets(root) {
  disposeDetachedWidgets();
  for (const node of findAll(root, "[data-widget]")) {
    if (!node.isConnected) return; // A newer view has replaced this one.
    if (mountedWidgets.has(node) || node.closest("[hidden]")) continue;

    const startMs = performance.now();
    const WidgetClass = widgetClasses[String(node.dataset.widget)];
    await mountWidget(new WidgetClass(node, JSON.parse(payloadText(node))));
    node.dataset.drawn = String(Math.round(performance.now() - startMs));
    await new Promise((resolve) => setTimeout(resolve)); // Let the browser paint this chart before starting the next.
  }
}

/**
 * Mount a widget, and keep track of it until its element leaves the document.
 * @param {Widget} widget
 */
export function mountWidget(widget) {
  mountedWidgets.set(widget.node, widget);
  return widget.mount();
}

/**
 * Return the widget that is mounted on an element, if it is of the given class.
 * @template {Widget} W
 * @param {Element | null} node
 * @param {new (...args: any[]) => W} widgetClass
 * @returns {W | null}
 */
export function widgetAt(node, widgetClass) {
  const widget = node && mountedWidgets.get(node);
  return widget instanceof widgetClass ? widget : null;
}

/**
 * Return the JSON that Python put in a widget's element.
 * @param {Element} node
 */
export function payloadText(node) {
  return node.querySelector(":scope > script")?.textContent ?? "null";
}

function disposeDetachedWidgets() {
  for (const [node, widget] of mountedWidgets) {
    if (node.isConnected) continue;
    mountedWidgets.delete(node);
    widget.dispose();
  }
}
