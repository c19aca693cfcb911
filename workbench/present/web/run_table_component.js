/** @file The Streamlit component of the Runs page. Sorting and searching stay in the browser; ticks go to Python. */

import { find, findAll } from "./core/dom.js";

/** @type {WeakMap<HTMLElement, RunTable>} */
const tables = new WeakMap();
const textOrder = new Intl.Collator("en", { numeric: true });

/** @param {StreamlitComponent} component */
export default function showRunTable(component) {
  const table = tables.get(component.parentElement) ?? new RunTable(component);
  tables.set(component.parentElement, table);
  table.update(component);
}

class RunTable {
  #component;
  #view = document.createElement("div");
  #html = "";
  /** @type {HTMLTableRowElement[]} In the server's order. */
  #rows = [];
  /** @type {Set<string>} The runs' ids. */
  #ticked = new Set();
  /** @type {{ column: number, isNumeric: boolean, isAscending: boolean } | null} */
  #sort = null;

  /** @param {StreamlitComponent} component */
  constructor(component) {
    this.#component = component;
    this.#view.className = "lw";
    this.#view.innerHTML = component.data;
    component.parentElement.append(this.#view);
    this.#searchBox.addEventListener("input", () => this.#filter());
    this.#view.addEventListener("click", ({ target }) => target instanceof HTMLElement && this.#onClick(target));
  }

  /**
   * Show the server's latest rows. The search, the order and the ticks stay as they are.
   * @param {StreamlitComponent} component
   */
  update(component) {
    this.#component = component;
    if (component.data === this.#html) return;
    this.#html = component.data;
    const latest = new DOMParser().parseFromString(component.data, "text/html");
    this.#rows = /** @type {HTMLTableRowElement[]} */ (findAll(latest, "tbody tr"));
    this.#arrange();
    this.#filter();
  }

  get #searchBox() {
    return /** @type {HTMLInputElement} */ (find(this.#view, "input[type=search]"));
  }

  get #tickAllBox() {
    return /** @type {HTMLInputElement} */ (find(this.#view, "thead input"));
  }

  get #tickableRowsShown() {
    return this.#rows.filter((row) => !row.hidden && row.querySelector("input"));
  }

  /** @param {HTMLElement} target */
  #onClick(target) {
    const row = target.closest("tr");
    if (target.dataset.sortAs) {
      this.#sortBy(/** @type {HTMLTableCellElement} */ (target.parentElement), target.dataset.sortAs === "number");
    } else if (target.dataset.verb) {
      this.#component.setTriggerValue("action", [target.dataset.verb, row?.dataset.run]);
    } else if (target === this.#tickAllBox) {
      this.#tick(this.#tickableRowsShown, this.#tickAllBox.checked);
    } else if (row?.dataset.run && row.querySelector("input")) {
      this.#tick([row], !this.#ticked.has(row.dataset.run));
    }
  }

  /**
   * @param {HTMLTableRowElement[]} rows
   * @param {boolean} isTicked
   */
  #tick(rows, isTicked) {
    for (const row of rows) {
      if (isTicked) {
        this.#ticked.add(idOf(row));
      } else {
        this.#ticked.delete(idOf(row));
      }
    }
    this.#showTicks();
    this.#component.setStateValue("ticked", [...this.#ticked]);
  }

  #showTicks() {
    for (const row of this.#rows) {
      const box = row.querySelector("input");
      if (box) box.checked = this.#ticked.has(idOf(row));
    }
    const shown = this.#tickableRowsShown;
    const tickedCount = shown.filter((row) => this.#ticked.has(idOf(row))).length;
    this.#tickAllBox.checked = tickedCount > 0; // So that a click clears a partial choice.
    this.#tickAllBox.indeterminate = tickedCount > 0 && tickedCount < shown.length;
  }

  /**
   * Sort by a column, or reverse its order. Numbers start with the largest.
   * @param {HTMLTableCellElement} heading
   * @param {boolean} isNumeric
   */
  #sortBy(heading, isNumeric) {
    const column = heading.cellIndex;
    const isAscending = this.#sort?.column === column ? !this.#sort.isAscending : !isNumeric;
    this.#sort = { column, isNumeric, isAscending };
    for (const other of findAll(this.#view, "th")) other.ariaSort = null;
    heading.ariaSort = isAscending ? "ascending" : "descending";
    this.#arrange();
  }

  /** Put the rows in order. Those with nothing in the sorted column come last. */
  #arrange() {
    let rows = this.#rows;
    if (this.#sort) {
      const { column, isNumeric, isAscending } = this.#sort;
      rows = rows.toSorted((one, other) => {
        const [first, second] = [one, other].map((row) => row.cells[column].dataset.sort);
        if (!first || !second) return Number(!first) - Number(!second);
        const order = isNumeric ? Number(first) - Number(second) : textOrder.compare(first, second);
        return isAscending ? order : -order;
      });
    }
    find(this.#view, "tbody").replaceChildren(...rows);
  }

  /** Show the rows that have every word of the search. */
  #filter() {
    const words = this.#searchBox.value.toLowerCase().match(/\S+/g) ?? [];
    for (const row of this.#rows) {
      const cells = findAll(row, "[data-sort]");
      const text = cells.map((cell) => cell.textContent?.toLowerCase()).join(" ");
      row.hidden = !words.every((word) => text.includes(word));
    }
    const total = this.#rows.length;
    const shown = this.#rows.filter((row) => !row.hidden).length;
    find(this.#view, "[role=status]").textContent = shown === total ? `${total} runs` : `${shown} of ${total} runs`;
    this.#showTicks();
  }
}

/** @param {HTMLTableRowElement} row */
function idOf(row) {
  return row.dataset.run ?? "";
}
