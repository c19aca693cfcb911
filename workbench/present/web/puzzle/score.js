/** @file The four cards above the board. */

/** @import { Evaluation } from "./payload.js" */
import { html } from "../core/dom.js";
import { formatDuration } from "../core/format.js";

const NOT_YET = { us: null, note: "shown once you have answered" };

/**
 * @param {Evaluation} evaluation
 * @param {boolean} isAnswered Until then, the planner's time and the critical path's would tell if it can be done.
 */
export function scoreCards({ puzzle, predicted, state }, isAnswered) {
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
  const planner = isAnswered ? { us: puzzle.planner, note: puzzle.plannerNote } : NOT_YET;
  const bound = isAnswered ? { us: puzzle.bound, note: "no plan can be faster" } : NOT_YET;
  return [
    planCard,
    card({ title: "Time to beat", kind: "predicted", us: puzzle.target, note: speedup(puzzle.target) }),
    card({ title: "The planner", kind: "predicted", ...planner }),
    card({ title: "Critical path", kind: "bound", ...bound }),
  ];
}

/** @param {{ title: string, kind: "predicted" | "bound", us: number | null, note: string }} contents */
function card({ title, kind, us, note }) {
  return html(
    "div",
    { class: kind === "predicted" ? "lw-card lw-predicted" : "lw-card" },
    html("h3", {}, title, html("small", {}, kind)),
    html("p", { class: "lw-figure" }, html("b", {}, us ? formatDuration(us) : "–")),
    html("p", {}, note),
  );
}
