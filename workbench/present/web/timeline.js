// Several timelines in one Plotly figure, so that they zoom and pan together. The y axis is in pixels.
Lanework.widgets.timeline = async (node, { key, panels, strings, colour, critical, focus = null, layerTitle = "Layer" }) => {
  const scale = textScale(node);
  const [ROW, TITLE, LINE, STRIP, GAP] = [18, 24, 17, 26, 10].map((pixels) => pixels * scale);
  const margin = { l: 88 * scale, r: 12, t: 42 * scale, b: 2 };
  const [state, save] = viewState(key, { range: null, colour, critical, search: "", kernel: null, focus });
  let height = 0, bars = [], legend = [];

  for (const panel of panels) {
    panel.byLane = panel.lanes.map(() => []);
    for (const [k, lane] of panel.lane.entries()) panel.byLane[lane].push(k);
    panel.end = panel.start.reduce((end, start, k) => Math.max(end, start + panel.duration[k]), 0);
    panel.onPath = new Set(panel.operations.critical);
  }
  // A kernel's place in its timeline means nothing under another schedule, so its layer takes over.
  if (state.kernel && state.kernel[2] !== panels[state.kernel[0]]?.title) {
    const [, , , site, name] = state.kernel;
    Object.assign(state, { kernel: null, focus: state.focus ?? (site == null ? null : { sites: [site, site], name }) });
    save();
  }
  const most = Math.max(...panels.map(mostRunning));
  const rowY = (panel, lane) => panel.lanesTop + (lane + 0.5) * ROW;
  const stripY = (panel) => panel.lanesTop + panel.lanes.length * ROW + STRIP;
  const rangeOf = (some) => [0, 1.01 * Math.max(...some.map((panel) => panel.end), 1)];
  const fitted = rangeOf(panels.some((panel) => panel.setsRange) ? panels.filter((panel) => panel.setsRange) : panels);
  const whole = rangeOf(panels);
  const range = () => (state.range?.[1] > state.range?.[0] ? state.range : fitted);
  const operationName = (panel, k) => strings[panel.operations.name[panel.operation[k]]];
  const selected = () => (panels[state.kernel?.[0]]?.start[state.kernel[1]] == null ? [] : [panels[state.kernel[0]], state.kernel[1]]);
  const siteOf = (panel, k) => panel.operations.site[panel.operation[k]] ?? null;
  const inFocus = (panel, k) => {
    const { layer, sites, operations } = state.focus ?? {}, site = siteOf(panel, k);
    return (!layer || strings[panel.layer[k]] === layer) && (!operations || operations.includes(panel.operation[k]))
      && (!sites || (site != null && site >= sites[0] && site <= sites[1]));
  };
  // The timeline holds the selection, and the layer graph shows what it is told.
  node.announce = () => tell(node, "selection", { focus: state.focus, site: selected().length ? siteOf(...selected()) : null });

  const modes = Object.entries({ phase: "phase", layer: "layer", fragment: panels.at(-1).piece, kind: "kernel kind", lane: "lane" })
    .filter(([mode]) => mode === "kind" || mode === "lane" || panels.some((panel) => panel.operations.name.length || panel.phase.some(Boolean)));
  if (!modes.some(([mode]) => mode === state.colour)) state.colour = modes[0][0];
  const plot = element("div", { class: "lw-plot" });
  const cursor = element("div", { class: "lw-cursor", hidden: true });
  const keys = element("div", { class: "lw-legend" });
  const found = element("span", { class: "lw-muted", role: "status" });
  const details = element("div", { class: "lw-details", hidden: true });
  const change = (changes) => {
    Object.assign(state, changes);
    save();
    if (!("range" in changes)) restyle();
    if ("kernel" in changes || "focus" in changes) node.announce();
    return draw();
  };
  const zoom = (factor) => {
    const [from, to] = range(), middle = (from + to) / 2, half = ((to - from) / 2) * factor;
    return change({ range: [Math.max(middle - half, 0), Math.max(middle - half, 0) + 2 * half] });
  };
  const button = (text, title, onclick) => element("button", { title, "aria-label": title, onclick }, text);
  let dragmode = "zoom";
  const panButton = button("Pan", "Drag to pan instead of to zoom", () => {
    dragmode = dragmode === "pan" ? "zoom" : "pan";
    panButton.setAttribute("aria-pressed", dragmode === "pan");
    draw();
  });
  node.append(
    element("div", { class: "lw-toolbar" },
      element("label", { title: "What a bar's colour stands for" }, "Colour by ",
        element("select", { onchange: (event) => change({ colour: event.target.value }) },
          modes.map(([value, name]) => element("option", { value, selected: value === state.colour }, name)))),
      element("input", { type: "search", placeholder: "Find…", title: `Part of the name of a kernel or its ${layerTitle.toLowerCase()}`, "aria-label": "Find a layer or kernel",
        value: state.search, oninput: (event) => change({ search: event.target.value }) }),
      panels.some((panel) => panel.onPath.size) && element("label", { title: "The longest chain of dependent operations" },
        element("input", { type: "checkbox", checked: state.critical, onchange: (event) => change({ critical: event.target.checked }) }),
        " Critical path"),
      found,
      element("span", { class: "lw-group" }, button("+", "Zoom in", () => zoom(0.5)), button("−", "Zoom out", () => zoom(2)), panButton,
        button("Reset", "Reset the zoom", () => change({ range: null })),
        whole[1] > fitted[1] && button("All", "Show every timeline to its end", () => change({ range: whole })),
        exportButtons("timeline", () => withoutDetails(plotToSvg(plot)), () => legend))),
    keys, element("div", { class: "lw-stage" }, plot, cursor, details), crowdingNote(panels));

  // Colours and highlights depend on everything but the zoom.
  function restyle() {
    legend = colourKernels(panels, strings, state.colour);
    keys.replaceChildren(...legendOf(legend.slice(0, 14)), legend.length > 14 ? `and ${legend.length - 14} more` : "",
      element("span", { class: "lw-spacer" }),
      element("span", { class: "lw-muted lw-screen" }, "Drag to zoom, click a bar for details.",
        panels.some((panel) => panel.lanes[0].endsWith("★")) ? " ★ high priority" : ""));
    const query = String(state.search).trim().toLowerCase();
    const matches = strings.map((text) => text?.toLowerCase().includes(query) ?? false);
    let count = 0;
    for (const panel of panels) {
      panel.lit = panel.operation.map((operation, k) => {
        const lit = (!query || matches[panel.name[k]] || matches[panel.layer[k]] || !!matches[panel.operations.name[operation]])
          && (!state.critical || panel.onPath.has(operation)) && inFocus(panel, k);
        count += lit;
        return lit;
      });
    }
    const filtered = query || state.critical || state.focus;
    for (const panel of panels) panel.litUs = filtered ? panel.duration.reduce((sum, us, k) => sum + us * panel.lit[k], 0) : null;
    found.replaceChildren(filtered ? `${count.toLocaleString("en")} lit${state.focus ? ` in ${clip(String(state.focus.name), 30)} ` : ""}` : "",
      state.focus ? button("×", "Clear the selection", () => tell(node, "focus", null)) : "");
    showDetails();
  }

  // A wait belongs to an operation, not a kernel. Its arrow starts where the awaited operation's last kernel ends.
  function waitsOf(panel, k) {
    return (panel.operations.waits[panel.operation[k]] ?? []).map((operation) => ({ operation, kernel: panel.operation.lastIndexOf(operation) }));
  }

  function showDetails() {
    const [panel, k] = selected();
    details.hidden = !panel;
    if (!panel) return;
    const { operations } = panel, operation = panel.operation[k], alone = panel.alone[k];
    const waits = waitsOf(panel, k).map(({ operation: other, kernel }) =>
      `${strings[operations.name[other]]} in ${strings[operations.layer[other]]}${kernel < 0 ? "" : ` (${panel.lanes[panel.lane[kernel]]})`}`);
    const facts = {
      [layerTitle]: [strings[panel.layer[k]], strings[panel.phase[k]], panel.fragment.some(Boolean) && panel.fragment[k] != null && `${panel.piece} ${panel.fragment[k]}`].filter(Boolean).join(" · "),
      Operation: operationName(panel, k) && `${operationName(panel, k)}${panel.onPath.has(operation) ? ", on the critical path" : ""}`,
      Shapes: strings[operations.shapes[operation]],
      [panel.predicted ? "Predicted" : "Measured"]: `${duration(panel.duration[k])}, from ${duration(panel.start[k])} on ${panel.lanes[panel.lane[k]]}`,
      Stretch: alone && `${(panel.duration[k] / alone).toFixed(2)}× the ${duration(alone)} that it takes when run serially`,
      Launch: strings[panel.launch[k]],
      "Waits for": operation != null && (waits.join("; ") || "only its own lane"),
      Kernel: !panel.predicted && clip(strings[panel.name[k]] ?? "", 220),
    };
    details.replaceChildren(
      element("header", {}, element("b", {}, `${panel.title}: ${strings[panel.short[k]]}`), button("×", "Close", () => change({ kernel: null }))),
      element("dl", {}, Object.entries(facts).filter(([, text]) => text).flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)])));
  }

  function hoverText({ panel, kernel: k, count, start, end }) {
    const where = [strings[panel.layer[k]], strings[panel.phase[k]]].filter(Boolean).map(plotlyText).join(" · ");
    const what = plotlyText(clip(strings[panel.short[k]] ?? "", 60));
    if (count > 1) return `<b>${count} bars in ${duration(end - start)}</b>: click to zoom in<br>longest: ${where || what}`;
    const fragment = panel.fragmented && panel.fragment[k] != null ? ` · ${panel.piece} ${panel.fragment[k]}` : "";
    return `${where && `<b>${where}${fragment}</b><br>`}${what}<br>${panel.predicted ? "predicted " : ""}${duration(end - start)}`;
  }

  function marks(from, to) {
    const shapes = [], annotations = [], ms = (us) => us / 1000;
    const note = { showarrow: false, align: "left", xref: "paper", yanchor: "middle" };
    for (const panel of panels) {
      annotations.push(...panel.heading.map((text, row) => ({ ...note, x: 0, xanchor: "left", y: panel.top + TITLE * 0.55 + row * LINE, text })));
      if (panel.end > to) annotations.push({ ...note, x: 1, xanchor: "right", y: stripY(panel) + GAP * 0.6, font: { size: 11 * scale }, text: `ends at ${duration(panel.end)} →` });
      shapes.push({ type: "rect", layer: "below", xref: "paper", x0: 0, x1: 1, y0: panel.lanesTop, y1: stripY(panel) - STRIP,
        fillcolor: panel.predicted ? "rgba(0,0,0,0)" : "rgba(128,128,128,0.07)", line: { width: panel.predicted ? 1.5 : 0, dash: "dash", color: GREY } });
    }
    const [panel, k] = selected();
    if (panel) {
      const y = rowY(panel, panel.lane[k]), line = { color: getComputedStyle(node).color, width: 2 };
      shapes.push({ type: "rect", x0: ms(panel.start[k]), x1: ms(panel.start[k] + panel.duration[k]), y0: y - ROW / 2, y1: y + ROW / 2, line });
      const head = panel.start[panel.operation.indexOf(panel.operation[k])];
      for (const { kernel } of waitsOf(panel, k).filter(({ kernel }) => kernel >= 0)) {
        annotations.push({ name: "wait", text: "", x: ms(head), y, axref: "x", ayref: "y", arrowhead: 2, arrowwidth: 2, arrowcolor: PALETTE[5],
          ax: ms(Math.max(panel.start[kernel] + panel.duration[kernel], from)), ay: rowY(panel, panel.lane[kernel]) });
      }
    }
    return { shapes, annotations };
  }

  // A timeline's title and facts. They wrap, since the last of them is often a caveat, and leave room for an export's wider font.
  function headingLines(panel) {
    const room = 0.94 * (node.clientWidth - margin.l), size = 13 * scale;
    const title = clipToWidth(`${panel.predicted ? "PREDICTED · " : ""}${panel.title}`, room, size, 700);
    const facts = [panel.litUs != null && `${duration(panel.litUs)} lit`, ...panel.detail.split(" · ")].filter(Boolean);
    const [, ...places] = flow([textWidth(`${title}   `, size, 700), ...facts.map((fact) => textWidth(`${fact} · `, size))], room);
    return Array.from({ length: (places.at(-1)?.row ?? 0) + 1 }, (_, row) =>
      `${row ? "" : `<b>${plotlyText(title)}</b>   `}${plotlyText(facts.filter((_, at) => places[at].row === row).join(" · "))}`);
  }

  // The details get room of their own, under the timeline that they describe, so that they cover nothing.
  function stack() {
    height = 0;
    for (const panel of panels) {
      panel.heading = headingLines(panel);
      panel.top = height;
      panel.lanesTop = height + TITLE + (panel.heading.length - 1) * LINE;
      height = stripY(panel) + GAP;
      if (panel !== selected()[0]) continue;
      details.style.top = `${margin.t + height + 4}px`;
      height += details.offsetHeight && details.offsetHeight + GAP;
    }
  }

  async function withoutDetails(work) {
    const { hidden } = details;
    details.hidden = true;
    await draw();
    const result = await work();
    details.hidden = hidden;
    await draw();
    return result;
  }

  function draw() {
    stack();
    const [from, to] = range(), pixels = Math.max(node.clientWidth - margin.l - margin.r, 100), pixel = (to - from) / pixels;
    bars = visibleBars(panels, from, to, pixel);
    // Bars outside the highlight are faint. A bar that merges several kernels fades with its idle share.
    const alpha = (bar) => (!bar.lit ? 0.2 : (bar.panel.predicted ? 0.5 : 1) * Math.max(Math.min(bar.busy / (bar.end - bar.start) || 1, 1), 0.4));
    const barTrace = {
      type: "bar", orientation: "h", width: ROW - 3, textposition: "none", hoverinfo: "text",
      base: bars.map((bar) => bar.start / 1000),
      x: bars.map((bar) => Math.max(bar.end - bar.start - (bar.end - bar.start > 5 * pixel ? pixel : 0), pixel * 0.7) / 1000),
      y: bars.map((bar) => rowY(bar.panel, bar.lane)),
      hovertext: bars.map(hoverText),
      marker: { color: bars.map((bar) => bar.panel.colour[bar.kernel] + Math.round(255 * alpha(bar)).toString(16).padStart(2, "0")) },
    };
    const strips = panels.map((panel) => {
      const bins = Math.round(pixels / 4), counts = [...runningCounts(panel, from, to, bins)], floor = stripY(panel);
      const x = counts.map((_, bin) => (from + ((bin + 0.5) * (to - from)) / bins) / 1000);
      return {
        type: "scatter", mode: "lines", fill: "toself", hoveron: "points", hoverinfo: "text", fillcolor: "rgba(128,128,128,0.45)",
        line: { width: 0, shape: "hvh", color: GREY }, x: [from / 1000, ...x, to / 1000],
        y: [floor, ...counts.map((count) => floor - ((STRIP - 2) * Math.min(count, most)) / most), floor],
        hovertext: ["", ...counts.map((count) => `${count.toFixed(1)} running`), ""],
      };
    });
    const ticks = panels.flatMap((panel) => [
      ...panel.lanes.map((name, lane) => [rowY(panel, lane), plotlyText(name)]), [stripY(panel) - STRIP / 2 + 1, `<i>running, 0–${most}</i>`]]);
    return Plotly.react(plot, [barTrace, ...strips], {
      width: node.clientWidth, height: height + margin.t + margin.b, margin, dragmode, ...marks(from, to),
      barmode: "overlay", hovermode: "closest", hoverdistance: 4, showlegend: false, hoverlabel: { bgcolor: "#26272F", font: { color: "white" } },
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", font: { family: FONT, color: INK, size: 13 * scale },
      xaxis: { side: "top", range: [from / 1000, to / 1000], gridcolor: GRID, zeroline: false, exponentformat: "none", title: { text: "time (ms)", standoff: 4, font: { size: 13 * scale } } },
      yaxis: { range: [height, 0], fixedrange: true, showgrid: false, zeroline: false, tickfont: { size: 11.5 * scale }, ticklabelstandoff: 4,
        tickvals: ticks.map(([y]) => y), ticktext: ticks.map(([, name]) => name) },
    }, { displayModeBar: false, doubleClick: false, showTips: false });
  }

  for (const panel of panels) panel.fragmented = panel.fragment.some(Boolean);
  restyle();
  await draw();
  whenWidthChanges(node, draw);
  plot.on("plotly_relayout", () => {
    const moved = plot.layout.xaxis.range.map((ms) => Number((ms * 1000).toFixed(3)));
    if (moved.some((us, end) => Math.abs(us - range()[end]) > 2e-3)) change({ range: moved });
  });
  plot.on("plotly_doubleclick", () => change({ range: null }));
  plot.on("plotly_click", async ({ points: [point] }) => {
    const bar = point.curveNumber === 0 && bars[point.pointNumber];
    if (!bar) return;
    const margin = 4 * (bar.end - bar.start);
    if (bar.count > 1) return change({ range: [Math.max(bar.start - margin, 0), bar.end + margin] });
    const { panel, kernel: k } = bar;
    if (!inFocus(panel, k)) tell(node, "focus", null);
    await change({ kernel: [panels.indexOf(panel), k, panel.title, siteOf(panel, k), strings[panel.layer[k]]] });
    details.scrollIntoView({ block: "nearest" });
  });
  hear(node, "focus", (focus) => {
    state.focus = focus;
    change({ kernel: focus && selected().length && inFocus(...selected()) ? state.kernel : null });
  });
  hear(node, "zoom", ([from, to]) => {
    change({ range: [Math.max(from, 0), to] });
    node.scrollIntoView({ block: "center", behavior: "smooth" });
  });
  node.announce();

  // For the player, which follows the last timeline: the one that the lesson is about.
  const played = panels.at(-1);
  node.playback = {
    range: () => [Math.max(range()[0], 0), Math.min(range()[1], played.end)],
    moments: played.start.map((start, k) => start + Math.min(played.duration[k] / 2, 0.5)),
    show(us) {
      const [from, to] = range();
      cursor.hidden = us < from || us > to;
      cursor.style.cssText = `top:${margin.t}px;left:${margin.l + ((us - from) / (to - from)) * (node.clientWidth - margin.l - margin.r)}px`;
      const running = played.start.flatMap((start, k) => (start <= us && us < start + played.duration[k] ? [k] : []));
      tell(node, "running", running.map((k) => played.operations.site[played.operation[k]]));
      return running.map((k) => `${strings[played.layer[k]] ?? strings[played.short[k]]} (${strings[played.phase[k]] ?? "unmatched"})`);
    },
  };
};
