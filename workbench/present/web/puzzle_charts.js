// A puzzle's two pictures: which operation needs which, and the predicted timeline.
const KIND_COLOURS = new Map([["forward", PALETTE[0]], ["loss", GREY], ["backward", PALETTE[1]], ["weight gradient", PALETTE[3]], ["update", PALETTE[2]]]);
const kindColour = (operation) => KIND_COLOURS.get(operation.kind) ?? GREY;
const describeOperation = (operation, index) => `${index}: ${operation.title}, ${operation.role}, ${duration(operation.cost)}`;

// From left to right. An arrow that a longer way round implies is left out.
function needsChart(operations, width) {
  const SIZE = 22, ancestors = [];
  const nodes = operations.map((operation, index) => ({ index, operation }));
  for (const node of nodes) {
    const implied = new Set(node.operation.after.flatMap((before) => [...ancestors[before]]));
    ancestors.push(new Set([...implied, ...node.operation.after]));
    node.inputs = new Set(node.operation.after.filter((before) => !implied.has(before)).map((before) => nodes[before]));
  }
  const { edges, rows, width: height } = layOut(nodes, SIZE, 5), pitch = Math.min((width - 2 * SIZE) / (rows - 1), 110);
  const across = (point) => SIZE + point.row * pitch;
  const lines = edges.map((points) => {
    const critical = points[0].operation.critical && points.at(-1).operation.critical;
    const curves = points.slice(1).map((point, at) => {
      const middle = across(point) - pitch / 2, end = across(point) - (point.width ? SIZE / 2 + 1 : 0);
      return `C${middle} ${points[at].x} ${middle - 4} ${point.x} ${end} ${point.x}${point.width ? "m-5 -3l5 3l-5 3" : ""}`;
    });
    return element("svg:path", { d: `M${across(points[0]) + SIZE / 2} ${points[0].x}${curves.join("")}`, fill: "none",
      stroke: critical ? "currentColor" : GREY, "stroke-width": critical ? 1.8 : 1 });
  });
  const dots = nodes.map((node) => element("svg:g", { "data-operation": node.index, transform: `translate(${across(node)} ${node.x})` },
    element("svg:title", {}, describeOperation(node.operation, node.index)),
    element("svg:circle", { r: SIZE / 2, fill: kindColour(node.operation) }),
    element("svg:text", { y: 4.5, "text-anchor": "middle" }, String(node.index))));
  return element("svg:svg", { width, height, role: "img", "aria-label": "Which operation needs which" }, lines, dots);
}

function predictedChart(puzzle, { plan, slots, predicted, races }, width) {
  const [LEFT, TOP, ROW, AXIS] = [62, 20, 26, 20], floor = TOP + plan.lanes.length * ROW;
  const end = 1.02 * Math.max(puzzle.oneLane, predicted ?? 0), x = (us) => LEFT + (us / end) * (width - LEFT - 4);
  const y = (index) => TOP + (plan.lanes.findIndex((lane) => lane.includes(index)) + 0.5) * ROW;
  const text = (content, attributes) => element("svg:text", attributes, content);
  const rule = (us, attributes) => element("svg:line", { x1: x(us), x2: x(us), y1: TOP, y2: floor, ...attributes });
  const step = [5, 10, 20, 50, 100].find((us) => end / us < width / 70) ?? 200;
  const axis = Array.from({ length: Math.ceil(end / step) }, (_, n) => n * step).filter((us) => x(us) < width - 20).flatMap((us) =>
    [rule(us, { stroke: GRID }), text(`${us} µs`, { x: x(us), y: floor + 15, "text-anchor": "middle", class: "lw-muted" })]);
  const bars = Object.entries(slots).map(([name, [start, stop]]) => {
    const index = Number(name), operation = puzzle.operations[index], length = Math.max(x(stop) - x(start) - 1, 1);
    return element("svg:g", { "data-operation": index, transform: `translate(${x(start)} ${y(index)})` },
      element("svg:title", {}, `${describeOperation(operation, index)} alone; predicted ${duration(stop - start)}, from ${duration(start)}`),
      element("svg:rect", { y: 3 - ROW / 2, width: length, height: ROW - 6, rx: 2, fill: kindColour(operation) }),
      length > 7 * name.length && text(length > 24 + 7 * operation.title.length ? `${name} ${operation.title}` : name, { x: length / 2, y: 4.5, "text-anchor": "middle" }));
  });
  const link = (from, to, attributes) => slots[to] && element("svg:path", { fill: "none", "pointer-events": "none", ...attributes,
    d: `M${x(slots[from][1])} ${y(from)}L${x(slots[to][0])} ${y(to)}a2 2 0 1 1 0 .1` });
  // The leftmost mark is named on its left and the rightmost on its right, so that close ones do not collide.
  const [sooner, later] = [["critical path", puzzle.bound, "2 3"], ["to beat", puzzle.target, "none"]].sort((a, b) => a[1] - b[1]);
  const crowded = x(later[1]) > width - 90;
  const marks = [[...sooner, "end", -4], [...later, crowded ? "end" : "start", crowded ? -4 : 4]].flatMap(([name, us, dash, anchor, shift]) => [
    rule(us, { y1: 2, stroke: "currentColor", "stroke-width": 1.3, "stroke-dasharray": dash }), text(name, { x: x(us) + shift, y: 13, "text-anchor": anchor })]);
  return element("svg:svg", { width, height: floor + AXIS, role: "img", "aria-label": "The predicted timeline" },
    element("svg:rect", { x: LEFT, y: TOP, width: width - LEFT - 4, height: floor - TOP, fill: "none", stroke: GREY, "stroke-dasharray": "5 4" }),
    text("Predicted", { y: 13, "font-weight": 650 }), axis,
    plan.lanes.map((_, lane) => text(`lane ${lane}`, { y: TOP + (lane + 0.5) * ROW + 4.5 })), bars, predicted != null && marks,
    plan.waits.map(([own, awaited]) => link(awaited, own, { class: "lw-wait", stroke: "currentColor", opacity: 0.7 })),
    races.map(([first, second]) => link(first, second, { stroke: "var(--bad)", "stroke-width": 2, "stroke-dasharray": "4 2" })),
    predicted == null && text("No timeline: this step would never end.", { x: (LEFT + width) / 2, y: (TOP + floor) / 2 + 5, "text-anchor": "middle", class: "lw-bad" }));
}
