/** @file The four cards above the board. */

/** @import { Evaluation } from "./payload.js" */
import { html } from "../core/dom.js";
import { formatDuration } from "../core/format.js";

/** @param {Evaluation} evaluation */
export function scoreCards({ puzzle, predicted, state }) {
  /** @param {number} us */
  const speedup = (us) => `${(puzzle.oneLane / us).toFixed(2)}× as fast as one stream`;
  let planNote = "it never ends";
  if (state === "race") {
    planNote = "it does not count: it has a race";
  } else if (predicted) {
    planNote = speedup(predicted);
  }

  const planCard = card({ title: "Your plan", kind: "predicted", us: predicted, note: planNote });
  planCard.dataset.state = state;
  return [
    planCard,
    card({ title: "Time to beat", kind: "", us: puzzle.target, note: speedup(puzzle.target) }),
    card({ title: "The planner", kind: "predicted", us: puzzle.planner, note: puzzle.plannerNote }),
    card({ title: "Critical path", kind: "bound", us: puzzle.bound, note: "no plan can be faster" }),
  ];
}

/** @param {{ title: string, kind: "predicted" | "bound" | "", us: number | null, note: string }} contents */
function card({ title, kind, us, note }) {
  return html(
    "div",
    { class: kind === "predicted" ? "lw-card lw-predicted" : "lw-card" },
    html("h3", {}, title, html("small", {}, kind)),
    html("p", { class: "lw-figure" }, html("b", {}, us ? formatDuration(us) : "–")),
    html("p", {}, note),
  );
}
