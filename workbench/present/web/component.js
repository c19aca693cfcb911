/** @file The Streamlit component that shows a view: its HTML at once, and its widgets when the scripts have loaded. */

import { loadedLanework, loadLanework } from "./loader.js";

/** @typedef {HTMLElement & { sourceHtml?: string }} ViewElement */

/** @param {StreamlitComponent<Uint8Array>} component */
export default async function showView({ parentElement, data, setTriggerValue }) {
  const html = new TextDecoder().decode(data);
  /** @type {ViewElement | null} */
  const oldView = parentElement.querySelector(":scope > .lw");
  if (oldView?.sourceHtml === html) return; // A rerun that changed nothing must not reset the view.

  /** @type {ViewElement} */
  const view = document.createElement("div");
  view.className = "lw";
  view.sourceHtml = html;
  view.innerHTML = html;
  view.addEventListener("click", ({ target }) => {
    if (target instanceof HTMLElement && target.dataset.action) setTriggerValue("action", target.dataset.action);
  });
  if (oldView) {
    view.style.minHeight = `${oldView.offsetHeight}px`; // Otherwise the page would jump while the charts redraw.
    loadedLanework?.reuseLiveFigures(oldView, view);
    oldView.replaceWith(view);
  } else {
    parentElement.append(view);
  }

  const lanework = await loadLanework();
  await lanework.mountWidgets(view);
  view.style.minHeight = "";
  view.querySelector("[data-awaited]")?.scrollIntoView({ block: "nearest", behavior: "smooth" });
}
