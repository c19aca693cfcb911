// What Streamlit's controls lack. It is loaded once, with the frame of the pages.

// A box that takes typed options drops the text when it loses the focus, and Run would then use the old value.
// So leaving it, by a click or by Tab, does what Enter does.
function commitOnLeaving() {
  let typedIn = null;
  const commit = () => {
    const box = typedIn;
    typedIn = null;
    if (!box?.isConnected) return;
    if (box.value.trim()) box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    else box.closest(".stSelectbox")?.querySelector("[aria-label='Clear value']")?.click();
  };
  const listen = (name, listener) => window.addEventListener(name, listener, true);
  listen("input", ({ target }) => {
    typedIn = target.matches("[data-testid=stSidebar] :is(.stSelectbox, .stMultiSelect) input") ? target : null;
  });
  listen("keydown", ({ key }) => {
    if (key === "Tab") commit();
    if (key === "Enter" || key === "Escape") typedIn = null;
  });
  listen("pointerdown", ({ target }) => {
    if (target.closest("[role=listbox]")) typedIn = null;
    else if (!typedIn?.closest(".stSelectbox, .stMultiSelect").contains(target)) commit();
  });
}

// The second click of a double click would start a second run.
function ignoreSecondClicks() {
  window.addEventListener(
    "click",
    (event) => {
      if (event.detail > 1 && event.target.closest(".stButton button")) event.stopPropagation();
    },
    true,
  );
}

if (!window.laneworkPage) {
  window.laneworkPage = true;
  commitOnLeaving();
  ignoreSecondClicks();
}
