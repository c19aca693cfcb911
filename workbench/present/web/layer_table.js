// The sortable table of layers. Clicking a row lights that layer's kernels.
Lanework.widgets.layers = (node, { schedules }) => {
  const [MOST_ROWS, PRINTED_ROWS] = [150, 15]; // The style sheet hides the rest on paper.
  const columns = [
    ["Layer", "The module that launched the kernels"], ["Output", "Its output's shape"], ["Kernels", "How many it launches in a step"],
    ["In serial (µs)", "Their durations under serial, added up"], ["Here (µs)", "Their durations under this schedule, added up"],
    ["Stretch", "Here over serial: kernels slow down when they share the GPU"], ["Critical (µs)", "What the layer adds to the critical path"],
    ["Lanes", "Where they ran"], ["Longest kernel's launch", "Its grid and block, and the share of the GPU that they can fill"],
  ];
  const numeric = (column) => column >= 2 && column <= 6;
  const cell = (value, column) => (value == null ? "–" : column === 5 ? `${value.toFixed(2)}×`
    : numeric(column) ? value.toLocaleString("en", { minimumFractionDigits: column === 2 ? 0 : 1 }) : value);
  const view = { schedule: 0, column: 4, sign: -1, filter: "", picked: null };
  const table = element("table", { class: "lw-table lw-rows" }), shown = element("span", { class: "lw-muted" });
  const printed = element("p", { class: "lw-muted lw-paper" });
  const change = (changes) => draw(Object.assign(view, changes));

  function draw({ schedule, column, sign, filter, picked }) {
    const order = (a, b) => (numeric(column) ? (a ?? -1) - (b ?? -1) : String(a).localeCompare(String(b), "en", { numeric: true }));
    const rows = schedules[schedule].rows.filter(([layer]) => layer.toLowerCase().includes(filter)).sort((a, b) => sign * order(a[column], b[column]));
    shown.textContent = rows.length > MOST_ROWS ? `the first ${MOST_ROWS} of ${rows.length} layers` : `${rows.length} layers`;
    const all = schedules[schedule].rows.length, count = Math.min(rows.length, PRINTED_ROWS);
    printed.textContent = `Under ${schedules[schedule].name}, ordered by ${columns[column][0]}: ${count < all
      ? `the first ${count} of ${all} layers` : `all ${all} layers`}. The HTML report also gives each one's launch${count < all ? ", and the rest" : ""}.`;
    table.replaceChildren(
      element("thead", {}, element("tr", {}, columns.map(([name, title], at) =>
        element("th", { class: numeric(at) && "lw-number", "aria-sort": at === column && (sign > 0 ? "ascending" : "descending") },
          element("button", { title, onclick: () => change({ column: at, sign: at === column ? -sign : numeric(at) ? -1 : 1 }) }, name))))),
      element("tbody", {}, rows.slice(0, MOST_ROWS).map((row) =>
        element("tr", { "aria-selected": row[0] === picked, onclick: () => tell(node, "focus", row[0] === picked ? null : { layer: row[0], name: row[0] }) },
          row.map((value, at) => element("td", { class: numeric(at) && "lw-number" }, cell(value, at)))))));
  }

  node.append(
    element("div", { class: "lw-toolbar" },
      element("label", {}, "Schedule ", element("select", { onchange: (event) => change({ schedule: event.target.selectedIndex }) },
        schedules.map(({ name }) => element("option", {}, name)))),
      element("input", { type: "search", placeholder: "Filter layers", "aria-label": "Filter layers", oninput: (event) => change({ filter: event.target.value.toLowerCase() }) }),
      shown),
    printed, element("div", { class: "lw-scroll" }, table));
  hear(node, "focus", (focus) => change({ picked: focus?.layer }));
  draw(view);
};
