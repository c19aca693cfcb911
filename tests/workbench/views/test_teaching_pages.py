"""Schedule it yourself, What if, Network and the lessons, in Chromium."""

import re
from itertools import pairwise

import pytest

from lanework.workbench.present.lessons.deck import LESSONS
from lanework.workbench.present.lessons.knobs import shipped_predictions
from lanework.workbench.store import recorded_run
from tests.browsing import PLOT, click_bar, downloaded, drawn, expect, faint_bars, press, slow_link, visit

pytestmark = pytest.mark.browser


def chip(page, operation):
    return page.locator(f'.lw-lanes [data-operation="{operation}"]')


def choose(page, box, option):
    page.get_by_role("combobox", name=box).fill(option)
    page.get_by_role("option", name=option).first.click()


def test_a_student_solves_a_puzzle_meets_a_race_and_a_deadlock_and_runs_the_plan(page, new_page, url):
    page.goto(f"{url}schedule-it-yourself")
    verdict, run_it = page.locator(".lw-verdict"), page.get_by_role("button", name="Run it")
    expect(verdict).to_contain_text("to go")
    chip(page, 0).drag_to(page.get_by_role("group", name="stream 1"))
    expect(chip(page, 2)).to_contain_text("waits for 0")
    for operation, presses in {1: 2, 15: 2, 2: 1, 14: 1, 10: 1, 16: 1}.items():
        chip(page, operation).focus()
        for _ in range(presses):
            page.keyboard.press("ArrowDown")
    expect(verdict).to_contain_text("Solved")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(verdict).to_contain_text("10 is behind 16 on lane 1")
    expect(run_it).to_be_disabled()
    for _ in range(2):
        press(page, "Undo")
    expect(verdict).to_contain_text("Solved")

    page.get_by_label("I place the waits").check()
    expect(verdict).to_contain_text("may read the output of right before 1 (right, forward) on stream 2")
    chip(page, 2).click()
    page.get_by_label("Add a wait").select_option("1")
    expect(verdict).not_to_contain_text("the output of right")
    chip(page, 6).click()
    chip(page, 2).click(modifiers=["Shift"])
    page.wait_for_url("**6w2*")
    classmate = new_page()
    classmate.goto(page.url)
    expect(classmate.locator(".lw-verdict")).to_have_text(verdict.text_content())
    expect(classmate.get_by_role("button", name="Run it")).to_be_disabled()
    classmate.goto(f"{url}schedule-it-yourself?puzzle=frozen-blocks&plan=0-1")
    expect(classmate.get_by_role("alert")).to_contain_text("operation 2 nowhere")
    press(classmate, "It cannot be done")
    expect(classmate.locator(".lw-verdict")).to_contain_text("Right.")
    classmate.goto("about:blank")

    page.get_by_label("I place the waits").uncheck()
    run_it.click()
    expect(page.locator(".lw-measured")).to_contain_text("Numerical check: bit-identical", timeout=180_000)
    expect(page.locator(".lw-measured h2")).to_contain_text("was predicted")
    expect(page.locator(".lw-measured h2")).to_be_in_viewport()
    assert "schedule-it-yourself" in page.url


