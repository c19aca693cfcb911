// A Streamlit component that downloads a text. The page mounts it on the rerun after a click, so it has the last keystroke.
export default function ({ data }) {
  const { click, name, text } = JSON.parse(data);
  if (window.laneworkSaved === click) return;
  window.laneworkSaved = click;
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(new Blob([text])), download: name }).click();
}
