// A lesson's two controls: the guess that unlocks its answer, and the player.
Lanework.widgets.guess = (node, { answer, key }) => {
  const buttons = [...node.querySelectorAll("button")], reveal = node.parentElement.querySelector(".lw-answer");
  const [state, save] = viewState(key, { choice: null });
  const guess = (choice) => {
    state.choice = choice;
    save();
    buttons.forEach((other, at) => {
      other.disabled = true;
      other.className = at === answer ? "lw-right" : at === choice ? "lw-wrong" : "";
    });
    reveal.querySelector(".lw-outcome").textContent = choice === answer ? "Right." : "Not quite.";
    reveal.hidden = false;
  };
  for (const [choice, button] of buttons.entries()) {
    button.addEventListener("click", () => { guess(choice); Lanework.mount(reveal); });
  }
  if (state.choice !== null) guess(state.choice);
};

Lanework.widgets.player = (node) => {
  const PLAY_MS = 14000, TICKS = 1000;
  const playback = () => channel(node).querySelector("[data-widget=timeline]").playback;
  const slider = element("input", { type: "range", min: 0, max: TICKS, value: 0, "aria-label": "Time in the step", oninput: () => { pause(); seek(at(slider.value / TICKS)); } });
  const play = element("button", { class: "lw-primary", onclick: () => (frame ? pause() : start()) }, "Play");
  const status = element("div", { class: "lw-now", role: "status" }, "Press Play, or step from one kernel to the next.");
  const at = (share) => playback().range()[0] + share * (playback().range()[1] - playback().range()[0]);
  let now = -1, frame = null;

  function seek(us) {
    now = us;
    const [from, to] = playback().range(), running = playback().show(us);
    slider.value = ((us - from) / (to - from)) * TICKS;
    status.replaceChildren(element("b", {}, `${duration(us)}: ${running.length} running`), ` ${running.join(", ")}`);
  }
  function pause() {
    frame = cancelAnimationFrame(frame);
    play.textContent = "Play";
  }
  function start() {
    const first = slider.value >= TICKS ? 0 : slider.value / TICKS, began = performance.now();
    const tick = () => {
      const share = Math.min(first + (performance.now() - began) / PLAY_MS, 1);
      if (!node.isConnected) return;
      seek(at(share));
      if (share < 1) frame = requestAnimationFrame(tick);
      else pause();
    };
    play.textContent = "Pause";
    tick();
  }
  function step(sign) {
    const moments = playback().moments.toSorted((a, b) => a - b);
    pause();
    seek((sign > 0 ? moments.find((us) => us > now) : moments.findLast((us) => us < now)) ?? Math.max(now, 0));
  }
  node.append(element("div", { class: "lw-toolbar" }, play,
    element("span", { class: "lw-group" }, element("button", { onclick: () => step(-1) }, "‹ Back"), element("button", { onclick: () => step(1) }, "Step ›")),
    slider), status);
};
