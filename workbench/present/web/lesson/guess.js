/** @file A lesson's multiple-choice question. A guess reveals the answer, and "Ask again" hides it. */

import { find, findAll } from "../core/dom.js";
import { Widget } from "../core/widget.js";

export class GuessWidget extends Widget {
  #rightChoice;
  #buttons = findAll(this.node, ".lw-choices button");

  /**
   * @param {HTMLElement} node
   * @param {{ answer: number }} payload
   */
  constructor(node, { answer }) {
    super(node);
    this.#rightChoice = answer;
  }

  /** @override */
  onMount() {
    const again = find(this.node, "[name=again]");
    for (const [choice, button] of this.#buttons.entries()) {
      button.addEventListener("click", () => {
        this.#show(choice);
        again.focus();
      });
    }
    again.addEventListener("click", () => {
      this.#show(null);
      this.#buttons[0].focus();
    });
  }

  /** @param {number | null} choice Null while the question is open. */
  #show(choice) {
    const isAnswered = choice !== null;
    const isRight = choice === this.#rightChoice;
    for (const [index, button] of this.#buttons.entries()) {
      button.toggleAttribute("disabled", isAnswered);
      button.classList.toggle("lw-right", isAnswered && index === this.#rightChoice);
      button.classList.toggle("lw-wrong", index === choice && !isRight);
    }
    find(this.node, ".lw-outcome").textContent = isRight ? "Right." : "Not quite.";
    this.channel.container.classList.toggle("lw-answered", isAnswered);
  }
}
