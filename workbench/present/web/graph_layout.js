// Layer calls grouped by module, and laid out in rows from the input down.

// The modules that hold a layer, outermost first. PyTorch nests with dots, and Caffe by custom with slashes.
const modulesAround = (layer) => [...layer.matchAll(/[./]/g)].map((mark) => layer.slice(0, mark.index));

// The outermost closed module that holds a layer, or the layer itself if all of them are open.
const visibleModule = (layer, open) => modulesAround(layer).find((module) => !open.has(module)) ?? layer;

function upstreamOf(node) {
  const found = new Set([node]);
  for (const one of found) for (const input of one.inputs) found.add(input);
  return found;
}

// Only calls that follow one another are merged. A module that is called twice thus shows twice,
// and the graph stays free of cycles.
function groupCalls(calls, open) {
  const nodes = [], nodeOf = new Map();
  for (const call of calls) {
    const module = visibleModule(call.layer, open);
    if (nodes.at(-1)?.module !== module || open.has(module)) nodes.push({ module, calls: [], inputs: new Set() });
    const node = nodes.at(-1);
    node.calls.push(call);
    nodeOf.set(call.site, node);
    for (const site of call.after) if (nodeOf.has(site) && nodeOf.get(site) !== node) node.inputs.add(nodeOf.get(site));
  }
  // A fused kernel stands at its first layer, and may read a later one: a BatchNorm that also adds the shortcut.
  for (const call of calls) {
    const node = nodeOf.get(call.site);
    for (const source of call.after.filter((site) => site > call.site).map((site) => nodeOf.get(site))) {
      if (source && !upstreamOf(source).has(node)) node.inputs.add(source);
    }
  }
  for (const node of nodes) node.closed = node.calls.some((call) => call.layer !== node.module);
  return nodes;
}

// A module's work over that of its longest chain: 1 for a chain, 4 for four equal branches.
function parallelism(calls) {
  const ends = new Map(), cost = (call) => Math.round(call.cost ?? 1);
  for (const call of calls) ends.set(call.site, cost(call) + Math.max(0, ...call.after.map((site) => ends.get(site) ?? 0)));
  const work = calls.reduce((sum, call) => sum + cost(call), 0);
  return { work, width: work / [...ends.values()].reduce((a, b) => Math.max(a, b), 1) };
}

// Open the modules that hold branches, those with most work off their longest chain first, for as long as the picture stays small.
function firstOpenModules(calls, most = Math.min(Math.max(64, calls.length / 8), 160)) {
  let open = new Set(["(top level)"]);
  const tryOpening = (modules) => {
    const wider = new Set([...open, ...modules]);
    if (wider.size > open.size && groupCalls(calls, wider).length <= most) open = wider;
  };
  const inside = Map.groupBy(calls.flatMap((call) => modulesAround(call.layer).map((module) => ({ module, call }))), ({ module }) => module);
  const widths = [...inside].map(([module, members]) => ({ module, ...parallelism(members.map(({ call }) => call)) }));
  const hidden = ({ work, width }) => work - work / width;
  for (const { module } of widths.filter(({ width }) => width > 1).sort((a, b) => hidden(b) - hidden(a)).slice(0, most)) {
    tryOpening([...modulesAround(module), module]);
  }
  for (let size = 0; open.size > size && groupCalls(calls, open).length < 6;) {
    size = open.size;
    for (const node of groupCalls(calls, open).filter((node) => node.closed)) tryOpening([node.module]);
  }
  return [...open];
}

// Gives each node a row and an x, and returns the edges, each as the points that it passes through.
function layOut(nodes, width, gap) {
  const rowOf = (node) => (node.row ??= Math.max(-1, ...[...node.inputs].map(rowOf)) + 1);
  for (const node of nodes) Object.assign(node, { row: rowOf(node), width, above: [], below: [] });
  const rows = [], edges = [];
  const place = (point) => {
    rows[point.row] ??= [];
    rows[point.row].push(point);
    return point;
  };
  for (const node of nodes) {
    place(node);
    for (const input of node.inputs) {
      const points = [input];
      for (let row = input.row + 1; row < node.row; row++) points.push(place({ row, width: 0, above: [], below: [] }));
      points.push(node);
      points.slice(1).forEach((point, at) => {
        point.above.push(points[at]);
        points[at].below.push(point);
      });
      edges.push(points);
    }
  }
  // Sweep down and up. Each point goes to the mean of its neighbours, and is pushed aside as little as may be.
  const settle = (row, side) => {
    for (const point of row) point.wish = point[side].length ? point[side].reduce((sum, other) => sum + other.x, 0) / point[side].length : point.x ?? 0;
    row.sort((a, b) => a.wish - b.wish);
    const blocks = [];
    let offset = 0;
    row.forEach((point, at) => {
      point.offset = offset += at ? (row[at - 1].width + point.width) / 2 + gap : 0;
      let block = { points: [point], sum: point.wish - offset };
      while (blocks.length && blocks.at(-1).sum / blocks.at(-1).points.length > block.sum / block.points.length) {
        const left = blocks.pop();
        block = { points: [...left.points, ...block.points], sum: left.sum + block.sum };
      }
      blocks.push(block);
    });
    for (const block of blocks) for (const point of block.points) point.x = block.sum / block.points.length + point.offset;
  };
  for (const side of ["above", "below", "above", "below", "above"]) {
    for (const row of side === "above" ? rows : rows.toReversed()) settle(row, side);
  }
  const points = rows.flat(), left = points.reduce((least, point) => Math.min(least, point.x - point.width / 2), Infinity);
  for (const point of points) point.x -= left - gap;
  return { edges, rows: rows.length, width: points.reduce((most, point) => Math.max(most, point.x + point.width / 2), 0) + gap };
}
