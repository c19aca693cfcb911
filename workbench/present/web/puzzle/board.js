/**
 * @file The board of "Schedule it yourself".
 *
 * The board only edits the plan. The server adds the waits, finds races and deadlocks, and predicts the step time.
 * Each move goes to the server twice: first to a plain HTTP route, which answers quickly, and then to the Streamlit
 * page, which needs it for its URL and for "Run it", and gives the same answer later.
 */

/** @import { Evaluation, Move, Plan, PuzzleState } from "./payload.js" */
import { button, html } from "../core/dom.js";
import { legendKey } from "../core/legend.js";
import { mountWidget, widgetAt } from "../core/mounting.js";
import { Widget } from "../core/widget.js";
import { dependencyChart } from "./dependency_chart.js";
import { inspectorContents } from "./inspector.js";
import { KIND_COLOURS } from "./labels.js";
import { LaneEditor } from "./lanes.js";
import { formatPlan, lanesAfterMove, waitsAfterToggle } from "./plan.js";
import { PredictionChart } from "./prediction_chart.js";
import { scoreCards } from "./score.js";

/**
 * Show an evaluation on the board in `parent`, creating the board the first time.
 * @param {HTMLElement} parent
 * @param {Evaluation} evaluation
 * @param {(move: Move) => void} sendToPage
 */
export function showBoard(parent, evaluation, sendToPage) {
  const board = widgetAt(parent.querySelector(":scope > .lw-board"), PuzzleBoard);
  if (board) {
    board.update(evaluation, sendToPage);
  } else {
    const node = parent.appendChild(html("div", { class: "lw lw-board" }));
    mountWidget(new PuzzleBoard(node, evaluation, sendToPage));
  }
}

export class PuzzleBoard extends Widget {
  /** @type {number | null} The selected operation. */
  selected = null;

  #evaluation;
  #sendToPage;
  #latestMoveId = 0;
  /** @type {Plan[]} */
  #undoStack = [];

