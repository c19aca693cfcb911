/** @file Copy link, which puts a link to the plan on the clipboard. */

/** @import { PuzzleBoard } from "./board.js" */
import { html } from "../core/dom.js";
import { formatPlan } from "./plan.js";

/**
 * Copy the link, and show it in `container` too. It is built here, because the address bar lags behind the board.
 * @param {PuzzleBoard} board
 * @param {HTMLElement} container
 */
export function copyLink({ puzzle, plan }, container) {
  const query = new URLSearchParams({ puzzle: puzzle.name, plan: formatPlan(plan) });
  if (plan.ownWaits) query.set("waits", "mine");
  const link = `${location.origin}${location.pathname}?${query}`;
  const status = html("b", { "aria-live": "polite" });
  const field = html("input", { readonly: true, value: link, "aria-label": "The link to this plan" });
  container.replaceChildren(status, field);
  field.select();
  // navigator.clipboard does not exist over plain HTTP, which is how most classes reach their server.
  status.textContent = document.execCommand("copy") ? "Copied." : "Copy this link:";
}