def test_a_student_follows_the_hints_with_several_operations_at_once_and_keeps_everything_on_a_reload(
    page, url, tmp_path
):
    page.set_viewport_size({"width": 1024, "height": 768})
    page.goto(f"{url}schedule-it-yourself?puzzle=two-micro-batches&large=True")
    verdict, hints, cards = page.locator(".lw-verdict"), page.locator(".lw-hints"), page.locator(".lw-cards")
    press(page, "Hint")
    press(page, "Another hint")
    expect(hints).to_contain_text("Move 12 to 26 to stream 1")
    expect(page.get_by_role("img", name="Dependencies between the operations")).to_be_in_viewport(ratio=1)
    chip(page, 12).click()
    chip(page, 24).click(modifiers=["Shift"])
    page.keyboard.press("Shift+ArrowRight")
    chip(page, 26).click(modifiers=["ControlOrMeta"])
    chip(page, 20).drag_to(page.get_by_role("group", name="stream 2"))
    page.keyboard.press("ArrowUp")
    expect(verdict).to_contain_text("Solved")
    expect(page.get_by_text("3. Two micro-batches ✓")).to_be_visible()
    plan = f"{'-'.join(map(str, [*range(12), 27]))}_{'-'.join(map(str, range(12, 27)))}"
    press(page, "Copy link")
    link = f"{url}schedule-it-yourself?puzzle=two-micro-batches&plan={plan}"
    expect(page.get_by_label("The link to this plan")).to_have_value(link)
    expect(page.locator(".lw-link")).to_contain_text("Copied")
    page.wait_for_url(f"**plan={plan}*")
    script = downloaded(page, tmp_path, page.get_by_role("link", name="Export as PyTorch"))
    assert script.name == "two_micro_batches.py" and "stream0.wait_event(done_25)" in script.read_text()

    page.get_by_text("4. Frozen blocks").click()
    expect(verdict).to_contain_text("to go")
    assert cards.inner_text().count("121 µs") == 1  # Neither the planner's time nor the critical path's.
    expect(page.locator(".lw-drawing").last).not_to_contain_text("critical path")
    press(page, "Hint")
    press(page, "It cannot be done")
    expect(page.get_by_text("4. Frozen blocks ✓")).to_be_visible()
    page.reload()
    expect(verdict).to_contain_text("Right.")
    expect(hints).to_contain_text("Follow the arrows")
    assert cards.inner_text().count("121 µs") == 3
    expect(page.locator(".lw-board")).to_have_css("font-size", "20px")

    page.get_by_text("1. Fork and join").click()
    expect(verdict).to_contain_text("to go")
    press(page, "The planner's plan")
    expect(verdict).to_contain_text("This is the planner's own plan")
    page.get_by_label("I place the waits").check()
    page.wait_for_url("**waits=mine*")
    expect(verdict.get_by_text("Race:").first).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("1. Fork and join ✓")).to_have_count(0)
    keys_and_waits = [
        ("w 1 4 Enter", "14"),
        ("W ArrowDown ArrowDown Enter", "1, 14"),
        ("w End ArrowUp x Enter", "1, 14, 15"),
        ("w 1 0 Escape w 3 Enter 9 9 Enter Escape w Enter ArrowUp Tab", "1, 14, 15"),  # None of these adds a wait.
        ("w 1 7 Backspace 6 Enter", "1, 14, 15, 16"),
    ]
    for keys, waits in keys_and_waits:
        chip(page, 17).focus()
        for key in keys.split():
            page.keyboard.press(key)
        expect(chip(page, 17)).to_have_accessible_name(re.compile(f"stream 0, waits for {waits}$"))


def test_what_if_forgets_its_changes_with_the_run_and_says_what_it_cannot_predict(page, url):
    visit(page, f"{url}what-if?run=recorded-not-a-cnn-mini-transformer&layer=blocks.0.linear2&speed=0.5")
    assert float(re.search(r"([\d.]+)× as fast", page.locator(".lw h1").inner_text())[1]) <= 1
    choose(page, "Run to show", "not a CNN: gan")
    expect(page.locator(".lw h1")).to_have_text("Move a control to ask what if.")
    assert "speed" not in page.url and "layer" not in page.url
    page.goto(f"{url}what-if?run=recorded-batch-parallel-lenet-cpu")
    expect(page.get_by_text("This run trained on a CPU, so the page starts from a prediction")).to_be_visible()
    expect(page.locator(".lw-plot")).to_contain_text("PREDICTED · batch-parallel")
    expect(page.get_by_text("the simulator cannot reproduce how batch-parallel places its operations")).to_be_visible()
    expect(page.get_by_role("slider", name="Streams")).to_be_disabled()
    expect(page.locator(".lw h1")).to_have_text("Move a control to ask what if.")


def test_no_change_is_lost_on_a_slow_link_and_back_undoes_one_change_at_a_time(page, url):
    """Neither a poll nor a second change may restore the URL and the controls from before the first change."""
    start, heading = f"{url}what-if?run=recorded-not-a-cnn-mini-transformer&speed=0.5", page.locator(".lw h1")
    visit(page, start)
    slowed = heading.inner_text()
    expect(page.get_by_text("median error")).to_be_visible()
    with slow_link(page) as wait_for_message:
        choose(page, "Run to show", "not a CNN: gan")
        wait_for_message()
        wait_for_message()
    expect(heading).to_have_text("Move a control to ask what if.")
    assert page.url == (second := f"{url}what-if?run=recorded-not-a-cnn-gan")
    page.go_back()
    expect(heading).to_have_text(slowed)
    assert page.url == start
    page.go_forward()
    expect(heading).to_have_text("Move a control to ask what if.")
    with slow_link(page) as wait_for_message:
        for label in ("Streams", "Batch", "Its speed"):
            page.get_by_role("slider", name=re.compile(f"^{label}")).press("ArrowLeft")
            wait_for_message()
    expect(page.locator(".lw-plot")).to_contain_text(re.compile("PREDICTED · batch 16, 5 streams.* its speed"))
    assert page.url.startswith(f"{second}&lanes=5&batch=16&speed=")


