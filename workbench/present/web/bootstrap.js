/** @file Imports ES modules that arrive as text. See `widgets_script` in __init__.py. */

/**
 * @typedef {object} PackedModule
 * @property {string} path The file's path from this folder.
 * @property {string} source
 * @property {Record<string, string>} imports The path of the file behind each import specifier.
 */

/**
 * Give each module a blob URL, point its imports at the URLs of the others, and import the last one.
 *
 * An import map would spare the rewriting, but not every browser accepts one after Streamlit's own modules have loaded.
 * @param {PackedModule[]} modules Each comes after all those that it imports.
 * @returns {Promise<unknown>} The last module's exports.
 */
export function importPacked(modules) {
  /** @type {Map<string, string>} */
  const urls = new Map();
  let url = "";
  for (const { path, source, imports } of modules) {
    let linked = source;
    for (const [specifier, importedPath] of Object.entries(imports)) {
      linked = linked.replaceAll(`from "${specifier}"`, `from "${urls.get(importedPath)}"`);
    }
    // The sourceURL gives the module its file name in stack traces and in the browser's debugger.
    url = URL.createObjectURL(new Blob([linked, `//# sourceURL=lanework/${path}`], { type: "text/javascript" }));
    urls.set(path, url);
  }
  return import(url);
}
