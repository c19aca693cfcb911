/**
 * @file Reads from the page what a saved picture must say about its chart.
 *
 * The templates mark the nearest element that says where the figures come from, the origin, with attributes:
 * `data-subject` names the network and the device, `data-caveats` is a JSON list from caveats.py, and a run's
 * `data-file-stem` is from file_names.py.
 * The view's notes are caveats too, and so is any element with a `data-caveat` attribute.
 */

import { findAll } from "../core/dom.js";
import { joinParts } from "../core/format.js";

/**
 * @typedef {object} Caption
 * @property {string} title The network and the device.
 * @property {string} heading The heading of the chart's section, if it has one.
 * @property {string} subtitle Whether the figures were recorded or measured, when, and with what settings.
 * @property {string} verdict The view's headline, if it has one.
 * @property {string} fileStem Begins the name of the picture's file.
 * @property {string[]} caveats
 */

// An error note gives the run's status, which `data-caveats` already holds.
const CAVEAT_SELECTOR = "p.lw-note:not(.lw-error), .lw-note > p, [data-caveat]";

/**
 * @param {HTMLElement} chart A widget's element.
 * @returns {Caption}
 */
export function readCaption(chart) {
  const origin = findOrigin(chart);
  const title = origin?.dataset.subject ?? "";
  const heading = textOf(chart.closest("section")?.querySelector("h2"));
  const originParts = origin?.children.length ? [...origin.children] : [origin];
  const facts = [heading, ...originParts.map(textOf)].filter((text) => !title.includes(text));
  const caveats = [...JSON.parse(origin?.dataset.caveats ?? "[]"), ...notesAbout(chart)];
  return {
    title,
    heading,
    subtitle: joinParts(facts),
    verdict: textOf(chart.closest(".lw")?.querySelector("h1")),
    fileStem: origin?.dataset.fileStem ?? title,
    caveats: [...new Set(caveats)],
  };
}

/**
 * Search ever larger parts of the view, since it may have an origin for each run that it shows.
 * @param {HTMLElement} element
 * @returns {HTMLElement | undefined}
 */
function findOrigin(element) {
  const [origin] = findAll(element, "[data-subject]");
  if (origin || element.matches(".lw") || !element.parentElement) return origin;
  return findOrigin(element.parentElement);
}

/**
 * Return the notes of a chart's view, except for those that belong to another section.
 * @param {HTMLElement} chart
 */
function notesAbout(chart) {
  return findAll(chart.closest(".lw-frame, .lw") ?? chart, CAVEAT_SELECTOR)
    .filter((note) => note.closest("section")?.contains(chart) ?? true)
    .map(textOf);
}

/** @param {Element | null | undefined} element */
function textOf(element) {
  return element?.textContent?.trim() ?? "";
}
