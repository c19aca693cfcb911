// A trace's table of gaps. Each row gets a button that shows its gap on the timeline.
Lanework.widgets.gaps = (node, ranges) => {
  node.querySelector("thead tr").append(element("th", { class: "lw-screen" }));
  for (const [at, row] of node.querySelectorAll("tbody tr").entries()) {
    const show = element("button", { title: "Zoom the timeline to this gap", onclick: () => tell(node, "zoom", ranges[at]) }, "Show");
    row.append(element("td", { class: "lw-number lw-screen" }, ranges[at] && show));
  }
};
