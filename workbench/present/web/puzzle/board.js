/**
 * @file The board of "Schedule it yourself".
 *
 * The board only edits the plan. The server adds the waits, finds races and deadlocks, and predicts the step time.
 * Each move goes to the server twice: first to a plain HTTP route, which answers quickly, and then to the Streamlit
 * page, which needs it for its URL and for "Run it", and gives the same answer later.
 */

/** @import { BoardView, Evaluation, Move, Plan, Progress, PuzzleState } from "./payload.js" */
import { button, html } from "../core/dom.js";
import { legendKey } from "../core/legend.js";
import { mountWidget, widgetAt } from "../core/mounting.js";
import { textScale } from "../core/theme.js";
import { Widget } from "../core/widget.js";
import { copyLink } from "./copy_link.js";
import { dependencyChart } from "./dependency_chart.js";
import { inspectorContents } from "./inspector.js";
import { KIND_COLOURS } from "./labels.js";
import { LaneEditor } from "./lanes.js";
import { formatPlan, lanesAfterMove, waitsAfterToggle } from "./plan.js";
import { PredictionChart } from "./prediction_chart.js";
import { scoreCards } from "./score.js";
import { OperationSelection } from "./selection.js";

/**
 * Show a view on the board in `parent`, creating the board the first time.
 * @param {HTMLElement} parent
 * @param {BoardView} view
 * @param {(move: Move) => void} sendToPage
 */
export function showBoard(parent, view, sendToPage) {
  const board = widgetAt(parent.querySelector(":scope > .lw-board"), PuzzleBoard);
  if (board) {
    board.update(view, sendToPage);
  } else {
    const node = parent.appendChild(html("div", { class: view.large ? "lw lw-board lw-large" : "lw lw-board" }));
    mountWidget(new PuzzleBoard(node, view, sendToPage));
  }
}

export class PuzzleBoard extends Widget {
  selection = new OperationSelection();