def test_the_graph_and_the_timeline_keep_one_selection(page, url):
    visit(page, f"{url}network?run=recorded-branchy-depth-1-branches-3-b512")
    picked, details = page.locator(".lw-picked"), page.locator(".lw-details")
    page.locator(".lw-node[data-module=classifier]").click()
    click_bar(page, ["stem · backward"])
    expect(picked).to_have_attribute("data-module", "stem")
    assert faint_bars(page) == 0
    choose(page, "Schedule", "serial")
    expect(page.get_by_role("status")).to_contain_text("highlighted in stem")
    expect(picked).to_have_attribute("data-module", "stem")
    expect(details).to_be_hidden()

    page.locator(".lw-node[data-module='block1.0']").press("Enter")
    faint = faint_bars(page)
    page.keyboard.press("-")
    expect(picked).to_have_attribute("data-module", "block1")
    assert 0 < faint_bars(page) < faint
    page.get_by_label("Open block1").press(" ")
    assert picked.count() > 3
    press(page, "Clear the selection")
    expect(picked).to_have_count(0)

    visit(page, f"{url}network?run=recorded-resnet18-b32&schedule=branch-parallel%2Bown-kernels")
    shortcut = page.locator(".lw-node[data-module='layer2.0.downsample']").evaluate(
        """(box) => { const { e, f } = box.transform.baseVal[0].matrix, { width, height } = box.getBBox();
          return [...box.parentNode.querySelectorAll(":scope > path")].map((edge) => edge.getPointAtLength(0))
            .filter(({ x, y }) => Math.hypot(x - e - width / 2, y - f - height) < 2).length; }"""
    )
    assert shortcut == 1  # It leads on, though the BatchNorm that adds it comes earlier in the network.

    visit(page, f"{url}network?run=recorded-hrnet-w18-b16")
    in_view = page.locator(".lw-node[data-module*='.branches.']").evaluate_all(
        """(all) => all.filter((node) => { const { x, y, width, height } = node.getBoundingClientRect();
          return node.contains(document.elementFromPoint(x + width / 2, y + height / 2)); }).length"""
    )
    assert in_view >= 3
    lanes = recorded_run("hrnet-w18-b16").result("branch-parallel").lanes
    expect(page.locator(".lw-crowding")).to_contain_text(f"on {lanes} streams")


# Returns what is wrong with the slide in view: parts that are out of the window or on top of each other, and tiny text.
SLIDE_FAULTS = """async () => {
  const slide = document.querySelector(".lw-lesson:not([hidden]) .lw-slide:not([hidden])");
  while (slide.querySelector("[data-widget]:not([data-drawn])")) await new Promise((later) => setTimeout(later, 10));
  slide.querySelector(".lw-choices button")?.click();
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  const faults = [], box = (node) => node.getBoundingClientRect();
  for (const page of document.querySelectorAll("html, [data-testid=stMain]"))
    if (page.scrollHeight > page.clientHeight || page.scrollWidth > page.clientWidth) faults.push("the page scrolls");
  const parts = [document.querySelector(".lw-deck-bar"), ...slide.querySelectorAll(`h2, :scope > p, .lw-choices,
    .lw-feedback, .lw-bars, pre, .lw-recap, .lw-onward, .lw-box-graph, .lw-chart-box > svg, .lw-plot, .lw-legend,
    .lw-knob-controls, [data-widget=player], footer`)];
  for (const [index, part] of parts.entries()) {
    const a = box(part), name = part.getAttribute("class") ?? part.tagName;
    if (a.left < 0 || a.right > innerWidth || a.bottom > innerHeight || a.height < 10) faults.push(`${name} is cut`);
    const isClipped = part.scrollHeight > a.height + 3 || (part.scrollWidth > a.width + 3 && name !== "lw-box-graph");
    if (part instanceof HTMLElement && isClipped) faults.push(`${name} overflows`);
    for (const b of parts.slice(index + 1).map(box))
      if (a.bottom > b.top + 1 && b.bottom > a.top + 1 && a.right > b.left + 1 && b.right > a.left + 1)
        faults.push(`${name} covers another part`);
  }
  for (const text of slide.querySelectorAll("svg text")) {
    const size = parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a;
    if (size < 11) faults.push(`"${text.textContent}" is ${size} px`);
    if (!text.closest(".lw-box-graph") && box(text).right > innerWidth) faults.push(`"${text.textContent}" is cut`);
  }
  return faults.map((fault) => `${location.href}: ${fault}`);
}"""


def slide(page):
    return page.locator(".lw-slide:visible")


def faults_of_every_slide(page):
    """Go through all the lessons as a lecturer does, with the arrow key and each last slide's button."""
    faults = []
    for lesson in LESSONS:
        expect(page.locator(".lw-deck h1")).to_have_text(f"{lesson.number}. {lesson.title}")
        count = page.locator(".lw-slide-links a").count()
        for number in range(1, count + 1):
            assert slide(page).locator(".lw-slide-number").inner_text() == f"{number} / {count}"
            faults += page.evaluate(SLIDE_FAULTS)
            page.keyboard.press("ArrowRight")
        if lesson != LESSONS[-1]:
            slide(page).get_by_role("button", name="Next lesson").click()
    return faults


