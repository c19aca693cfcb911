/** @file The box that describes the selected kernel, gap or range. */

/** @import { TimeRange } from "../core/channel.js" */
/** @import { Child } from "../core/dom.js" */
/** @import { Kernel, Panel } from "./panel.js" */
/** @import { Link } from "./relations.js" */
/** @import { Selected, SelectedGap, SelectedKernel, SelectedRange } from "./selection.js" */
/** @import { TimelineWidget } from "./timeline.js" */
/** @import { Twin } from "./twins.js" */
import { sum } from "../core/arrays.js";
import { button, html } from "../core/dom.js";
import { capitalize, formatDuration, formatShare, joinParts, plural, truncate } from "../core/format.js";
import { nameOf } from "./gaps.js";
import { summariseRange, totalsByName } from "./range_summary.js";
import { enclosingOperators } from "./relations.js";

/** @typedef {Record<string, Child | Child[]>} Facts The text of each, by name. One that does not apply has none. */

const MAX_KERNEL_NAME_LENGTH = 110;
const MAX_LINKS_LISTED = 3;
const MAX_TOTALS_LISTED = 100;

export class DetailsBox {
  element = html("div", { class: "lw-details", hidden: true });
  #timeline;

  /** @param {TimelineWidget} timeline */
  constructor(timeline) {
    this.#timeline = timeline;
  }

  /** @param {Selected | null} selected */
  show(selected) {
    this.element.hidden = !selected;
    switch (selected?.kind) {
      case "kernel":
        return this.#showKernel(selected);
      case "gap":
        return this.#showGap(selected);
      case "range":
        return this.#showRange(selected);
    }
  }