  #lanes;
  #score = html("div", { class: "lw-cards" });
  #dependencies = html("div", { class: "lw-drawing", onclick: (event) => this.#onChartClicked(event.target) });
  #prediction = html("div", { class: "lw-drawing", onclick: (event) => this.#onChartClicked(event.target) });
  #inspector = html("div", { class: "lw-inspector" });
  #verdict = html("div", { class: "lw-verdict", role: "status" });
  #undoButton = button("Undo", "Take back the last change", () => this.#undo());
  #ownWaitsCheckbox = html("input", {
    type: "checkbox",
    onchange: (event) => this.#edit({ ownWaits: event.target.checked, waits: [] }),
  });

  /**
   * @param {HTMLElement} node
   * @param {Evaluation} evaluation
   * @param {(move: Move) => void} sendToPage
   */
  constructor(node, evaluation, sendToPage) {
    super(node);
    this.#evaluation = evaluation;
    this.#sendToPage = sendToPage;
    this.puzzle = evaluation.puzzle;
    /** The plan on the board. After a move, it is ahead of the evaluation until the server answers. */
    this.plan = evaluation.plan;
    this.#lanes = new LaneEditor(this);
  }

  /** @override */
  onMount() {
    const { task, origin } = this.puzzle;
    this.node.append(
      html("p", { class: "lw-origin" }, `${task} `, html("span", { class: "lw-badge" }, origin)),
      this.#score,
      html("div", { class: "lw-dependencies" }, dependencyLegend(), this.#dependencies),
      this.#toolbar(),
      this.#lanes.element,
      this.#inspector,
      this.#prediction,
      this.#verdict,
    );
    this.#drawEvaluation();
  }

  /** @override */
  onResize() {
    this.#drawCharts();
  }

  /**
   * Take what a rerun of the Streamlit page has sent.
   * @param {Evaluation} evaluation
   * @param {(move: Move) => void} sendToPage
   */
  update(evaluation, sendToPage) {
    this.#sendToPage = sendToPage;
    this.#receive(evaluation);
  }

  /** @param {number} operation */
  select(operation) {
    this.selected = operation;
    this.#drawInspector();
    this.#markOperations();
  }

  /**
   * Move an operation, unless there is no such lane or it is already there.
   * @param {number} operation
   * @param {{ lane: number, position?: number }} destination
   */
  move(operation, destination) {
    if (!this.plan.lanes[destination.lane]) return;
    const lanes = lanesAfterMove(this.plan, operation, destination);
    if (JSON.stringify(lanes) !== JSON.stringify(this.plan.lanes)) this.#edit({ lanes });
  }

  /**
   * @param {number} operation
   * @param {number} awaited
   */
  toggleWait(operation, awaited) {
    this.#edit({ waits: waitsAfterToggle(this.plan, operation, awaited) });
  }

  focusWaitMenu() {
    this.#inspector.querySelector("select")?.focus();
  }

  #toolbar() {
    const { start, planners, hint, objection, impossible } = this.puzzle;
    const waitsTooltip = "Otherwise, every wait that your plan needs is added for you";
    const historyButtons = [
      this.#undoButton,
      button("Start over", "Put everything back on one stream", () => this.#edit(start)),
    ];
    const helpButtons = [
      button("Hint", "Show a hint", () => this.#showVerdict([hint], "open")),
      button("It cannot be done", "Claim that no plan beats the time", () =>
        this.#showVerdict([objection], impossible ? "solved" : "open"),
      ),
      button("The planner's plan", "Put the planner's own plan on the board", () => this.#edit(planners)),
    ];
    return html(
      "div",
      { class: "lw-toolbar" },
      html("label", { title: waitsTooltip }, this.#ownWaitsCheckbox, " I place the waits myself"),
      html("span", { class: "lw-spacer" }),
      html("span", { class: "lw-group" }, historyButtons),
      html("span", { class: "lw-group" }, helpButtons),
    );
  }

  /** @param {Partial<Plan>} changes */
  #edit(changes) {
    this.#undoStack.push(this.plan);
    this.#submit({ ...this.plan, ...changes });
  }

  #undo() {
    const previous = this.#undoStack.pop();
    if (previous) this.#submit(previous);
  }

  /**
   * Show a new plan at once, and have the server evaluate it.
   * @param {Plan} plan
   */
  async #submit(plan) {
    this.plan = plan;
    // An id from the clock stays above those that an earlier board sent to the same Streamlit session.
    this.#latestMoveId = Math.max(Date.now(), this.#latestMoveId + 1);
    const move = { plan: formatPlan(plan), ownWaits: plan.ownWaits, moveId: this.#latestMoveId };
    this.node.ariaBusy = "true";
    this.#drawPlan();

    const query = new URLSearchParams({ puzzle: this.puzzle.name, plan: move.plan, own: String(move.ownWaits) });
    const response = await fetch(`lanework/puzzle?${query}`).catch(() => null); // If it fails, the page still answers.
    if (response?.ok) this.#receive({ ...(await response.json()), moveId: move.moveId });
    await nextPaint();
    if (move.moveId === this.#latestMoveId) this.#sendToPage(move);
  }

  /** @param {Evaluation} evaluation */
  #receive(evaluation) {
    const isStale = evaluation.moveId < this.#latestMoveId;
    if (isStale || JSON.stringify(evaluation) === JSON.stringify(this.#evaluation)) return;
    this.#evaluation = evaluation;
    this.plan = evaluation.plan;
    this.#drawEvaluation();
  }

  #drawEvaluation() {
    this.#drawPlan();
    this.#score.replaceChildren(...scoreCards(this.#evaluation));
    this.#showVerdict(this.#evaluation.messages, this.#evaluation.state);
    this.#drawCharts();
    this.node.ariaBusy = "false";
  }

  #drawPlan() {
    this.#ownWaitsCheckbox.checked = this.plan.ownWaits;
    this.#undoButton.disabled = this.#undoStack.length === 0;
    this.#lanes.draw();
    this.#drawInspector();
  }

  #drawInspector() {
    const hadFocus = this.#inspector.contains(document.activeElement);
    this.#inspector.replaceChildren(...inspectorContents(this));
    if (hadFocus && this.selected !== null) this.#lanes.chips[this.selected].focus();
  }

  #drawCharts() {
    const width = this.node.clientWidth;
    this.#dependencies.replaceChildren(dependencyChart(this.puzzle.operations, width));
    this.#prediction.replaceChildren(new PredictionChart(this.#evaluation, width).draw());
    this.#markOperations();
  }

  /**
   * @param {string[]} messages
   * @param {PuzzleState} state
   */
  #showVerdict(messages, state) {
    this.#verdict.dataset.state = state;
    this.#verdict.replaceChildren(...messages.map((text) => html("p", {}, text)));
  }

  /** In the lanes and in both charts, mark the selected operation, its dependencies, and those in a race or deadlock. */
  #markOperations() {
    const dependencies = this.selected === null ? [] : this.puzzle.operations[this.selected].after;
    for (const element of this.node.querySelectorAll("[data-operation]")) {
      const operation = Number(element.getAttribute("data-operation"));
      element.classList.toggle("lw-selected", operation === this.selected);
      element.classList.toggle("lw-needed", dependencies.includes(operation));
      element.classList.toggle("lw-faulty", this.#evaluation.faulty.includes(operation));
    }
  }

  /** @param {Element} target */
  #onChartClicked(target) {
    const shape = target.closest("[data-operation]");
    if (shape) this.#lanes.chips[Number(shape.getAttribute("data-operation"))].focus();
  }
}

function dependencyLegend() {
  const thickLine = html("i", { style: "height:2px;vertical-align:middle;background:currentColor" });
  return html(
    "div",
    { class: "lw-legend" },
    html("b", {}, "Dependencies between the operations"),
    [...KIND_COLOURS].map(([name, colour]) => legendKey({ name, colour })),
    html("span", { class: "lw-key" }, thickLine, "critical path"),
  );
}

/** Resolve once the browser has painted the next frame. */
function nextPaint() {
  return new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}
