/** @file A lesson's multiple-choice question. Any guess reveals the rest of the lesson. */

import { find } from "../core/dom.js";
import { mountWidgets } from "../core/mounting.js";
import { ViewState } from "../core/view_state.js";
import { Widget } from "../core/widget.js";

export class GuessWidget extends Widget {
  #rightChoice;
  #buttons;
  #explanation;
  /** @type {ViewState<{ choice: number | null }>} */
  #state;

  /**
   * @param {HTMLElement} node
   * @param {{ answer: number, key: string }} payload
   */
  constructor(node, { answer, key }) {
    super(node);
    this.#rightChoice = answer;
    this.#buttons = [...node.querySelectorAll("button")];
    this.#explanation = find(this.channel.container, ".lw-answer");
    this.#state = new ViewState(key, { choice: /** @type {number | null} */ (null) });
  }

  /** @override */
  onMount() {
    for (const [choice, button] of this.#buttons.entries()) {
      button.addEventListener("click", () => {
        this.#state.update({ choice });
        this.#reveal(choice);
        mountWidgets(this.#explanation); // They were hidden, and therefore skipped.
      });
    }
    const savedChoice = this.#state.values.choice;
    if (savedChoice !== null) this.#reveal(savedChoice);
  }

  /** @param {number} choice */
  #reveal(choice) {
    const isRight = choice === this.#rightChoice;
    for (const [index, button] of this.#buttons.entries()) {
      button.disabled = true;
      button.classList.toggle("lw-right", index === this.#rightChoice);
      button.classList.toggle("lw-wrong", index === choice && !isRight);
    }
    find(this.#explanation, ".lw-outcome").textContent = isRight ? "Right." : "Not quite.";
    this.#explanation.hidden = false;
  }
}
