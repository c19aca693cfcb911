/** @file The sortable table of layers. Clicking a row highlights that layer's kernels in the timeline. */

import { maximum } from "../core/arrays.js";
import { button, findAll, html } from "../core/dom.js";
import { capitalize, compareNames, joinParts, plural } from "../core/format.js";
import { Widget } from "../core/widget.js";
import { linkedTimeline } from "../timeline/timeline.js";

/** @typedef {string | number | null} Cell */
/** @typedef {[layer: string, ...cells: Cell[]]} Row One cell for each column. */

/**
 * From `layer_table_payload` in charts/timeline.py.
 * @typedef {object} LayerTablePayload
 * @property {{ name: string, laneNoun: string, overlaps: boolean, rows: Row[] }[]} schedules
 * @property {boolean} predicted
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
/** The layer, its time and its slowdown: the columns that there is room for beside the timeline. */
const MAIN_COLUMNS = [0, TIME_COLUMN, 5];

/**
 * @param {string} laneNoun
 * @param {boolean} isPredicted A prediction knows operations, and not their kernels or launches.
 * @returns {Column[]}
 */
function tableColumns(laneNoun, isPredicted) {
  const count = (/** @type {number} */ value) => value.toLocaleString("en");
  const time = (/** @type {number} */ us) => us.toLocaleString("en", { minimumFractionDigits: 1 });
  const ratio = (/** @type {number} */ value) => `${value.toFixed(2)}×`;
  const work = isPredicted ? "operations" : "kernels";
  const launch = {
    name: "Longest kernel's launch",
    tooltip: "Its grid and block sizes, and the share of the GPU that it can fill",
  };
  return [
    { name: "Layer", tooltip: "The module that launched the kernels" },
    { name: "Output", tooltip: "The shape of the layer's output" },
    { name: capitalize(work), tooltip: `The number of ${work} that the layer launches per step`, formatNumber: count },
    { name: "In serial (µs)", tooltip: "Their total duration under serial", formatNumber: time },
    {
      name: isPredicted ? "Predicted (µs)" : "Time (µs)",
      tooltip: "Their total duration under this schedule",
      formatNumber: time,
    },
    {
      name: "Slowdown",
      tooltip:
        "The duration under this schedule divided by that under serial. Kernels slow down when they share the GPU.",
      formatNumber: ratio,
    },
    { name: "Critical (µs)", tooltip: "The time that the layer adds to the critical path", formatNumber: time },
    { name: capitalize(plural(laneNoun)), tooltip: `The ${plural(laneNoun)} on which the kernels ran` },
    ...(isPredicted ? [] : [launch]),
  ];
}

export class LayerTableWidget extends Widget {
  #schedules;
  #isPredicted;
  #schedule;
  #columns;
  #sortColumn = TIME_COLUMN;
  #ascending = false;
  #filter = "";
  /** @type {string | undefined} */
  #focusedLayer;
  /** @type {string | undefined} The layer of the kernel that is selected in the timeline. */
  #selectedLayer;
  #longestUs = 0;

  #table = html("table", { class: "lw-table lw-rows" });
  #scroller = html("div", { class: "lw-scroll" }, this.#table);
  #rowCount = html("span", { class: "lw-muted lw-row-count" });
  #slowdownNote = html("p", { class: "lw-muted lw-slowdown-note" });
  #printNote = html("p", { class: "lw-muted lw-paper" });

  /**
   * @param {HTMLElement} node
   * @param {LayerTablePayload} payload
   */
  constructor(node, { schedules, predicted }) {
    super(node);
    this.#schedules = schedules;
    this.#isPredicted = predicted;
    this.#schedule = schedules[0];
    this.#columns = tableColumns(this.#schedule.laneNoun, this.#isPredicted);
  }

  /** @override */
  onMount() {
    this.node.append(this.#toolbar(), this.#printNote, this.#slowdownNote, this.#scroller);
    this.channel.on("selection", ({ focus, layer }) => {
      if (focus?.layer === this.#focusedLayer && layer === this.#selectedLayer) return;
      this.#focusedLayer = focus?.layer;
      this.#selectedLayer = layer;
      this.#draw();
      this.#scrollToSelectedLayer();
    });
    this.#draw();
    linkedTimeline(this.channel)?.announceSelection(); // A timeline that mounts later announces it by itself.
  }

  /** Scroll only the table. `scrollIntoView` would also move the page. */
  #scrollToSelectedLayer() {
    const row = this.#table.querySelector("[aria-current]")?.getBoundingClientRect();
    const { top, bottom } = this.#scroller.getBoundingClientRect();
    if (row && (row.top < top + row.height || row.bottom > bottom))
      this.#scroller.scrollTop += row.top - top - 3 * row.height;
  }

  #moreColumnsButton() {
    const toggle = button("All columns", "Show the whole table, below the timeline", () => {
      const showsAll = this.node.classList.toggle("lw-all-columns");
      toggle.ariaPressed = String(showsAll);
      requestAnimationFrame(() => this.node.scrollIntoView({ block: "nearest" }));
    });
    toggle.classList.add("lw-more-columns");
    return toggle;
  }

