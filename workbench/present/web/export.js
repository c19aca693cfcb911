// Charts that leave the screen: as pictures that say what they show, and on paper.

const EXPORT_FONT = 'Arial, "Liberation Sans", sans-serif'; // The page's own font does not travel with a picture.
const DASHES = { dot: "2 3", dash: "7 4", dashdot: "7 3 2 3" };

function download(url, name) {
  element("a", { href: url, download: name }).click();
}

// The nearest element that says whose figures these are. Its data-subject names the network and the card.
function originOf(node) {
  const around = node.parentElement;
  return node.querySelector("[data-subject]") ?? (around && !node.matches(".lw") ? originOf(around) : null);
}

const headingOf = (widget) => widget.closest("section")?.querySelector("h2");

// The chart's heading, and what its origin says beyond the title: recorded or measured, when, and with what settings.
function subtitleOf(widget, origin) {
  const facts = [headingOf(widget), ...(origin?.children.length ? origin.children : [origin])];
  return facts.map((one) => one?.textContent.trim()).filter((text) => text && !origin?.dataset.subject.includes(text)).join(" · ");
}

function caveatsOf(widget, origin) {
  const notes = [...widget.closest(".lw-frame, .lw").querySelectorAll("p.lw-note:not(.lw-error), .lw-note > p, [data-caveat]")];
  const relevant = notes.filter((note) => note.closest("section")?.contains(widget) ?? true);
  return [...JSON.parse(origin?.dataset.caveats ?? "[]"), ...relevant.map((note) => note.textContent.trim())];
}

function plotToSvg(plot) {
  return () => {
    const layout = { ...structuredClone(plot.layout), showlegend: false, font: { ...plot.layout.font, family: EXPORT_FONT } };
    const size = { width: Math.max(plot.clientWidth, 640), height: layout.height };
    return Plotly.toImage({ data: plot.data, layout }, { format: "svg", imageDataOnly: true, ...size });
  };
}

// A legend's entry is [name, colour, look], where look is nothing for a box, "outline", or a line's dash.
function traceLegend(traces) {
  const text = (markup) => new DOMParser().parseFromString(markup, "text/html").body.textContent;
  return traces.filter((trace) => trace.name && trace.showlegend !== false).flatMap(({ name, type, mode, line, marker }) => {
    const colour = line?.color ?? marker?.color, isLine = type === "scatter" && mode?.includes("lines");
    return typeof colour === "string" ? [[text(name), colour, isLine && (line?.dash ?? "solid")]] : [];
  });
}

function shownLegend(widget) {
  return [...widget.querySelectorAll(".lw-legend:not([hidden]) .lw-key")].map((key) => {
    const { backgroundColor, borderColor } = key.querySelector("i").style;
    return [key.textContent, backgroundColor || borderColor, !backgroundColor && "outline"];
  });
}

// The chart on white, under a title and over its whole legend. The picture grows to hold them.
function captioned(markup, title, subtitle, caveats, legend) {
  const [MARGIN, LINE] = [16, 20], widthOf = (text, size, weight) => textWidth(text, size, weight, EXPORT_FONT);
  const chart = new DOMParser().parseFromString(markup, "image/svg+xml").documentElement;
  const [chartWidth, chartHeight] = ["width", "height"].map((side) => parseFloat(chart.getAttribute(side)));
  const entryWidths = legend.map(([name]) => widthOf(name, 13) + 44), room = Math.max(chartWidth, 560, ...entryWidths);
  const parts = [];
  let y = MARGIN;
  const write = (text, x, top, size, weight = 400) =>
    parts.push(element("svg:text", { x, y: top + 14, "font-size": size, "font-weight": weight, "font-family": EXPORT_FONT, fill: INK }, text));
  for (const [text, size, weight] of [[title, 16, 700], [subtitle, 12, 400], ...caveats.map((text) => [text, 12, 700])].filter(([text]) => text)) {
    const words = text.split(/\s+/), places = flow(words.map((word) => widthOf(`${word} `, size, weight)), room);
    for (let row = 0; row <= places.at(-1).row; row++, y += LINE) write(words.filter((_, at) => places[at].row === row).join(" "), MARGIN, y, size, weight);
  }
  chart.setAttribute("x", MARGIN + (room - chartWidth) / 2);
  chart.setAttribute("y", y + 4);
  y += chartHeight + 12;
  const places = flow(entryWidths, room);
  for (const [at, [name, colour, look]] of legend.entries()) {
    const x = MARGIN + places[at].x, top = y + places[at].row * LINE;
    parts.push(look && look !== "outline"
      ? element("svg:line", { x1: x, x2: x + 22, y1: top + 10, y2: top + 10, stroke: colour, "stroke-width": 2.5, "stroke-dasharray": DASHES[look] })
      : element("svg:rect", { x: x + 10, y: top + 4, width: 12, height: 12, rx: 2, fill: look ? "none" : colour, stroke: look && colour, "stroke-width": 2 }));
    write(name, x + 27, top, 13);
  }
  const width = Math.ceil(room + 2 * MARGIN), height = Math.ceil(y + ((places.at(-1)?.row ?? -1) + 1) * LINE + MARGIN);
  const paper = element("svg:rect", { width, height, fill: "white" });
  return new XMLSerializer().serializeToString(element("svg:svg", { width, height, viewBox: `0 0 ${width} ${height}` }, paper, chart, parts));
}

// Buttons that save a chart, whatever the theme. `toSvg` gives its markup; without `toLegend`, its widget's legend is used.
function exportButtons(name, toSvg, toLegend) {
  const save = async (format) => {
    const widget = buttons.closest("[data-widget]"), origin = originOf(widget), subject = origin?.dataset.subject ?? "";
    const what = name.startsWith("chart-") ? headingOf(widget)?.textContent ?? name : name;
    const file = `${subject} ${what}`.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "").slice(-150);
    const markup = captioned(await toSvg(), subject, subtitleOf(widget, origin), caveatsOf(widget, origin), toLegend?.() ?? shownLegend(widget));
    if (format === "svg") return download(URL.createObjectURL(new Blob([markup], { type: "image/svg+xml" })), `${file}.svg`);
    const image = Object.assign(new Image(), { src: `data:image/svg+xml,${encodeURIComponent(markup)}` });
    await image.decode();
    const scale = Math.min(2, 16000 / Math.max(image.width, image.height));
    const canvas = element("canvas", { width: image.width * scale, height: image.height * scale });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    canvas.toBlob((blob) => download(URL.createObjectURL(blob), `${file}.png`));
  };
  const buttons = element("span", { class: "lw-export" }, ["svg", "png"].map((format) =>
    element("button", { title: `Save this chart as ${format.toUpperCase()}`, onclick: () => save(format) }, format.toUpperCase())));
  return buttons;
}

// A browser shrinks the whole page if a chart is wider than the paper, and lays the paper out before any chart can
// redraw. So just before it prints, this applies the print rules to the screen, and has the charts follow at once.
Lanework.fitToPaperWhenPrinted = () => {
  const rules = [...document.styleSheets].flatMap((sheet) => [...sheet.cssRules]).filter((rule) => rule.media?.mediaText === "print");
  for (const [event, media] of [["beforeprint", "all"], ["afterprint", "print"]]) {
    window.addEventListener(event, () => {
      for (const rule of rules) rule.media.mediaText = media;
      window.dispatchEvent(new Event("lw-layout"));
    });
  }
};