  /**
   * @param {Child[]} title
   * @param {...Child} body
   */
  #fill(title, ...body) {
    const timeline = this.#timeline;
    const buttons = html(
      "span",
      { class: "lw-group" },
      button("Zoom to it", "Fill the view with the selection (F)", () => timeline.zoomToSelection()),
      html("button", { title: "Close (Esc)", "aria-label": "Close", onclick: () => timeline.clearSelection() }, "×"),
    );
    const header = html("header", {}, html("b", {}, title), buttons);
    this.element.replaceChildren(header, html("div", { class: "lw-details-body" }, body));
  }

  /** @param {SelectedKernel} selected */
  #showKernel({ panel, kernel, links, twins }) {
    const facts = this.#kernelFacts(kernel);
    for (const twin of twins) facts[`Twin in ${twin.panel.fullTitle}`] = this.#describeTwin(twin, kernel);
    const evidence = {
      ...(panel.isHost ? this.#hostRelations(kernel, links) : this.#relations(kernel, links)),
      Shapes: kernel.operation?.shapes,
      Launch: kernel.launch,
      Kernel:
        kernel.name !== kernel.shortName &&
        html("span", { title: kernel.name }, truncate(kernel.name, MAX_KERNEL_NAME_LENGTH)),
    };
    this.#fill([`${panel.title}: ${kernel.shortName}`], factList(facts), factList(evidence));
  }

  /**
   * @param {Kernel} kernel
   * @returns {Facts}
   */
  #kernelFacts(kernel) {
    const { panel, operation, durationUs, serialUs } = kernel;
    const position = `from ${formatDuration(kernel.startUs)} on ${panel.laneLabel(kernel.track)}`;
    const fragment = panel.hasFragments && panel.fragmentLabel(kernel);
    return {
      [this.#timeline.layerTitle]: joinParts([kernel.layer, kernel.phase, fragment]),
      Operation: operation && joinParts([operation.name, operation.isCritical && "on the critical path"], ", "),
      [panel.isPredicted ? "Predicted" : "Measured"]: `${formatDuration(durationUs)}, ${position}`,
      Slowdown: serialUs
        ? `${(durationUs / serialUs).toFixed(2)}× the ${formatDuration(serialUs)} that it takes when run serially`
        : null,
    };
  }

  /**
   * @param {Kernel} kernel
   * @param {Link[]} links
   * @returns {Facts}
   */
  #relations({ panel, operation, launchedBy, startUs }, links) {
    const sources = (/** @type {Link["kind"]} */ kind) =>
      this.#kernelList(links.filter((link) => link.kind === kind).map(({ from }) => from));
    return {
      [panel.isTrace ? "Probably waited for" : `Waits for another ${panel.laneNoun}`]:
        sources("wait") ?? (operation && "no"),
      "Needs, with no extra wait": sources("dependency"),
      "Launched by": launchedBy && [
        this.#kernelLink(launchedBy),
        `, ${formatDuration(Math.max(startUs - launchedBy.startUs, 0))} before it started`,
      ],
    };
  }

  /**
   * @param {Kernel} bar
   * @param {Link[]} links
   * @returns {Facts}
   */
  #hostRelations(bar, links) {
    const kernels = links.map(({ to }) => to);
    return {
      Inside: this.#kernelList(enclosingOperators(bar).reverse()),
      Launched: this.#kernelList(kernels),
      "GPU time": kernels.length > 0 && formatDuration(sum(kernels.map(({ durationUs }) => durationUs))),
    };
  }

  /**
   * @param {Twin} twin
   * @param {Kernel} kernel
   */
  #describeTwin({ kernels, match, panel }, kernel) {
    if (kernels.length === 0) return "none: that schedule fuses this work into another layer's, or does without it";
    const [first] = kernels;
    const time = formatDuration(sum(kernels.map(({ durationUs }) => durationUs)));
    const amount = kernels.length > 1 ? `${time} in ${kernels.length} ${plural(panel.barNoun)}` : time;
    const position = `, from ${formatDuration(first.startUs)} on ${panel.laneLabel(first.lane)}`;
    const caveat = { kernel: "", operation: " (the whole operation)", layer: ` (the layer's ${kernel.phase} work)` };
    return [this.#kernelLink(first, amount), position + caveat[match]];
  }

  /** @param {SelectedGap} selected */
  #showGap({ panel, gap, reason }) {
    const { startUs, endUs, previous, next } = gap;
    const idle = `${panel.laneLabel(gap.lane)} was idle for ${formatDuration(endUs - startUs)}`;
    const neighbours = {
      "Waited for": reason.source && this.#kernelLink(reason.source),
      Previous: previous && this.#kernelLink(previous, nameOf(previous)),
      Next: next && this.#kernelLink(next, nameOf(next)),
    };
    this.#fill(
      [`${panel.fullTitle}: ${idle}`],
      factList({ Cause: reason.cause, Why: reason.evidence }),
      factList(neighbours),
    );
  }

  /** @param {SelectedRange} selected */
  #showRange({ panel, range }) {
    const [fromUs, toUs] = range;
    const { kernels, busyUs, overlapUs } = summariseRange(panel, range);
    const lengthUs = toUs - fromUs;
    const twoAtOnce = panel.isHost ? "two or more threads busy" : "two or more at once";
    const facts = {
      Length: `${formatDuration(lengthUs)}, from ${formatDuration(fromUs)}`,
      Busy: `${formatDuration(busyUs)}, ${formatShare(busyUs / lengthUs)} of the range`,
      Idle: formatDuration(Math.max(Number((lengthUs - busyUs).toFixed(3)), 0)),
      Overlap: overlapUs
        ? `${formatDuration(overlapUs)} with ${twoAtOnce}, ${formatShare(overlapUs / busyUs)} of the busy time`
        : "none",
      [capitalize(plural(panel.barNoun))]: kernels.length.toLocaleString("en"),
    };
    const title = [`${formatDuration(lengthUs)} of `, this.#panelMenu(panel, range)];
    this.#fill(title, factList(facts), kernels.length > 0 && this.#totalsTable(panel, totalsByName(kernels, range)));
  }

  /**
   * Return a menu that measures the same range in another panel, or just the title if there is no other.
   * @param {Panel} current
   * @param {TimeRange} range
   */
  #panelMenu(current, range) {
    const { panels } = this.#timeline;
    if (panels.length === 1) return current.fullTitle;
    const options = panels.map((panel) => html("option", { selected: panel === current }, panel.fullTitle));
    const menu = html("select", { "aria-label": "The timeline to measure" }, options);
    menu.addEventListener("change", () => this.#timeline.select(panels[menu.selectedIndex], { range }));
    return menu;
  }

  /**
   * @param {Panel} panel
   * @param {ReturnType<typeof totalsByName>} totals
   */
  #totalsTable(panel, totals) {
    const allUs = sum(totals.map(({ totalUs }) => totalUs));
    /** @type {(tag: "th" | "td", name: Child, numbers: string[]) => HTMLElement} */
    const row = (tag, name, numbers) => {
      // Nested operators include each other's time, so on the host their shares would mean nothing.
      const cells = (panel.isHost ? numbers.slice(0, -1) : numbers).map((text) =>
        html(tag, { class: "lw-number" }, text),
      );
      return html("tr", {}, html(tag, {}, name), cells);
    };
    const rows = totals.slice(0, MAX_TOTALS_LISTED).map(({ name, calls, totalUs, longest }) => {
      const numbers = [calls.toLocaleString("en"), formatDuration(totalUs), formatShare(totalUs / (allUs || 1))];
      return row("td", this.#kernelLink(longest, name), numbers);
    });
    if (totals.length > rows.length) rows.push(row("td", `and ${totals.length - rows.length} more`, []));
    const header = html("thead", {}, row("th", capitalize(panel.barNoun), ["Calls", "Total", "Share"]));
    return html("div", { class: "lw-scroll" }, html("table", { class: "lw-table" }, header, html("tbody", {}, rows)));
  }

  /**
   * Return links to the first few kernels, or null if there are none.
   * @param {Kernel[]} kernels
   */
  #kernelList(kernels) {
    if (kernels.length === 0) return null;
    /** @type {Child[]} */
    const parts = kernels
      .slice(0, MAX_LINKS_LISTED)
      .flatMap((kernel, index) => [index > 0 && "; ", this.#kernelLink(kernel)]);
    if (kernels.length > MAX_LINKS_LISTED) parts.push(` and ${kernels.length - MAX_LINKS_LISTED} more`);
    return parts;
  }

  /**
   * Return a link that selects a kernel and brings it into view.
   * @param {Kernel} kernel
   */
  #kernelLink(kernel, text = `${nameOf(kernel)} (${kernel.panel.laneLabel(kernel.track)})`) {
    const onclick = (/** @type {Event} */ event) => {
      event.preventDefault();
      this.#timeline.goToKernel(kernel);
    };
    return html("a", { href: "#", onclick }, text);
  }
}

/** @param {Facts} facts */
function factList(facts) {
  const entries = Object.entries(facts).filter(([, text]) => text);
  const items = entries.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]);
  return items.length > 0 && html("dl", {}, items);
}
