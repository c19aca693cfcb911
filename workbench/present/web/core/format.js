/** @file Formatting numbers and names. */

// `toLocaleString` would build one of these at every call, which is slow.
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** @param {number} us */
export function formatDuration(us) {
  if (Math.abs(us) >= 1e6) return `${threeDigits(us / 1e6)} s`;
  return Math.abs(us) >= 1000 ? `${threeDigits(us / 1000)} ms` : `${threeDigits(us)} µs`;
}

/**
 * Format a share as a percentage, with a decimal if it is small.
 * @param {number} share
 */
export function formatShare(share) {
  return `${(100 * share).toFixed(share > 0 && share < 0.095 ? 1 : 0)}%`;
}

/**
 * Format a count such as 25,557,032 as "25.6M".
 * @param {number} count
 */
export function formatCount(count) {
  if (count >= 1e6) return `${threeDigits(count / 1e6)}M`;
  if (count >= 1e3) return `${threeDigits(count / 1e3)}k`;
  return String(count);
}

/** @param {string} text */
export function capitalize(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** @param {string} noun */
export function plural(noun) {
  return noun.endsWith("s") ? `${noun}es` : `${noun}s`;
}

/**
 * Shorten a text to `maxLength` characters, the last of which is then an ellipsis.
 * @param {string} text
 * @param {number} maxLength
 */
export function truncate(text, maxLength) {
  return text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text;
}

/**
 * Join the parts that are not empty.
 * @param {(string | false | null | undefined)[]} parts
 */
export function joinParts(parts, separator = " · ") {
  return parts.filter(Boolean).join(separator);
}

/**
 * Escape a text for a Plotly label, in which HTML tags are markup.
 * @param {string} text
 */
export function escapeForPlotly(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/**
 * Compare names so that "layer2" sorts before "layer10".
 * @param {string} a
 * @param {string} b
 */
export function compareNames(a, b) {
  return a.localeCompare(b, "en", { numeric: true });
}

/** @param {number} value */
function threeDigits(value) {
  return THREE_DIGITS.format(value);
}
