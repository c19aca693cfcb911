/** @file A Streamlit component that downloads a text as a file. */

/**
 * Download the text once per click. The page mounts this in the rerun after the click, so the text is up to date.
 * @param {StreamlitComponent} component
 */
export default function saveText({ data }) {
  /** @type {{ click: string, name: string, text: string }} */
  const { click, name, text } = JSON.parse(data);
  if (window.laneworkSaved === click) return;
  window.laneworkSaved = click;

  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text]));
  link.download = name;
  link.click();
}
