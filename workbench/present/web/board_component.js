// The Streamlit component of Schedule it yourself. Unlike a view, it is updated in place, so a drag and the focus last.
export default async function ({ parentElement, data, setStateValue }) {
  await loadLanework();
  let view = parentElement.querySelector(":scope > .lw");
  if (!view) {
    view = parentElement.appendChild(Object.assign(document.createElement("div"), { className: "lw" }));
    view.update = window.Lanework.board(view, JSON.parse(data).puzzle);
  }
  view.update(JSON.parse(data), (move) => setStateValue("move", move));
}
