// From a timeline's kernels to the bars, colours and counts that fit on the screen.

// Plotly's time for a zoom grows with the number of bars, so beyond this the narrow ones are merged.
const MOST_BARS = 750;
const FIXED_COLOURS = {
  phase: new Map([["input", GREY], ["forward", PALETTE[0]], ["loss", PALETTE[3]], ["backward", PALETTE[1]], ["merge", PALETTE[5]], ["update", PALETTE[2]]]),
  kind: new Map(["convolution", "elementwise or other", "normalisation", "pooling", "matrix product", "reduction",
    "copy or layout", "optimizer", "communication"].map((kind, index) => [kind, PALETTE[index]])),
};

// Gives each kernel its colour, and returns the legend.
function colourKernels(panels, strings, mode) {
  const layers = new Set(panels.flatMap((panel) => [...new Set(panel.layer)].map((index) => strings[index] ?? "")));
  const tops = new Set([...layers].filter((layer) => !layer.startsWith("(")).map((layer) => modulesAround(layer)[0] ?? layer));
  const modules = new Map([...layers].map((layer) => [layer, [...modulesAround(layer), layer, layer][tops.size < 4 ? 1 : 0]]));
  const groupOf = {
    phase: (panel, k) => strings[panel.phase[k]],
    kind: (panel, k) => strings[panel.kind[k]],
    layer: (panel, k) => modules.get(strings[panel.layer[k]]),
    fragment: (panel, k) => (panel.fragment[k] == null ? null : `${panel.piece} ${panel.fragment[k]}`),
    lane: (panel, k) => panel.lanes[panel.lane[k]].replace(" ★", ""),
  }[mode];
  const used = new Map();
  for (const panel of panels) {
    panel.colour = panel.start.map((_, k) => {
      const group = groupOf(panel, k);
      if (!group || group === "unmatched") return GREY;
      const place = mode === "lane" ? panel.lane[k] : used.size;
      if (!used.has(group)) used.set(group, FIXED_COLOURS[mode]?.get(group) ?? PALETTE[place % PALETTE.length]);
      return used.get(group);
    });
  }
  if (mode === "layer") return [...used];
  const order = [...FIXED_COLOURS[mode]?.keys() ?? []];
  return [...used].sort(([a], [b]) => order.indexOf(a) - order.indexOf(b) || a.localeCompare(b, "en", { numeric: true }));
}

// One lane's kernels in [from, to]. Neighbours narrower than `least` share a bar, in the longest one's colour.
function laneBars(panel, lane, from, to, least) {
  const bars = [];
  let open = null;
  for (const k of panel.byLane[lane]) {
    const start = panel.start[k], length = panel.duration[k], end = start + length;
    if (start > to) break;
    if (end < from) continue;
    const narrow = length < least;
    if (narrow && open && end - open.start <= 2 * least && open.lit === panel.lit[k]) {
      open.end = Math.max(open.end, end);
      open.busy += length;
      open.count += 1;
      if (length > panel.duration[open.kernel]) open.kernel = k;
    } else {
      bars.push({ panel, lane, kernel: k, start, end, busy: length, count: 1, lit: panel.lit[k] });
      open = narrow ? bars.at(-1) : null;
    }
  }
  return bars;
}

function visibleBars(panels, from, to, pixel) {
  let bars;
  for (let least = 0; least < 64 * pixel; least = least * 1.4 || pixel / 2) {
    bars = panels.flatMap((panel) => panel.lanes.flatMap((_, lane) => laneBars(panel, lane, from, to, least)));
    if (bars.length <= MOST_BARS) break;
  }
  return bars;
}

// The mean number of kernels running in each of `bins` equal parts of [from, to].
function runningCounts(panel, from, to, bins) {
  const counts = new Float64Array(bins), width = (to - from) / bins;
  panel.start.forEach((start, k) => {
    const first = Math.max((start - from) / width, 0), last = Math.min((start + panel.duration[k] - from) / width, bins);
    for (let bin = Math.floor(first); bin < last; bin++) counts[bin] += Math.min(last, bin + 1) - Math.max(first, bin);
  });
  return counts;
}

function mostRunning(panel) {
  const ends = Float64Array.from(panel.start, (start, k) => start + panel.duration[k] - 2e-3).sort(); // Both were rounded.
  let ended = 0;
  return panel.start.reduce((most, start, k) => {
    while (ends[ended] <= start) ended += 1;
    return Math.max(most, k + 1 - ended);
  }, 1);
}

// Why a strip may count more kernels than there are lanes. A trace's rows are the real streams, so it needs no note.
function crowdingNote(panels) {
  const planned = (panel) => panel.lanes.filter((name) => name !== "unmatched").length;
  const panel = panels.findLast((one) => one.operations.name.length && !one.predicted && mostRunning(one) > planned(one));
  if (!panel) return "";
  return element("p", { class: "lw-muted lw-crowding" },
    `The grey strips count kernels, not lanes: that of “${panel.title}” reaches ${mostRunning(panel)} on ${planned(panel)} lane${planned(panel) > 1 ? "s" : ""}. `,
    "cuDNN may run one operation's kernels side by side on streams of its own, and a kernel may start while the one before it is finishing.");
}
