// The board of Schedule it yourself. It only moves operations: the server adds the waits, finds the races and predicts.
// Gives the function that takes each of the server's answers.
Lanework.board = (view, puzzle) => {
  const { operations } = puzzle, history = [];
  let plan, answer, send, moveId = 0, selected = null, aside = null;

  const laneOf = (index) => plan.lanes.findIndex((lane) => lane.includes(index));
  const awaitedBy = (index) => plan.waits.filter(([own]) => own === index).map(([, awaited]) => awaited);
  const asText = () => plan.lanes.map((lane) => lane.map((index) => [index, ...(plan.ownWaits ? awaitedBy(index) : [])].join("w")).join("-")).join("_").replace(/_+$/, "");

  function change(changes, undoable = true) {
    if (undoable) history.push(plan);
    plan = { ...plan, ...changes };
    moveId = Math.max(Date.now(), moveId + 1);
    aside = null;
    view.setAttribute("aria-busy", true);
    drawLanes();
    ask({ plan: asText(), ownWaits: plan.ownWaits, moveId });
  }

  // The page must hear of the move too, for its URL and for Run it. It gives the same answer, but takes longer.
  async function ask(move) {
    const query = new URLSearchParams({ puzzle: puzzle.name, plan: move.plan, own: move.ownWaits });
    const response = await fetch(`lanework/puzzle?${query}`).catch(() => null);
    if (response?.ok) show({ ...await response.json(), moveId: move.moveId });
    await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
    if (move.moveId === moveId) send(move);
  }

  function show(given) {
    if (given.moveId < moveId || JSON.stringify(given) === JSON.stringify(answer)) return; // Its plan has changed since, or is shown.
    answer = given;
    plan = given.plan;
    for (const draw of [drawLanes, drawScore, drawVerdict, drawCharts]) draw();
    view.setAttribute("aria-busy", false);
  }

  // Without a place, it goes after the last that comes earlier in the step, which by itself makes no deadlock.
  function move(index, lane, place) {
    if (!plan.lanes[lane] || place < 0) return;
    const lanes = plan.lanes.map((own) => own.filter((other) => other !== index));
    lanes[lane].splice(place ?? lanes[lane].findLastIndex((other) => other < index) + 1, 0, index);
    if (JSON.stringify(lanes) !== JSON.stringify(plan.lanes)) change({ lanes });
  }

  function toggleWait(own, awaited) {
    const others = plan.waits.filter((wait) => wait[0] !== own || wait[1] !== awaited);
    change({ waits: others.length < plan.waits.length ? others : [...others, [own, awaited]] });
  }

  function select(index) {
    selected = index;
    drawInspector();
    highlight();
  }

  function onKey(event, index) {
    const lane = laneOf(index), place = plan.lanes[lane].indexOf(index);
    const to = { ArrowUp: [lane - 1], ArrowDown: [lane + 1], ArrowLeft: [lane, place - 1], ArrowRight: [lane, place + 1] }[event.key];
    if (event.altKey || event.ctrlKey || event.metaKey || !(to || event.key === "w")) return;
    event.preventDefault();
    if (to) move(index, ...to);
    else inspector.querySelector("select")?.focus();
  }

  function dropAt(index, { clientX, clientY }) {
    const under = document.elementFromPoint(clientX, clientY), lane = rows.indexOf(under?.closest(".lw-lane"));
    if (lane < 0) return null;
    const boxes = plan.lanes[lane].filter((other) => other !== index).map((other) => chips[other].getBoundingClientRect());
    const place = boxes.filter((box) => box.bottom + 2 < clientY || (box.top - 2 <= clientY && box.left + box.width / 2 < clientX)).length;
    return { lane, place };
  }

  function drag(down, index) {
    if (down.button) return;
    if (down.shiftKey && plan.ownWaits && selected != null && selected !== index) {
      down.preventDefault();
      return toggleWait(selected, index);
    }
    const chip = chips[index], box = chip.getBoundingClientRect(), listening = new AbortController();
    const on = (name, listener) => window.addEventListener(name, listener, { signal: listening.signal });
    let ghost = null, drop = null;
    const mark = () => {
      const others = drop ? plan.lanes[drop.lane].filter((other) => other !== index) : [];
      for (const [lane, row] of rows.entries()) row.classList.toggle("lw-over", lane === drop?.lane);
      for (const [other, one] of chips.entries()) {
        one.dataset.drop = other === others[drop?.place] ? "before" : other === others.at(-1) && drop.place === others.length ? "after" : "";
      }
    };
    const end = (dropped) => {
      const to = dropped && drop;
      listening.abort();
      ghost?.remove();
      chip.classList.remove("lw-dragged");
      drop = null;
      mark();
      if (to) move(index, to.lane, to.place);
    };
    on("pointermove", (event) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY], origin = view.getBoundingClientRect();
      if (!ghost && Math.hypot(dx, dy) < 4) return;
      ghost ??= view.appendChild(Object.assign(chip.cloneNode(true), { className: "lw-chip lw-ghost", inert: true }));
      chip.classList.add("lw-dragged");
      Object.assign(ghost.style, { left: `${box.left - origin.left + dx}px`, top: `${box.top - origin.top + dy}px` });
      drop = dropAt(index, event);
      mark();
    });
    on("pointerup", () => end(true));
    on("pointercancel", () => end(false));
    on("keydown", (event) => event.key === "Escape" && end(false));
  }

  const chips = operations.map((operation, index) => element("div", {
    class: "lw-chip", role: "button", tabindex: 0, "data-operation": index, style: `--colour:${kindColour(operation)}`, title: describeOperation(operation, index),
    onfocus: () => select(index), onkeydown: (event) => onKey(event, index), onpointerdown: (event) => drag(event, index),
  }, element("span", {}, element("b", {}, String(index)), ` ${operation.title}`), element("small", {}, clip(operation.role, 16)), element("em")));
  const rows = puzzle.start.lanes.map((_, lane) =>
    element("div", { class: "lw-lane", role: "group", "aria-label": `lane ${lane}` }, element("span", {}, `lane ${lane}`), element("div")));
  const [needs, timeline] = [0, 1].map(() => element("div", { class: "lw-drawing", onclick: (event) => chips[event.target.closest("[data-operation]")?.dataset.operation]?.focus() }));
  const score = element("div", { class: "lw-cards" }), inspector = element("div", { class: "lw-inspector" });
  const verdict = element("div", { class: "lw-verdict", role: "status" });
  const tellAside = (text, state) => { aside = { text, state }; drawVerdict(); };
  const button = (text, title, onclick) => element("button", { title, onclick }, text);
  const undo = button("Undo", "Take back the last change", () => change(history.pop(), false));
  const ownWaits = element("input", { type: "checkbox", onchange: () => change({ ownWaits: ownWaits.checked, waits: [] }) });

  function drawLanes() {
    const focused = chips.find((chip) => chip === document.activeElement);
    for (const [lane, row] of rows.entries()) {
      const wanted = plan.lanes[lane].map((index) => chips[index]), shown = [...row.lastChild.children];
      if (wanted.length !== shown.length || wanted.some((chip, at) => chip !== shown[at])) row.lastChild.replaceChildren(...wanted);
    }
    for (const [index, chip] of chips.entries()) {
      const waits = awaitedBy(index).length ? `waits for ${awaitedBy(index).join(", ")}` : "";
      chip.lastChild.textContent = waits;
      chip.setAttribute("aria-label", [chip.title, `lane ${laneOf(index)}`, waits].filter(Boolean).join(", "));
    }
    ownWaits.checked = plan.ownWaits;
    undo.disabled = !history.length;
    focused?.focus();
    drawInspector();
  }

  function drawInspector() {
    const operation = operations[selected], adding = inspector.contains(document.activeElement);
    if (!operation) {
      return inspector.replaceChildren(element("span", { class: "lw-muted" }, "Drag an operation to another lane or place. Or reach it with Tab, and move it with the arrow keys.",
        plan.ownWaits && " Choose one to give it a wait."));
    }
    const candidates = [...operations.keys()].filter((other) => laneOf(other) !== laneOf(selected) && !awaitedBy(selected).includes(other));
    const waits = plan.ownWaits && element("span", { class: "lw-group" },
      element("select", { "aria-label": "Add a wait", title: "W comes here. Or Shift-click the operation to wait for.", onchange: (event) => toggleWait(selected, Number(event.target.value)) },
        element("option", { hidden: true }, "Add a wait for…"), candidates.map((other) => element("option", { value: other }, describeOperation(operations[other], other)))),
      awaitedBy(selected).map((other) => element("button", { "aria-label": `Remove the wait for ${other}`, onclick: () => toggleWait(selected, other) }, `${other} ×`)));
    const facts = [`${operation.name}, ${duration(operation.cost)} alone${operation.critical ? ", on the critical path" : ""}.`,
      operation.reads.length && `Reads ${operation.reads.join(" and ")}.`, `Writes ${clip(operation.writes.join(" and "), 90)}.`];
    inspector.replaceChildren(element("span", {}, element("b", {}, `${selected} ${operation.title}, ${operation.role}: `), facts.filter(Boolean).join(" ")), waits || "");
    if (adding) chips[selected].focus();
  }

  function highlight() {
    for (const mark of view.querySelectorAll("[data-operation]")) {
      const index = Number(mark.dataset.operation);
      mark.classList.toggle("lw-selected", index === selected);
      mark.classList.toggle("lw-needed", !!operations[selected]?.after.includes(index));
      mark.classList.toggle("lw-faulty", answer.faulty.includes(index));
    }
  }

  function drawVerdict() {
    verdict.dataset.state = aside?.state ?? answer.state;
    verdict.replaceChildren(...(aside ? [aside.text] : answer.messages).map((text) => element("p", {}, text)));
  }

  function drawCharts() {
    needs.replaceChildren(needsChart(operations, view.clientWidth));
    timeline.replaceChildren(predictedChart(puzzle, answer, view.clientWidth));
    highlight();
  }

  function drawScore() {
    const card = (title, kind, figure, note) => element("div", { class: `lw-card${kind === "predicted" ? " lw-predicted" : ""}` },
      element("h3", {}, title, element("small", {}, kind)), element("p", { class: "lw-figure" }, element("b", {}, figure)), element("p", {}, note));
    const gain = (us) => `${(puzzle.oneLane / us).toFixed(2)}× one lane's speed`;
    const notes = { deadlock: "it never ends", race: "it does not count: it has a race" };
    score.replaceChildren(
      card("Your plan", "predicted", answer.predicted ? duration(answer.predicted) : "–", notes[answer.state] ?? gain(answer.predicted)),
      card("Time to beat", "", duration(puzzle.target), gain(puzzle.target)),
      card("The planner", "predicted", duration(puzzle.planner), puzzle.plannerNote),
      card("Critical path", "bound", duration(puzzle.bound), "no plan can be faster"));
    score.firstChild.dataset.state = answer.state;
  }

  view.classList.add("lw-board");
  view.append(
    element("p", { class: "lw-origin" }, `${puzzle.task} `, element("span", { class: "lw-badge" }, puzzle.origin)), score,
    element("div", { class: "lw-needs" },
      element("div", { class: "lw-legend" }, element("b", {}, "Which operation needs which"), legendOf([...KIND_COLOURS]),
        element("span", { class: "lw-key" }, element("i", { style: "height:2px;vertical-align:middle;background:currentColor" }), "critical path")),
      needs),
    element("div", { class: "lw-toolbar" },
      element("label", { title: "At first, each wait that your lanes need is added for you" }, ownWaits, " I place the waits myself"),
      element("span", { class: "lw-spacer" }),
      element("span", { class: "lw-group" }, undo, button("Start over", "Put everything back on one lane", () => change(puzzle.start))),
      element("span", { class: "lw-group" }, button("Hint", "A nudge", () => tellAside(puzzle.hint, "open")),
        button("It cannot be done", "Claim that no plan beats the time", () => tellAside(puzzle.objection, puzzle.impossible ? "solved" : "open")),
        button("The planner's plan", "Put the planner's own plan on the board", () => change(puzzle.planners)))),
    element("div", { class: "lw-lanes" }, rows), inspector, timeline, verdict);
  whenWidthChanges(view, drawCharts);

  return (given, sender) => {
    send = sender;
    show(given);
  };
};