  #evaluation;
  #progress;
  /** Whether the user has changed the plan. One that only came with a link is not their solution. */
  #hasEdited = false;
  /** What the inspector shows. It is redrawn only when this changes, or a wait that is being typed would be lost. */
  #inspected = "";
  /** Measuring forces a layout, so a move reuses this. */
  #chartSize = { scale: 1, width: 0 };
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
  #hints = html("div", { class: "lw-hints", "aria-live": "polite" });
  #link = html("div", { class: "lw-link" });
  #hintButton = button("Hint", "Show the next hint", () => this.#nextHint());
  #severalCheckbox = html("input", { type: "checkbox" });
  #undoButton = button("Undo", "Take back the last change", () => this.#undo());
  #ownWaitsCheckbox = html("input", {
    type: "checkbox",
    onchange: (event) => this.#edit({ ownWaits: event.target.checked, waits: [] }),
  });

  /**
   * @param {HTMLElement} node
   * @param {BoardView} view
   * @param {(move: Move) => void} sendToPage
   */
  constructor(node, { evaluation, progress }, sendToPage) {
    super(node);
    this.#progress = progress;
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
      this.#toolbar(),
      this.#link,
      this.#hints,
      html("div", { class: "lw-dependencies" }, dependencyLegend(), this.#dependencies),
      this.#lanes.element,
      this.#inspector,
      this.#prediction,
      this.#verdict,
    );
    this.#measure();
    this.#drawDependencies();
    this.#drawPlan();
    this.#drawEvaluation();
  }

  /** @override */
  onResize() {
    this.#drawCharts();
  }

  /**
   * Take what a rerun of the Streamlit page has sent.
   * @param {BoardView} view
   * @param {(move: Move) => void} sendToPage
   */
  update({ evaluation, large }, sendToPage) {
    this.#sendToPage = sendToPage;
    if (large !== this.node.classList.contains("lw-large")) {
      this.node.classList.toggle("lw-large", large);
      this.#drawCharts();
    }
    const { solution } = this.#progress;
    this.#receive(evaluation);
    if (this.#progress.solution !== solution) this.#submit(this.plan); // The quick route has not answered.
  }

  /** Whether a plain click adds to the selection, as a touch screen has no Ctrl key. */
  get selectsSeveral() {
    return this.#severalCheckbox.checked;
  }

  /** @param {number} operation */
  select(operation) {
    this.selection.current = operation;
    this.#drawInspector();
    this.#markOperations();
  }

  /** @param {number} operation */
  selectOnly(operation) {
    this.selection.clearGroup();
    this.select(operation);
  }

  /** @param {number} operation */
  toggleSelected(operation) {
    this.selection.toggle(operation);
    this.select(operation);
  }

  /** @param {number} operation */
  focusOperation(operation) {
    this.select(operation);
    this.#lanes.chips[operation].focus();
  }

  /**
   * Move an operation and those that are selected with it, unless there is no such lane or they are already there.
   * @param {number} operation
   * @param {{ lane: number, position?: number }} destination
   */
  move(operation, destination) {
    if (!this.plan.lanes[destination.lane]) return;
    const lanes = lanesAfterMove(this.plan, this.selection.movingWith(operation), destination);
    if (JSON.stringify(lanes) !== JSON.stringify(this.plan.lanes)) this.#edit({ lanes });
  }

  /**
   * @param {number} operation
   * @param {number} awaited
   */
  toggleWait(operation, awaited) {
    this.#edit({ waits: waitsAfterToggle(this.plan, operation, awaited) });
  }

  /** @param {number} operation */
  focusWaitMenu(operation) {
    this.selectOnly(operation);
    if (this.plan.ownWaits) {
      this.#inspector.querySelector("select")?.focus();
    } else {
      this.#ownWaitsCheckbox.focus(); // The keys that follow W must not move the operation.
      this.#showVerdict(['The waits are added for you. To add one yourself, tick "I place the waits myself".'], "open");
    }
  }

  #toolbar() {
    const waitsTooltip = "Otherwise, every wait that your plan needs is added for you";
    const severalTooltip = "Each click adds an operation to those that move together, as Ctrl-click does";
    const planButtons = [
      this.#undoButton,
      button("Start over", "Put everything back on one stream", () => this.#startOver()),
      button("Copy link", "Copy a link to this plan", () => copyLink(this, this.#link)),
    ];
    const helpButtons = [
      this.#hintButton,
      button("It cannot be done", "Claim that no plan beats the time", () => this.#claimImpossible()),
      button("The planner's plan", "Put the planner's own plan on the board", () => this.#showPlannersPlan()),
    ];
    return html(
      "div",
      { class: "lw-toolbar" },
      html("label", { title: waitsTooltip }, this.#ownWaitsCheckbox, " I place the waits myself"),
      html("label", { title: severalTooltip }, this.#severalCheckbox, " Select several"),
      html("span", { class: "lw-spacer" }),
      html("span", { class: "lw-group" }, planButtons),
      html("span", { class: "lw-group" }, helpButtons),
    );
  }

  #startOver() {
    this.selection.clearGroup();
    this.#edit(this.puzzle.start);
  }

  /** Show one more hint or, after the last, hide them all. */
  #nextHint() {
    this.#report({ hints: (this.#progress.hints + 1) % (this.puzzle.hints.length + 1) });
  }

  #claimImpossible() {
    this.#report({ claimed: true });
    this.#showVerdict([this.puzzle.objection], this.puzzle.impossible ? "solved" : "open");
  }

  #showPlannersPlan() {
    this.#progress = { ...this.#progress, sawPlanner: true };
    this.#edit(this.puzzle.planners);
  }

  /**
   * Tell the page of progress that leaves the plan as it is.
   * @param {Partial<Progress>} changes
   */
  #report(changes) {
    this.#progress = { ...this.#progress, ...changes };
    this.#drawProgress();
    this.#submit(this.plan);
  }

  /** @param {Partial<Plan>} changes */
  #edit(changes) {
    this.#hasEdited = true;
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
    if (plan !== this.plan) this.#link.replaceChildren();
    this.plan = plan;
    // An id from the clock stays above those that an earlier board sent to the same Streamlit session.
    this.#latestMoveId = Math.max(Date.now(), this.#latestMoveId + 1);
    const move = { plan: formatPlan(plan), ownWaits: plan.ownWaits, moveId: this.#latestMoveId };
    this.node.ariaBusy = "true";
    this.#drawPlan();

    const query = new URLSearchParams({
      puzzle: this.puzzle.name,
      plan: move.plan,
      own: String(move.ownWaits),
      sawPlanner: String(this.#progress.sawPlanner),
      claimed: String(this.#progress.claimed),
    });
    const response = await fetch(`lanework/puzzle?${query}`).catch(() => null); // If it fails, the page still answers.
    if (response?.ok) this.#receive({ ...(await response.json()), moveId: move.moveId });
    await nextPaint();
    if (move.moveId === this.#latestMoveId) this.#sendToPage({ ...move, progress: this.#progress });
  }

  /** @param {Evaluation} evaluation */
  #receive(evaluation) {
    if (evaluation.moveId < this.#latestMoveId) return;
    this.node.ariaBusy = "false";
    this.plan = evaluation.plan;
    this.#drawPlan();
    if (JSON.stringify({ ...evaluation, moveId: 0 }) === JSON.stringify({ ...this.#evaluation, moveId: 0 })) return;
    this.#evaluation = evaluation;
    if (evaluation.state === "solved" && this.#hasEdited && !this.puzzle.impossible && !this.#progress.solution) {
      this.#progress = { ...this.#progress, solution: { plan: formatPlan(this.plan), ownWaits: this.plan.ownWaits } };
    }
    this.#drawEvaluation();
  }

  /** Whether the user has answered, or has asked for the answer. */
  get #isAnswered() {
    const { solution, claimed, sawPlanner } = this.#progress;
    return solution !== null || claimed || sawPlanner || this.#evaluation.state === "solved";
  }

  #drawEvaluation() {
    this.#drawProgress();
    this.#showVerdict(this.#evaluation.messages, this.#evaluation.state);
  }

  #drawProgress() {
    const { hints } = this.puzzle;
    const shown = hints.slice(0, this.#progress.hints);
    if (this.#hints.childElementCount !== shown.length) {
      this.#hints.replaceChildren(
        ...shown.map((hint, index) => html("p", {}, html("b", {}, `Hint ${index + 1}. `), hint)),
      );
    }
    const moreHints = shown.length === 0 ? "Hint" : "Another hint";
    this.#hintButton.textContent = shown.length < hints.length ? moreHints : "Hide the hints";
    this.#score.replaceChildren(...scoreCards(this.#evaluation, this.#isAnswered));
    this.#drawPrediction();
  }

  #drawPlan() {
    this.#ownWaitsCheckbox.checked = this.plan.ownWaits;
    this.#undoButton.disabled = this.#undoStack.length === 0;
    this.#lanes.draw();
    this.#drawInspector();
  }

  #drawInspector() {
    const { current, group } = this.selection;
    const inspected = JSON.stringify([current, [...group], formatPlan(this.plan), this.plan.ownWaits]);
    if (inspected === this.#inspected) return;
    this.#inspected = inspected;
    // The focus leaves first, because a blur event in the middle of replaceChildren can make it fail.
    if (this.#inspector.contains(document.activeElement) && current !== null) this.#lanes.chips[current].focus();
    this.#inspector.replaceChildren(...inspectorContents(this));
  }

  #drawCharts() {
    this.#measure();
    this.#drawDependencies();
    this.#drawPrediction();
  }

  #measure() {
    const scale = textScale(this.node);
    this.#chartSize = { scale, width: this.node.clientWidth / scale };
  }

  #drawDependencies() {
    const { scale, width } = this.#chartSize;
    this.#dependencies.replaceChildren(enlarged(dependencyChart(this.puzzle.operations, width), scale));
  }

  #drawPrediction() {
    const { scale, width } = this.#chartSize;
    const prediction = new PredictionChart(this.#evaluation, width, this.#isAnswered);
    this.#prediction.replaceChildren(enlarged(prediction.draw(), scale));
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
    const { current, group } = this.selection;
    const dependencies = current === null || group.size > 1 ? [] : this.puzzle.operations[current].after;
    for (const element of this.node.querySelectorAll("[data-operation]")) {
      const operation = Number(element.getAttribute("data-operation"));
      element.classList.toggle("lw-selected", group.size > 0 ? group.has(operation) : operation === current);
      element.classList.toggle("lw-grouped", group.has(operation));
      element.classList.toggle("lw-needed", dependencies.includes(operation));
      element.classList.toggle("lw-faulty", this.#evaluation.faulty.includes(operation));
    }
  }

  /** @param {Element} target */
  #onChartClicked(target) {
    const shape = target.closest("[data-operation]");
    if (shape) this.focusOperation(Number(shape.getAttribute("data-operation")));
  }
}

/**
 * @param {SVGSVGElement} chart
 * @param {number} scale
 */
function enlarged(chart, scale) {
  const width = Number(chart.getAttribute("width"));
  const height = Number(chart.getAttribute("height"));
  chart.setAttribute("viewBox", `0 0 ${width} ${height}`);
  chart.setAttribute("width", String(width * scale));
  chart.setAttribute("height", String(height * scale));
  return chart;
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
