/**
 * @file A Streamlit component that shows a link, with a button that copies it.
 *
 * `st.code` would do, but it loads 1.5 MB of syntax highlighting into each student's first page.
 */

import { html } from "./core/dom.js";

/** @param {StreamlitComponent} component */
export default function showLink({ parentElement, data: link }) {
  const oldView = parentElement.querySelector(":scope > .lw-link-box");
  if (oldView?.querySelector("code")?.textContent === link) return;

  const text = html("code", {}, link);
  const copyButton = html("button", { "aria-live": "polite", onclick: copy }, "Copy");
  function copy() {
    getSelection()?.selectAllChildren(text);
    // navigator.clipboard does not exist over plain HTTP, which is how most classes reach their server.
    if (document.execCommand("copy")) copyButton.textContent = "Copied";
  }
  oldView?.remove();
  parentElement.append(html("div", { class: "lw lw-link-box" }, text, copyButton));
}
