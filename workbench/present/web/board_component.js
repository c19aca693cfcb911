/** @file The Streamlit component of "Schedule it yourself". */

import { loadLanework } from "./loader.js";

/**
 * Show the server's latest answer. The board is updated in place, so a drag and the keyboard focus survive a rerun.
 * @param {StreamlitComponent} component
 */
export default async function showPuzzle({ parentElement, data, setStateValue }) {
  const lanework = await loadLanework();
  lanework.showBoard(parentElement, JSON.parse(data), (move) => setStateValue("move", move));
}
