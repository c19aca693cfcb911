/** @file The sortable table of layers. Clicking a row highlights that layer's kernels in the timeline. */

import { html } from "../core/dom.js";
import { capitalize, compareNames, plural } from "../core/format.js";
import { Widget } from "../core/widget.js";

/** @typedef {string | number | null} Cell */
/** @typedef {[layer: string, ...cells: Cell[]]} Row One cell for each column. */

/**
 * From `layer_table_payload` in charts/timeline.py.
 * @typedef {object} LayerTablePayload
 * @property {{ name: string, laneNoun: string, rows: Row[] }[]} schedules
 */

/**
 * @typedef {object} Column
 * @property {string} name
 * @property {string} tooltip
 * @property {(value: number) => string} [formatNumber] Only a numeric column has this.
 */

const MAX_ROWS = 150;
const MAX_PRINTED_ROWS = 15; // style.css hides the other rows in print.
const TIME_COLUMN = 4;

/**
 * @param {string} laneNoun
 * @returns {Column[]}
 */
function tableColumns(laneNoun) {
  const count = (/** @type {number} */ value) => value.toLocaleString("en");
  const time = (/** @type {number} */ us) => us.toLocaleString("en", { minimumFractionDigits: 1 });
  const ratio = (/** @type {number} */ value) => `${value.toFixed(2)}×`;
  return [
    { name: "Layer", tooltip: "The module that launched the kernels" },
    { name: "Output", tooltip: "The shape of the layer's output" },
    { name: "Kernels", tooltip: "The number of kernels that the layer launches per step", formatNumber: count },
    { name: "In serial (µs)", tooltip: "Their total duration under serial", formatNumber: time },
    { name: "Here (µs)", tooltip: "Their total duration under this schedule", formatNumber: time },
    {
      name: "Slowdown",
      tooltip: "The duration here divided by that under serial. Kernels slow down when they share the GPU.",
      formatNumber: ratio,
    },
    { name: "Critical (µs)", tooltip: "The time that the layer adds to the critical path", formatNumber: time },
    { name: capitalize(plural(laneNoun)), tooltip: `The ${plural(laneNoun)} on which the kernels ran` },
    { name: "Longest kernel's launch", tooltip: "Its grid and block sizes, and the share of the GPU that it can fill" },
  ];
}

export class LayerTableWidget extends Widget {
  #schedules;
  #schedule;
  #columns;
  #sortColumn = TIME_COLUMN;
  #ascending = false;
  #filter = "";
  /** @type {string | undefined} */
  #focusedLayer;

  #table = html("table", { class: "lw-table lw-rows" });
  #rowCount = html("span", { class: "lw-muted" });
  #printNote = html("p", { class: "lw-muted lw-paper" });

  /**
   * @param {HTMLElement} node
   * @param {LayerTablePayload} payload
   */
  constructor(node, { schedules }) {
    super(node);
    this.#schedules = schedules;
    this.#schedule = schedules[0];
    this.#columns = tableColumns(this.#schedule.laneNoun);
  }

  /** @override */
  onMount() {
    this.node.append(this.#toolbar(), this.#printNote, html("div", { class: "lw-scroll" }, this.#table));
    this.channel.on("focus", (focus) => {
      this.#focusedLayer = focus?.layer;
      this.#draw();
    });
    this.#draw();
  }

  #toolbar() {
    const options = this.#schedules.map(({ name }) => html("option", {}, name));
    const scheduleSelect = html("select", {}, options);
    scheduleSelect.addEventListener("change", () => {
      this.#schedule = this.#schedules[scheduleSelect.selectedIndex];
      this.#columns = tableColumns(this.#schedule.laneNoun);
      this.#draw();
    });
    const filterInput = html("input", { type: "search", placeholder: "Filter layers", "aria-label": "Filter layers" });
    filterInput.addEventListener("input", () => {
      this.#filter = filterInput.value.toLowerCase();
      this.#draw();
    });
    const scheduleLabel = html("label", {}, "Schedule ", scheduleSelect);
    return html("div", { class: "lw-toolbar" }, scheduleLabel, filterInput, this.#rowCount);
  }

  #draw() {
    const rows = this.#schedule.rows
      .filter(([layer]) => layer.toLowerCase().includes(this.#filter))
      .sort((a, b) => (this.#ascending ? this.#compare(a, b) : this.#compare(b, a)));
    const headerCells = this.#columns.map((column, index) => this.#headerCell(column, index));
    const bodyRows = rows.slice(0, MAX_ROWS).map((row) => this.#bodyRow(row));
    this.#table.replaceChildren(html("thead", {}, html("tr", {}, headerCells)), html("tbody", {}, bodyRows));
    this.#rowCount.textContent =
      rows.length > MAX_ROWS ? `the first ${MAX_ROWS} of ${rows.length} layers` : `${rows.length} layers`;
    this.#printNote.textContent = this.#describePrintedRows(Math.min(rows.length, MAX_PRINTED_ROWS));
  }

  /**
   * @param {Row} rowA
   * @param {Row} rowB
   */
  #compare(rowA, rowB) {
    const a = rowA[this.#sortColumn];
    const b = rowB[this.#sortColumn];
    if (this.#columns[this.#sortColumn].formatNumber) return Number(a ?? -1) - Number(b ?? -1);
    return compareNames(String(a), String(b));
  }

  /** @param {number} printedCount */
  #describePrintedRows(printedCount) {
    const total = this.#schedule.rows.length;
    const order = `Under ${this.#schedule.name}, ordered by ${this.#columns[this.#sortColumn].name}`;
    const more = "The HTML report also gives each layer's launch";
    if (printedCount === total) return `${order}: all ${total} layers. ${more}.`;
    return `${order}: the first ${printedCount} of ${total} layers. ${more}, and the other layers.`;
  }

  /**
   * @param {Column} column
   * @param {number} index
   */
  #headerCell({ name, tooltip, formatNumber }, index) {
    const isSorted = index === this.#sortColumn;
    const sort = () => {
      this.#ascending = isSorted ? !this.#ascending : !formatNumber; // Numbers start with the largest.
      this.#sortColumn = index;
      this.#draw();
    };
    const direction = this.#ascending ? "ascending" : "descending";
    const attributes = { class: formatNumber && "lw-number", "aria-sort": isSorted && direction };
    return html("th", attributes, html("button", { title: tooltip, onclick: sort }, name));
  }

  /** @param {Row} row */
  #bodyRow(row) {
    const [layer] = row;
    const isFocused = layer === this.#focusedLayer;
    const cells = row.map((value, index) => {
      const { formatNumber } = this.#columns[index];
      const text = formatNumber && typeof value === "number" ? formatNumber(value) : String(value ?? "–");
      return html("td", { class: formatNumber && "lw-number" }, text);
    });
    const toggleFocus = () => this.channel.send("focus", isFocused ? null : { layer, name: layer });
    return html("tr", { "aria-selected": isFocused, onclick: toggleFocus }, cells);
  }
}
