// What every widget shares. A widget is an element with data-widget, holding its payload as JSON.
const Lanework = { widgets: {} };
window.Lanework = Lanework;

// Okabe and Ito's colour-blind-safe palette, then Paul Tol's for when that runs out.
const PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#C9BC2B", "#7B68C8",
  "#44AA99", "#AA4466", "#999933", "#A0754B"];
const GREY = "#8A8F98";
const GRID = "rgba(128,128,128,0.2)";
const INK = "#31333F"; // On screen the style sheet overrides it with the theme's; exports keep it.
const FONT = '"Source Sans", "Source Sans Pro", system-ui, -apple-system, "Segoe UI", sans-serif';

// Children that are strings become text nodes, so no name from a file is ever read as markup.
function element(tag, attributes = {}, ...children) {
  const svg = tag.startsWith("svg:");
  const made = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4)) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child != null && child !== false));
  return made;
}

const plotlyText = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const threeDigits = (value) => Number(value.toPrecision(3)).toLocaleString("en");
const duration = (us) => (us >= 1000 ? `${threeDigits(us / 1000)} ms` : `${threeDigits(us)} µs`);
const textScale = (node) => parseFloat(getComputedStyle(node).fontSize) / 15;

const pen = element("canvas").getContext("2d");
const textWidth = (text, size, weight = 400, family = FONT) => Object.assign(pen, { font: `${weight} ${size}px ${family}` }).measureText(text).width;

// As much of a text as fits, in whichever font this browser has.
function clipToWidth(text, room, size, weight) {
  let most = Math.min(text.length, Math.ceil((3 * room) / size));
  while (most > 1 && textWidth(clip(text, most), size, weight) > room) most -= 1;
  return clip(text, most);
}

// Puts items of given widths in rows, as words in a paragraph. Gives each one's left edge and row.
function flow(widths, room) {
  let x = 0, row = 0;
  return widths.map((width) => {
    if (x && x + width > room) [x, row] = [0, row + 1];
    x += width;
    return { x: x - width, row };
  });
}

function legendOf(entries) {
  return entries.map(([name, colour]) =>
    element("span", { class: "lw-key" }, element("i", { style: `background:${colour}` }), clip(name, 28)));
}

// Widgets in one .lw-linked container, or else in one view, hear each other.
const channel = (node) => node.closest(".lw-linked, .lw");
const tell = (node, name, detail) => channel(node).dispatchEvent(new CustomEvent(`lw-${name}`, { detail }));
const hear = (node, name, listener) => channel(node).addEventListener(`lw-${name}`, (event) => listener(event.detail));

// A view's state outlives a redraw in memory, and a reload in the URL's fragment.
const remembered = new Map();

function fragmentStates() {
  try {
    return { ...JSON.parse(new URLSearchParams(location.hash.slice(1)).get("view")) };
  } catch {
    return {};
  }
}

// A link that differs only in its fragment does not reload the page by itself.
window.addEventListener("hashchange", () => location.hash.includes("view=") && location.reload());

function viewState(key, defaults) {
  const state = { ...defaults, ...(remembered.get(key) ?? fragmentStates()[key]) };
  const save = () => {
    const changed = Object.entries(state).filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(defaults[name]));
    remembered.set(key, Object.fromEntries(changed));
    const states = { ...fragmentStates(), [key]: changed.length ? remembered.get(key) : undefined };
    const fragment = JSON.stringify(states) === "{}" ? "" : `#${new URLSearchParams({ view: JSON.stringify(states) })}`;
    const hasAddress = location.protocol !== "about:"; // A notebook's frame has none.
    if (hasAddress && fragment !== location.hash) history.replaceState(history.state, "", location.href.split("#")[0] + fragment);
  };
  save();
  return [state, save];
}

function whenWidthChanges(node, redraw) {
  let width = node.clientWidth;
  const check = () => {
    if (node.isConnected && node.clientWidth && node.clientWidth !== width) {
      width = node.clientWidth;
      redraw();
    }
  };
  new ResizeObserver(check).observe(node);
  matchMedia("print").addEventListener("change", check);
  window.addEventListener("lw-layout", check);
}

Lanework.widgets.figure = async (node, figure) => {
  const plot = element("div");
  node.append(plot, exportButtons(node.dataset.name, plotToSvg(plot), () => traceLegend(figure.data)));
  const font = { family: FONT, color: INK, size: 13 * textScale(node) };
  const titled = (axis) => axis && { ...axis, title: { ...axis.title, font: { size: font.size } } };
  const draw = () => {
    const { height, xaxis, yaxis } = figure.layout;
    const sized = { font, width: node.clientWidth, height: height * Math.max(textScale(node), 1), xaxis: titled(xaxis), yaxis: titled(yaxis) };
    return Plotly.react(plot, figure.data, { ...figure.layout, ...sized }, { displayModeBar: false });
  };
  node.update = (newer) => {
    figure = newer;
    return draw();
  };
  await draw();
  whenWidthChanges(node, draw);
};

Lanework.mount = async (root) => {
  for (const node of root.querySelectorAll("[data-widget]:not([data-drawn])")) {
    if (!node.isConnected) return;
    if (node.closest("[hidden]")) continue;
    const started = performance.now();
    const payload = JSON.parse(node.querySelector(":scope > script")?.textContent ?? "null");
    await Lanework.widgets[node.dataset.widget](node, payload);
    node.dataset.drawn = Math.round(performance.now() - started);
    await new Promise((painted) => setTimeout(painted)); // Show each chart before starting on the next.
  }
};

// A view that is redrawn every second keeps its charts and gives them the new data, so that nothing blinks.
Lanework.carryOver = (old, view) => {
  for (const node of view.querySelectorAll(".lw-live [data-widget=figure]")) {
    const drawn = old.querySelector(`.lw-live [data-drawn][data-name="${node.dataset.name}"]`);
    if (!drawn) continue;
    const [before, now] = [drawn, node].map((one) => one.querySelector(":scope > script"));
    node.replaceWith(drawn);
    if (before.textContent === now.textContent) continue;
    before.replaceWith(now);
    queueMicrotask(() => drawn.update(JSON.parse(now.textContent)));
  }
};

window.laneworkModules = Promise.resolve({
  mountStandalone() {
    Lanework.fitToPaperWhenPrinted();
    Lanework.mount(document.querySelector(".lw"));
  },
});

Lanework.unmount = (root) => {
  for (const plot of root.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
};
