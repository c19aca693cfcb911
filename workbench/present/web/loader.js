// Every Streamlit component starts with this. server/serve.py serves the two scripts.
function loadLanework() {
  const load = (src) => new Promise((resolve, reject) =>
    document.head.append(Object.assign(document.createElement("script"), { src, async: false, onload: resolve, onerror: reject })));
  window.laneworkLoaded ??= Promise.all(["lanework/plotly.js", "lanework/widgets.js"].map(load));
  return window.laneworkLoaded;
}
