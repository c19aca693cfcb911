/** @file Building and finding DOM elements. */

/**
 * A key such as `onclick` adds an event listener. An attribute whose value is null, undefined or false is left out.
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes
 */

/**
 * Null, undefined and false are left out, so a child can be written as `condition && child`.
 * @typedef {Node | string | false | null | undefined} Child
 */

/**
 * Create an HTML element. Strings become text nodes, so a name from a user's file is never parsed as markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * Create an SVG element, as `html` does an HTML element.
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @param {string} text
 * @param {string} tooltip
 * @param {() => unknown} onclick
 */
export function button(text, tooltip, onclick) {
  return html("button", { title: tooltip, onclick }, text);
}

/**
 * Return the first match of a selector that the templates guarantee, or throw.
 * @param {ParentNode} root
 * @param {string} selector
 * @returns {HTMLElement}
 */
export function find(root, selector) {
  const match = root.querySelector(selector);
  if (!(match instanceof HTMLElement)) throw new Error(`The view has no element that matches "${selector}".`);
  return match;
}

/**
 * Return every HTML element that matches a selector, as an array.
 * @param {ParentNode} root
 * @param {string} selector
 */
export function findAll(root, selector) {
  return [...root.querySelectorAll(selector)].filter((match) => match instanceof HTMLElement);
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name.slice("on".length), value);
    } else if (value != null && value !== false) {
      element.setAttribute(name, String(value));
    }
  }
  for (const child of children.flat()) {
    if (child != null && child !== false) element.append(child);
  }
  return element;
}