def test_every_slide_fits_a_projector_in_the_workbench_and_in_large_type_offline(page, url, tmp_path):
    page.set_viewport_size({"width": 1024, "height": 768})
    visit(page, f"{url}learn")
    assert faults_of_every_slide(page) == []
    page.get_by_label("Large type").check()  # The last lesson has the most streams, and the least room.
    for link in page.locator(".lw-slide-links a").all():
        link.click()
        assert page.evaluate(SLIDE_FAULTS) == []

    page.get_by_text("Download").click()
    file = downloaded(page, tmp_path, page.get_by_role("link", name="All lessons"))
    page.context.set_offline(True)
    visit(page, file.as_uri())
    page.get_by_label("Large type").check()
    assert faults_of_every_slide(page) == []
    expect(slide(page).get_by_role("link", name="Open a network")).to_have_attribute("href", f"{url}caffe")

    page.goto(f"{file.as_uri()}#lesson=large-batches&slide=6")
    readout, timelines = slide(page).locator(".lw-readout"), slide(page).locator(".lw-chart-box")
    predictions = shipped_predictions().knobs["googlenet-batch"]
    for batch in (16, 32):
        slide(page).get_by_role("slider", name="Batch").press("ArrowRight")
        serial, parallel = predictions[batch].serial, predictions[batch].parallel
        expect(readout).to_contain_text(f"{serial.step_ms / parallel.step_ms:.2f}× predicted")
        expect(timelines.locator("rect[fill]")).to_have_count(len(serial.spans) + len(parallel.spans))
    expect(readout).to_contain_text("Measured on a GPU: 1.44×")


def test_a_linked_slide_asks_its_question_again_and_plays_its_graph_with_its_timeline(page, url):
    page.set_viewport_size({"width": 1024, "height": 768})
    visit(page, f"{url}learn?lesson=streams-and-events&large=True#slide=3")
    expect(page.get_by_label("Large type")).to_be_checked()
    answer = slide(page).get_by_text("0.406 ms")
    for guess, outcome in (("No faster", "Not quite."), ("About 1.5×", "Right.")):
        expect(answer).to_be_hidden()
        slide(page).get_by_role("button", name=guess).click()
        expect(slide(page).get_by_role("status")).to_contain_text(outcome)
        expect(answer).to_be_visible()
        press(page, "Ask again")

    press(page, "Next")
    assert page.url.endswith("#slide=4")
    page.reload()
    drawn(page)
    running = slide(page).locator(".lw-running")
    for _ in range(3):
        press(page, "Next kernel")
    expect(running).to_have_text("stem")
    press(page, "Play")
    expect(running.filter(has_text="block1").first).to_be_in_viewport(ratio=1)
    press(page, "Pause")
    expect(slide(page).locator(".lw-cursor")).to_be_in_viewport(ratio=1)

    # The slide says that a click on a gap gives its cause, and names two causes.
    kernels = recorded_run("branchy-depth-1-branches-3-b512").result("branch-parallel").timeline
    details, causes = slide(page).locator(".lw-details"), set()
    for lane in (1, 2):
        own = sorted((kernel for kernel in kernels if kernel.lane == lane), key=lambda kernel: kernel.start_us)
        for gap in ((a.end_us, b.start_us) for a, b in pairwise(own) if b.start_us - a.end_us > 10):
            x, y = page.evaluate(
                f"""([ms, row]) => {{ const {{ xaxis }} = {PLOT}._fullLayout;
                  const {{ y, height }} = {PLOT}.querySelectorAll(".ytick text")[row].getBoundingClientRect();
                  return [{PLOT}.getBoundingClientRect().x + xaxis._offset + xaxis.l2p(ms), y + height / 2]; }}""",
                [sum(gap) / 2e3, 1 + lane],
            )
            page.mouse.click(x, y)
            expect(details).to_contain_text(f"stream {lane} was idle")
            expect(details).to_be_in_viewport(ratio=1)
            causes.add(details.locator("dd").first.inner_text().split()[0])
            page.keyboard.press("Escape")
            expect(details).to_be_hidden()
    assert causes == {"waiting", "ready,"}
    click_bar(page, ["stem · forward"])
    expect(details).to_be_in_viewport(ratio=1)
    box = details.bounding_box()
    assert box["y"] + box["height"] <= page.locator(".lw-plot").bounding_box()["y"]

    page.keyboard.press("PageDown")
    press(page, "Next kernel")
    expect(running).to_have_text("stem")
    slide(page).get_by_role("slider").fill("300")
    expect(running).to_have_text(["branch A", "branch B", "branch C"])
    page.locator(".lw-slide-links a").last.click()
    slide(page).get_by_role("link", name="Solve the puzzle").click()
    expect(page.locator(".lw-board")).to_contain_text("Three branches")
