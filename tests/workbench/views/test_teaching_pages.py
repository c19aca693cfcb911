"""Schedule it yourself, What if, Network and the lessons, in Chromium."""

import re

import pytest

from lanework.workbench.store import recorded_run
from tests.browsing import click_bar, downloaded, drawn, expect, faint_bars, guess_right, press, slow_link, visit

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
    expect(page.get_by_text("No prediction for batch-parallel: this run is on CPU threads")).to_be_visible()
    press(page, "Open a recorded GPU run")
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
        for slider in page.get_by_test_id("stMain").get_by_role("slider").all():
            slider.press("ArrowLeft")
            wait_for_message()
    expect(page.locator(".lw-plot")).to_contain_text(re.compile("PREDICTED · 5 streams.* its speed"))
    assert page.url.startswith(f"{second}&lanes=5&speed=")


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


def test_large_type_is_legible_on_a_projector_and_the_details_cover_no_lane(page, url):
    page.set_viewport_size({"width": 1024, "height": 768})
    visit(page, f"{url}learn?lesson=streams-and-events&large=True")
    guess_right(page)
    drawn(page)
    sizes = "(all) => all.map((text) => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"
    assert min(page.locator(".lw-graph text, .lw-plot text").evaluate_all(sizes)) >= 12
    click_bar(page, ["stem · forward"])
    expect(page.locator(".lw-details")).to_be_in_viewport(ratio=1)
    box = page.locator(".lw-details").bounding_box()
    bars = page.locator(".lw-plot .barlayer .point").evaluate_all("(all) => all.map((b) => b.getBoundingClientRect())")
    assert all(bar["bottom"] <= box["y"] or bar["top"] >= box["y"] + box["height"] for bar in bars)
    page.get_by_label("Critical path").check()  # One more fact in each timeline's heading, which must wrap.
    expect(page.locator(".lw-plot")).to_contain_text("of the time")
    ends = page.locator(".lw-plot .annotation").evaluate_all("(all) => all.map((a) => a.getBoundingClientRect().right)")
    assert max(ends) < 1024
