// Makes the sidebar's Streamlit widgets keep what is typed, and stops a run from starting with a value that is not shown.
// It also keeps downloads in the current tab.

const COMBO_BOXES = "[data-testid=stSidebar] .stSelectbox input";
const NUMBER_FIELDS = "[data-testid=stSidebar] input[type=number]:enabled";
// The buttons that start a run with the sidebar's settings, by their Streamlit keys.
const RUN_BUTTONS =
  ":is(.st-key-run-button, .st-key-run-sandbox, .st-key-run-file, .st-key-sweep-button, [class*=st-key-predict-]) button";

/** Listen on the window in the capture phase, so that `listener` runs before React's handlers. */
function listenFirst(type, listener) {
  window.addEventListener(type, listener, true);
}

/**
 * Make a select box edit its text like any text box.
 *
 * When an edit only adds to the selected value, Streamlit drops that value and keeps the addition: `model.py:Net`
 * becomes `:Net`. It does not once the text differs from the value, so each edit is preceded by a different text.
 */
function keepTypedText() {
  const setValue = Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value").set;
  let replaying = false;
  listenFirst("input", (event) => {
    const box = event.target;
    if (replaying || event.isComposing || !box.matches(COMBO_BOXES)) return;
    // The real edit is replayed too. React could render, and so reset the text, before the original event reached it.
    event.stopPropagation();
    const { value, selectionStart, selectionEnd } = box;
    replaying = true;
    for (const text of ["\u200b", value]) {
      setValue.call(box, text);
      box.dispatchEvent(new Event("input", { bubbles: true }));
    }
    replaying = false;
    box.setSelectionRange(selectionStart, selectionEnd);
  });

  // Home and End move the caret. The open list would take them, and leave the text selected for the next key to erase.
  listenFirst("keydown", (event) => {
    if (["Home", "End"].includes(event.key) && event.target.matches(COMBO_BOXES)) event.stopPropagation();
  });

  // The click that opens the list selects the text, as in an address bar, so that typing starts a new search.
  let opening = null;
  listenFirst("pointerdown", ({ target }) => {
    opening = target.matches(COMBO_BOXES) && target.getAttribute("aria-expanded") !== "true" ? target : null;
  });
  listenFirst("click", ({ target }) => {
    if (target === opening && target.selectionStart === target.selectionEnd) target.select();
  });
}

/**
 * Return why Streamlit would not send the number that a field shows, or null if it would.
 * @param {HTMLInputElement} field
 */
function problemWith(field) {
  const { badInput, rangeUnderflow, rangeOverflow } = field.validity;
  if (badInput) return "must be a number";
  if (field.value === "") return field.placeholder ? null : "needs a value"; // A placeholder names the default.
  if (rangeUnderflow) return `must be at least ${field.min}`;
  if (rangeOverflow) return `must be at most ${field.max}`;
  if (field.step === "1" && Number(field.value) !== parseInt(field.value, 10))
    return "must be a whole number, in digits";
  return null;
}

/** Refuse to start a run while a number field is invalid. Streamlit would use the field's last valid value. */
function blockRunsWithInvalidFields() {
  const message = document.createElement("div");
  message.setAttribute("role", "alert");
  message.style.cssText = "margin-top: .5rem; padding: .6rem .8rem; border-radius: .5rem; background: #ff2b2b26";
  listenFirst("input", () => message.remove());

  const guard = (event) => {
    const button = event.target.closest(RUN_BUTTONS);
    if (!button) return;
    const field = [...document.querySelectorAll(NUMBER_FIELDS)].find(problemWith);
    if (!field) return message.remove();
    event.preventDefault(); // On mousedown, this keeps the focus in the field, which would rewrite its text on blur.
    event.stopPropagation();
    if (event.type !== "click") return;
    const label = field.closest(".stNumberInput").querySelector("label").textContent;
    message.textContent = `${label} ${problemWith(field)}. No run was started.`;
    button.closest(".stButton").append(message);
  };
  listenFirst("mousedown", guard);
  listenFirst("click", guard);
}

/** Streamlit opens every link in a new tab, which would stay blank while the server writes the file. */
function downloadInPlace() {
  listenFirst("click", (event) => {
    const link = event.target.closest("a[href^='lanework/download/']");
    if (!link) return;
    link.target = "";
    link.download = "";
    if (window.top !== window) {
      event.preventDefault();
      downloadByFetch(link.href);
    }
  });
}

/** From an iframe of another site, as in Colab, Chrome sends a download none of the frame's cookies. */
async function downloadByFetch(url) {
  const response = await fetch(url);
  if (!response.ok) {
    alert(await response.text());
    return;
  }
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = decodeURIComponent(response.headers.get("content-disposition").split("''")[1]);
  link.click();
}

if (!window.laneworkFormFixes) {
  window.laneworkFormFixes = true;
  downloadInPlace();
  keepTypedText();
  blockRunsWithInvalidFields();
}
