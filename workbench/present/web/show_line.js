// A Streamlit component that scrolls the editor to a faulty line, unless someone is typing in it.
export default function ({ data }) {
  const { editor: key, line } = JSON.parse(data);
  if (window.laneworkShownLine === data) return;
  const timer = setInterval(() => {
    const frame = document.querySelector(`[class*="${key}"] iframe`);
    const editor = frame?.contentDocument?.querySelector(".ace_editor")?.env?.editor;
    if (!editor?.renderer.$size.height) return; // It loads in a frame of its own, after this.
    clearInterval(timer);
    window.laneworkShownLine = data;
    if (document.activeElement !== frame) editor.gotoLine(line, 0, false);
  }, 100);
  return () => clearInterval(timer);
}
