/** @file Small functions on arrays that JavaScript lacks. */

/**
 * Return the last item of an array that is known not to be empty.
 * @template T
 * @param {readonly T[]} items
 */
export function last(items) {
  return items[items.length - 1];
}

/** @param {readonly number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/**
 * Return the largest value, or `floor` if that is larger. `Math.max(...values)` overflows the stack on long arrays.
 * @param {readonly number[]} values
 * @param {number} floor
 */
export function maximum(values, floor) {
  return values.reduce((largest, value) => Math.max(largest, value), floor);
}
