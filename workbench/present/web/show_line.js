/** @file A Streamlit component that scrolls the code editor to the line of an error. */

/**
 * @typedef {object} AceEditor
 * @property {{ $size: { height: number } }} renderer
 * @property {(line: number, column: number, animate: boolean) => void} gotoLine
 */

const POLL_MS = 100;

/**
 * Scroll once the editor has loaded in its iframe, unless the user is typing in it.
 * @param {StreamlitComponent} component
 * @returns {(() => void) | undefined} The clean-up, which Streamlit calls when it removes the component.
 */
export default function showLine({ data }) {
  if (window.laneworkShownLine === data) return;
  /** @type {{ editor: string, line: number }} */
  const { editor: editorKey, line } = JSON.parse(data);

  const timer = setInterval(() => {
    /** @type {HTMLIFrameElement | null} */
    const frame = document.querySelector(`[class*="${editorKey}"] iframe`);
    /** @type {(Element & { env?: { editor: AceEditor } }) | null | undefined} */
    const editorElement = frame?.contentDocument?.querySelector(".ace_editor");
    const editor = editorElement?.env?.editor;
    if (!editor?.renderer.$size.height) return;

    clearInterval(timer);
    window.laneworkShownLine = data;
    if (document.activeElement !== frame) editor.gotoLine(line, 0, false);
  }, POLL_MS);
  return () => clearInterval(timer);
}