  #toolbar() {
    const options = this.#schedules.map(({ name }) => html("option", {}, name));
    const scheduleSelect = html("select", {}, options);
    scheduleSelect.addEventListener("change", () => {
      this.#schedule = this.#schedules[scheduleSelect.selectedIndex];
      this.#columns = tableColumns(this.#schedule.laneNoun, this.#isPredicted);
      this.#draw();
    });
    const filterInput = html("input", { type: "search", placeholder: "Filter layers", "aria-label": "Filter layers" });
    filterInput.addEventListener("input", () => {
      this.#filter = filterInput.value.toLowerCase();
      this.#draw();
    });
    const scheduleLabel = html("label", {}, "Layers under ", scheduleSelect);
    return html("div", { class: "lw-toolbar" }, scheduleLabel, filterInput, this.#moreColumnsButton(), this.#rowCount);
  }

  #draw() {
    const rows = this.#schedule.rows
      .filter(([layer]) => layer.toLowerCase().includes(this.#filter))
      .sort((a, b) => (this.#ascending ? this.#compare(a, b) : this.#compare(b, a)));
    const headerCells = this.#columns.map((column, index) => this.#headerCell(column, index));
    this.#longestUs = maximum(
      rows.map((row) => Number(row[TIME_COLUMN])),
      0,
    );
    const focusedIndex = findAll(this.#table, "tbody tr").findIndex((row) => row.matches(":focus"));
    const bodyRows = rows
      .filter(([layer], index) => index < MAX_ROWS || layer === this.#selectedLayer || layer === this.#focusedLayer)
      .map((row) => this.#bodyRow(row));
    this.#table.replaceChildren(html("thead", {}, html("tr", {}, headerCells)), html("tbody", {}, bodyRows));
    bodyRows[focusedIndex]?.focus({ preventScroll: true });
    this.#rowCount.textContent =
      rows.length > MAX_ROWS ? `the first ${MAX_ROWS} of ${rows.length} layers` : `${rows.length} layers`;
    const device = this.#schedule.laneNoun === "stream" ? "GPU" : "CPU";
    const note = `Slowdown: layers take longer while they share the ${device}, yet the step can end sooner.`;
    this.#slowdownNote.textContent = note;
    this.#slowdownNote.hidden = !this.#schedule.overlaps;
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
    const attributes = { class: this.#cellClass(index), "aria-sort": isSorted && direction };
    return html("th", attributes, html("button", { title: tooltip, onclick: sort }, name));
  }

  /** @param {Row} row */
  #bodyRow(row) {
    const [layer] = row;
    const isFocused = layer === this.#focusedLayer;
    const cells = this.#columns.map(({ formatNumber }, index) => {
      const value = row[index];
      const text = formatNumber && typeof value === "number" ? formatNumber(value) : String(value ?? "–");
      if (index === 0) return html("td", { title: text }, html("bdi", {}, text));
      if (index !== TIME_COLUMN) return html("td", { class: this.#cellClass(index) }, text);
      const style = `--share: ${(100 * Number(value)) / (this.#longestUs || 1)}%`;
      return html("td", { class: `${this.#cellClass(index)} lw-share-bar`, style }, text);
    });
    const toggleFocus = () => this.channel.send("focus", isFocused ? null : { layer, name: layer });
    const attributes = {
      tabindex: 0,
      "aria-selected": isFocused,
      "aria-current": layer === this.#selectedLayer,
      onclick: toggleFocus,
      onkeydown: (/** @type {KeyboardEvent} */ { key }) => key === "Enter" && toggleFocus(),
    };
    return html("tr", attributes, cells);
  }

  /** @param {number} column */
  #cellClass(column) {
    const isNumber = Boolean(this.#columns[column].formatNumber);
    return joinParts([isNumber && "lw-number", !MAIN_COLUMNS.includes(column) && "lw-optional-column"], " ");
  }
}
