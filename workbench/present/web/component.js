// The Streamlit component: shows a view's HTML, and draws its widgets once the scripts have loaded.
export default async function ({ parentElement, data: html }) {
  const old = parentElement.querySelector(":scope > .lw");
  if (old?.source === html) return; // A rerun that changed nothing must not reset the view.
  const view = Object.assign(document.createElement("div"), { className: "lw", source: html, innerHTML: html });
  view.style.minHeight = `${old?.offsetHeight ?? 0}px`; // Or the page would jump while the charts redraw.
  if (old) window.Lanework?.carryOver(old, view);
  if (old) window.Lanework?.unmount(old);
  old ? old.replaceWith(view) : parentElement.append(view);
  await loadLanework();
  await window.Lanework.mount(view);
  view.style.minHeight = "";
  view.querySelector("[data-awaited]")?.scrollIntoView({ block: "nearest", behavior: "smooth" });
}
