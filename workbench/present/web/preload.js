/** @file A Streamlit component that loads Plotly and the widgets while the server is still building the view. */

import { loadLanework } from "./loader.js";

export default function preload() {
  loadLanework();
}
