// The layer graph. Selecting a node lights its kernels; selecting a kernel finds its node.
Lanework.widgets.network = (node, { key, layers, calls }) => {
  const WIDTH = 164, HEIGHT = 52, PITCH = 72, PATH = "currentColor";
  const LEAST_ZOOM = 0.8; // A wider graph scrolls, or its text would be too small to read.
  const [state, save] = viewState(key, { open: firstOpenModules(calls) });
  const pane = element("div", { class: "lw-graph" }), keys = element("div", { class: "lw-legend" });
  const info = new Map(Object.entries(layers));
  const total = (group, field) => group.calls.reduce((sum, call) => sum + (call[field] ?? 0), 0);
  const holds = (group, site) => site != null && site >= group.calls[0].site && site <= group.calls.at(-1).site;
  const count = (value) => (value >= 1e6 ? `${threeDigits(value / 1e6)}M` : value >= 1e3 ? `${threeDigits(value / 1e3)}k` : String(value));
  const measured = calls.some((call) => call.lanes);
  const within = (group, [first, last]) => group.calls[0].site <= last && first <= group.calls.at(-1).site;
  let groups = [], selection = { focus: null, site: null };
  const isPicked = (group) => (selection.focus?.sites ? within(group, selection.focus.sites) : holds(group, selection.site));
  const timeline = () => channel(node).querySelector("[data-widget=timeline]");

  // A closed module's box stands for all of its layers, so the timeline must light them all.
  function showSelection() {
    const picked = groups.filter(isPicked), { sites } = selection.focus ?? {};
    for (const group of groups) group.shape.classList.toggle("lw-picked", picked.includes(group));
    if (sites && !picked.length) tell(node, "focus", null);
    else if (sites && (picked[0].calls[0].site < sites[0] || picked.at(-1).calls.at(-1).site > sites[1])) light(picked);
  }

  function light(picked) {
    tell(node, "focus", { sites: [picked[0].calls[0].site, picked.at(-1).calls.at(-1).site], name: picked[0].facts.name });
  }

  function change(changes, anchor) {
    const top = () => groups.find((group) => holds(group, anchor))?.shape.getBoundingClientRect().top ?? 0;
    const before = top(), hadFocus = pane.contains(document.activeElement);
    Object.assign(state, changes);
    save();
    draw();
    pane.scrollTop += top() - before; // What was clicked stays under the pointer.
    if (hadFocus) groups.find((group) => holds(group, anchor))?.shape.focus();
  }

  function describe(group, open) {
    const own = open.has(group.module) || group.module.startsWith("(");
    const inside = new Set(group.calls.map((call) => call.layer));
    const parameters = own ? 0 : [...inside].reduce((sum, layer) => sum + (info.get(layer)?.[1] ?? 0), 0);
    const lanes = {};
    for (const call of group.calls) for (const [lane, us] of Object.entries(call.lanes ?? {})) lanes[lane] = (lanes[lane] ?? 0) + us;
    const operations = group.calls[0].operations.join(", ");
    return {
      name: open.has(group.module) ? operations : group.module,
      kind: open.has(group.module) ? group.module : own ? operations : info.get(group.module)?.[0] ?? "",
      shape: (own ? null : group.calls.at(-1).returns?.[group.module]) ?? group.calls.at(-1).shape ?? "",
      facts: [measured && duration(total(group, "cost")), parameters ? `${count(parameters)} parameters` : ""].filter(Boolean).join(" · "),
      lane: Number(Object.keys(lanes).reduce((a, b) => (lanes[b] > (lanes[a] ?? 0) ? b : a), 0)),
    };
  }

  function drawNode(group, open) {
    group.facts = describe(group, open);
    const { name, kind, shape, facts, lane } = group.facts;
    const colour = PALETTE[lane % PALETTE.length], site = group.calls[0].site;
    const text = (y, content, more) => element("svg:text", { x: 12, y, "font-size": 11, fill: INK, ...more }, content);
    const select = () => (isPicked(group) ? tell(node, "focus", null) : light([group]));
    const parent = open.has(group.module) ? group.module : modulesAround(group.module).at(-1);
    const closable = parent && !parent.startsWith("(");
    const expand = () => group.closed && change({ open: [...state.open, group.module] }, site);
    const collapse = () => closable && change({ open: state.open.filter((module) => module !== parent) }, site);
    const onKeys = (actions) => (event) => {
      if (!actions[event.key] || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      event.stopPropagation();
      actions[event.key]();
    };
    const toggle = (x, sign, title, act) => element("svg:g", {
      class: "lw-toggle", role: "button", tabindex: 0, "aria-label": title, transform: `translate(${x} 4)`,
      onclick: (event) => { event.stopPropagation(); act(); }, onkeydown: onKeys({ Enter: act, " ": act }),
    }, element("svg:title", {}, title), element("svg:rect", { width: 15, height: 15, rx: 3, fill: "rgba(128,128,128,0.2)" }),
    text(12, sign, { x: 7.5, "font-size": 13, "text-anchor": "middle" }));
    const inner = WIDTH - 16, room = inner - 18 * (group.closed + Boolean(closable));
    const outer = name.split(/(?<=[./])/);
    let title = outer.pop();
    while (outer.length && textWidth(outer.at(-1) + title, 12.5, 600) <= room) title = outer.pop() + title;
    return element("svg:g", {
      class: "lw-node", "data-module": group.module, tabindex: 0,
      transform: `translate(${group.x - WIDTH / 2} ${8 + group.row * PITCH})`, onclick: select,
      onkeydown: onKeys({ Enter: select, " ": select, "+": expand, "=": expand, "-": collapse, "−": collapse }),
    },
    element("svg:title", {}, `${name} (${kind})\n${shape}\n${facts}`,
      measured && `\nmostly on lane ${lane}; ${duration(total(group, "critical"))} of the critical path`),
    element("svg:rect", { class: "lw-box", width: WIDTH, height: HEIGHT, rx: 6, fill: colour, "fill-opacity": 0.14,
      stroke: group.onPath ? PATH : GREY, "stroke-width": group.onPath ? 2 : 0.6 }),
    element("svg:rect", { x: 3, y: 5, width: 5, height: HEIGHT - 10, rx: 2, fill: colour }),
    text(16, clipToWidth(title, room, 12.5, 600), { "font-size": 12.5, "font-weight": 600 }),
    text(31, clipToWidth([shape, title === name ? kind : `in ${outer.at(-1).slice(0, -1)}`].filter(Boolean).join(" · "), inner, 11)),
    text(45, clipToWidth(facts, inner, 11)),
    group.closed && toggle(WIDTH - 19, "+", `Open ${group.module}`, expand),
    closable && toggle(WIDTH - (group.closed ? 37 : 19), "−", `Close ${parent}`, collapse));
  }

  function drawEdge(points) {
    const top = (point) => 8 + point.row * PITCH, critical = points[0].onPath && points.at(-1).onPath && points.at(-1).pathInput === points[0];
    const path = points.slice(1).map((point, at) => {
      const middle = top(point) - (PITCH - HEIGHT) / 2;
      return `C${points[at].x} ${middle} ${point.x} ${middle} ${point.x} ${top(point)}${point.width ? "" : `v${HEIGHT}`}`;
    });
    return element("svg:path", { d: `M${points[0].x} ${top(points[0]) + HEIGHT}${path.join("")}`, fill: "none",
      stroke: critical ? PATH : GREY, "stroke-width": critical ? 2.2 : 1 });
  }

  function draw() {
    const open = new Set(state.open);
    groups = groupCalls(calls, open);
    for (const group of groups) group.onPath = group.calls.some((call) => call.onPath);
    for (const group of groups) {
      group.pathInput = [...group.inputs].filter((input) => input.onPath).sort((a, b) => b.calls[0].site - a.calls[0].site)[0];
    }
    const { edges, rows, width } = layOut(groups, WIDTH, 12), height = rows * PITCH;
    const zoom = Math.min(Math.max((pane.clientWidth - 4) / width, LEAST_ZOOM * textScale(node)), textScale(node));
    for (const group of groups) group.shape = drawNode(group, open);
    pane.replaceChildren(element("svg:svg", { viewBox: `0 0 ${width} ${height}`, width: width * zoom, height: height * zoom,
      "font-family": FONT, role: "group", "aria-label": "The layer graph" }, edges.map(drawEdge), groups.map((group) => group.shape)));
    const lanes = [...new Set(groups.map((group) => group.facts.lane))].sort((a, b) => a - b);
    keys.hidden = !measured;
    keys.replaceChildren(...legendOf(lanes.map((lane) => [`lane ${lane}`, PALETTE[lane % PALETTE.length]])),
      element("span", { class: "lw-key" }, element("i", { style: `border:2px solid ${PATH}` }), "critical path, forward"));
    showSelection();
  }

  function reveal(group) {
    const box = group.shape.getBoundingClientRect(), frame = pane.getBoundingClientRect();
    if (box.top < frame.top || box.bottom > frame.bottom) pane.scrollTop += box.top - frame.top - (frame.height - box.height) / 2;
    if (box.left < frame.left || box.right > frame.right) pane.scrollLeft += box.left - frame.left - (frame.width - box.width) / 2;
  }

  // The row whose costliest box has most work beside it. An earlier one will do if it has half as much.
  function showWidest() {
    const rows = [...Map.groupBy(groups, (group) => group.row).values()];
    const beside = rows.map((one) => one.map((group) => total(group, "cost")).sort((a, b) => b - a).slice(1).reduce((a, b) => a + b, 0));
    const row = rows[beside.findIndex((us) => us >= Math.max(...beside) / 2)];
    if (!row) return;
    const boxes = row.map((group) => group.shape.getBoundingClientRect()), frame = pane.getBoundingClientRect();
    if (boxes[0].bottom > frame.bottom) pane.scrollTop = boxes[0].top - frame.top - 2.4 * boxes[0].height;
    pane.scrollLeft = (Math.min(...boxes.map((box) => box.left)) + Math.max(...boxes.map((box) => box.right)) - frame.left - frame.right) / 2;
  }

  function toSvg() {
    const copy = pane.firstChild.cloneNode(true);
    const shown = pane.querySelectorAll("text");
    for (const [at, text] of copy.querySelectorAll("text").entries()) { // In another font, it must still fit its box.
      text.setAttribute("textLength", shown[at].getComputedTextLength());
      text.setAttribute("lengthAdjust", "spacingAndGlyphs");
    }
    copy.setAttribute("font-family", EXPORT_FONT);
    copy.prepend(element("svg:rect", { width: "100%", height: "100%", fill: "white" }));
    for (const toggle of copy.querySelectorAll(".lw-toggle")) toggle.remove();
    return new XMLSerializer().serializeToString(copy);
  }

  const deeper = () => [...new Set([...state.open, ...groups.filter((group) => group.closed).map((group) => group.module)])];
  node.append(
    element("div", { class: "lw-toolbar" },
      element("span", { class: "lw-group" },
        element("button", { title: "Open every module by one level", onclick: () => change({ open: deeper() }) }, "Expand"),
        element("button", { title: "Close every module", onclick: () => change({ open: ["(top level)"] }) }, "Collapse")),
      element("span", { class: "lw-muted lw-spacer" }, measured ? "Click a box to light its kernels." : ""), exportButtons("network", toSvg)),
    keys, pane);
  draw();
  showWidest();
  whenWidthChanges(node, draw);
  hear(node, "focus", (focus) => timeline() || tell(node, "selection", { focus, site: null }));
  hear(node, "selection", (given) => {
    selection = given;
    showSelection();
    groups.filter(isPicked).slice(0, 1).forEach(reveal);
  });
  timeline()?.announce?.();
  hear(node, "running", (sites) => {
    const running = groups.filter((group) => sites.some((site) => holds(group, site)));
    for (const group of groups) group.shape.classList.toggle("lw-running", running.includes(group));
    if (running.length) reveal(running.find((group) => group.onPath) ?? running[0]);
  });
};
