/**
 * @file Fixes two behaviours of Streamlit's controls.
 *
 * views/frame.py inlines this with `st.html`, so it cannot import or export. It must not hold anything that looks like
 * an HTML tag either, or Streamlit's sanitiser drops it.
 */

/**
 * Make leaving a sidebar box, by a click or by Tab, do what Enter does.
 * A box that accepts typed options otherwise drops the text when it loses the focus, and Run would use the old value.
 */
function commitTypedTextOnLeaving() {
  const BOX = ".stSelectbox, .stMultiSelect";
  /** @type {HTMLInputElement | null} The input that holds uncommitted text. */
  let pendingInput = null;

  function commit() {
    const input = pendingInput;
    pendingInput = null;
    if (!input?.isConnected) return;
    if (input.value.trim()) {
      input.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    } else {
      const clearButton = input.closest(".stSelectbox")?.querySelector("[aria-label='Clear value']");
      if (clearButton instanceof HTMLElement) clearButton.click();
    }
  }

  /** @param {Event} event */
  function onInput({ target }) {
    const isBoxInput =
      target instanceof HTMLInputElement && target.matches(`[data-testid=stSidebar] :is(${BOX}) input`);
    pendingInput = isBoxInput ? target : null;
  }

  /** @param {KeyboardEvent} event */
  function onKeyDown({ key }) {
    if (key === "Tab") commit();
    if (key === "Enter" || key === "Escape") pendingInput = null;
  }

  /** @param {PointerEvent} event */
  function onPointerDown({ target }) {
    if (!(target instanceof Element)) return;
    if (target.closest("[role=listbox]")) {
      pendingInput = null; // The user is choosing an option instead.
    } else if (!pendingInput?.closest(BOX)?.contains(target)) {
      commit();
    }
  }

  window.addEventListener("input", onInput, { capture: true });
  window.addEventListener("keydown", onKeyDown, { capture: true });
  window.addEventListener("pointerdown", onPointerDown, { capture: true });
}

/** Ignore the second click of a double click on a button, which would start a second run. */
function ignoreSecondClicks() {
  /** @param {MouseEvent} event */
  function onClick(event) {
    const isOnButton = event.target instanceof Element && event.target.closest(".stButton button");
    if (isOnButton && event.detail > 1) event.stopPropagation();
  }
  window.addEventListener("click", onClick, { capture: true });
}

if (!window.laneworkPage) {
  window.laneworkPage = true;
  commitTypedTextOnLeaving();
  ignoreSecondClicks();
}
