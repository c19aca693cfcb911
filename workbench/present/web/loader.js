/** @file Loads Plotly and the widgets into a Streamlit page, once. server/serve.py serves both scripts. */

/** @typedef {typeof import("./main.js")} Lanework */

/** @type {Promise<Lanework> | undefined} */
let loading;

/**
 * The exports of main.js, if they have loaded.
 * @type {Lanework | undefined}
 */
export let loadedLanework;

/** Return the exports of main.js, loading them on the first call. */
export async function loadLanework() {
  loading ??= Promise.all(["lanework/plotly.js", "lanework/widgets.js"].map(loadScript)).then(
    () => window.laneworkModules,
  );
  loadedLanework = await loading;
  return loadedLanework;
}

/** @param {string} url */
function loadScript(url) {
  return new Promise((resolve, reject) => {
    const script = document.createElement("script");
    script.src = url;
    script.onload = resolve;
    script.onerror = reject;
    document.head.append(script);
  });
}
