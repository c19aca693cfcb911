"""Moving about a timeline and selecting in it, in Chromium. The HTML reports have the same widget as the pages."""

import itertools
import math
import re
from xml.etree import ElementTree

import pytest

from lanework.engine.analysis.overlap import overlap_of
from lanework.engine.analysis.traces.events import TimeWindow
from lanework.workbench.present.trace_view import TraceView
from lanework.workbench.reports import RUN_FORMATS, TRACE_FORMATS
from lanework.workbench.store import recorded_run
from tests.browsing import PLOT, downloaded, expect, faint_bars, press
from tests.traces import DATA_LOADER, MIXED, host, launched, step_marker, trace_of

pytestmark = pytest.mark.browser

SMALL = "branchy-depth-1-branches-3-b512"
# Returns the point on the page of a time on a row. The panel is the first whose heading starts with `title`.
POINT = f"""([title, row, us]) => {{
  const {{ xaxis, yaxis, annotations }} = {PLOT}.layout, [from, to] = xaxis.range;
  const top = annotations.find(({{ text }}) => text.startsWith(`<b>${{title}}<`)).y;
  const y = yaxis.tickvals.find((y, index) => y > top && yaxis.ticktext[index].startsWith(row));
  const area = () => {PLOT}.querySelector(".nsewdrag").getBoundingClientRect();
  scrollBy(0, area().top + y - 200);
  return [area().left + ((us / 1000 - from) / (to - from)) * area().width, area().top + y]; }}"""


def open_report(page, folder, content):
    (folder / "report.html").write_bytes(content)
    page.goto((folder / "report.html").as_uri())
    page.wait_for_selector("[data-widget=timeline][data-drawn]")


def open_run(page, folder, name=SMALL):
    run = recorded_run(name)
    open_report(page, folder, RUN_FORMATS[".html"].write(run))
    return run


def open_trace(page, folder, *events, step=None):
    open_report(page, folder, TRACE_FORMATS[".html"].write(TraceView.of("t.json", trace_of(*events), step)))


def point(page, title, row, time_us):
    return page.evaluate(POINT, [title, row, time_us])


def click_kernel(page, schedule, kernel):
    page.mouse.click(*point(page, schedule, f"stream {kernel.lane}", kernel.start_us + kernel.duration_us / 2))


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def view_us(page):
    """Return the range in view, once the next frame has been drawn."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return [1000 * ms for ms in page.evaluate(f"{PLOT}.layout.xaxis.range")]


def marks(page, kind, name):
    return page.evaluate(f"{PLOT}.layout.{kind}.filter((mark) => mark.name === '{name}')")


def bar_names(page):
    return page.locator(".lw-plot .textpoint text").all_text_contents()


def test_the_keys_the_wheel_and_the_overview_move_the_view(page, tmp_path):
    open_trace(page, tmp_path, *MIXED)
    whole = view_us(page)
    page.mouse.move(*point(page, "GPU 0", "stream 7", 1500))
    page.keyboard.press("w")
    start, end = view_us(page)
    assert (start, end - start) == pytest.approx((500, whole[1] / 1.5), abs=4)  # The time under the mouse stays put.
    page.keyboard.press("a")
    assert view_us(page)[0] == pytest.approx(start - (end - start) / 5, abs=1)
    page.keyboard.press("d")
    page.keyboard.press("s")
    assert view_us(page) == pytest.approx(whole, abs=1)

    page.keyboard.down("Control")
    page.mouse.wheel(0, -400)
    page.keyboard.up("Control")
    page.wait_for_function("location.hash.includes('range')")
    start, end = view_us(page)
    assert end - start == pytest.approx(whole[1] / 4, abs=1)
    strip, frame = (page.locator(f".lw-overview-{part}").bounding_box() for part in ("strip", "frame"))
    assert (frame["x"] - strip["x"]) / strip["width"] == pytest.approx(start / whole[1], abs=0.01)
    assert frame["width"] / strip["width"] == pytest.approx(0.25, abs=0.01)
    drag(page, (frame["x"] + 50, frame["y"] + 5), (strip["x"] - 30, frame["y"] + 5))
    assert view_us(page) == pytest.approx([0, end - start], abs=1)

    page.mouse.move(*point(page, "GPU 0", "stream 7", 100))
    page.get_by_label("Find a layer or kernel").press_sequentially("dw")
    scrolled = page.evaluate("scrollY")
    page.mouse.wheel(0, 50)
    page.wait_for_function(f"scrollY > {scrolled}")
    assert view_us(page) == pytest.approx([0, end - start], abs=1)


def test_zooming_in_names_the_bars_and_leaves_nothing_merged(page, tmp_path):
    tiny = [host("tiny", 1000 + 2 * n, 1001 + 2 * n, "kernel") for n in range(700)]
    open_trace(page, tmp_path, launched(0, 10, 20, "brief"), launched(6, 20, 5000, "long"), *tiny)
    merged = page.locator(".lw-plot .shape-group path[fill-rule=nonzero]")
    assert bar_names(page) == ["long"] and merged.count() > 0
    for shown_ms, names in (([0, 0.04], {"brief", "long"}), ([4, 4.1], {"long"})):
        page.evaluate(f"Plotly.relayout({PLOT}, {{'xaxis.range': {shown_ms}}})")
        assert {"brief", "long"} & set(bar_names(page)) == names and merged.count() == 0


def test_a_range_gives_its_length_its_overlap_and_its_kernels_by_time(page, tmp_path):
    open_trace(page, tmp_path, *MIXED)
    drag(page, point(page, "GPU 0", "stream 7", 1000), point(page, "GPU 0", "stream 20", -20))
    details = page.locator(".lw-details")
    expect(details).to_contain_text(re.compile(r"Length(99\d µs|1 ms), from 0 µs"))
    expect(details).to_contain_text("Busy800 µs")
    expect(details).to_contain_text("Overlap100 µs with two or more at once, 13% of the busy time")
    assert details.locator("tbody tr").all_inner_texts() == [
        "gemm\t2\t500 µs\t56%",
        "ncclDevKernel_AllReduce\t1\t400 µs\t44%",
    ]
    page.reload()
    expect(details).to_contain_text("Busy800 µs")
    press(page, "Zoom to it")
    assert view_us(page)[1] == pytest.approx(1100, abs=10)


def test_a_traces_gaps_say_why_and_its_launches_have_arrows(page, tmp_path):
    open_trace(page, tmp_path, *MIXED)
    details = page.locator(".lw-details")
    assert page.evaluate(f"{PLOT}.data.find((trace) => trace.uid === 'launches').x.length") == 3 * 4
    page.mouse.move(*point(page, "GPU 0", "stream 7", 1500))
    expect(page.locator(".lw-gap-tooltip")).to_have_text("Idle for 2 ms: the CPU was late")
    for row, time_us, words in (
        ("stream 7", 1500, f"most of that time in {DATA_LOADER}"),
        ("stream 7", 500, "just after ncclDevKernel_AllReduce on stream 20 ended"),
        ("stream 20", 1500, "no work left"),
        ("stream 7", 2960, "Launched bycudaLaunchKernel (thread 99), 90 µs before it started"),
    ):
        page.mouse.click(*point(page, "GPU 0", row, time_us))
        expect(details).to_contain_text(words)
    (arrow,) = marks(page, "annotations", "launch")
    assert (arrow["ax"], arrow["x"]) == pytest.approx((2.8125, 2.9))  # The window starts at 10 µs.
    assert arrow["ay"] < arrow["y"]
    details.get_by_role("link", name="cudaLaunchKernel").click()
    expect(details).to_contain_text("Launchedrelu (stream 7)")


def test_a_step_reaches_launches_from_before_its_window(page, tmp_path):
    steps = [step_marker(1, 0, 50), step_marker(2, 50, 100), host("aten::mm", 55, 70)]
    open_trace(page, tmp_path, steps, launched(5, 20, 1000), launched(60, 1000, 2000, "gemm"), step="2")
    page.mouse.click(*point(page, "GPU 0", "stream 7", 500))
    page.locator(".lw-details").get_by_role("link", name="cudaLaunchKernel").click()
    expect(page.locator(".lw-details")).to_contain_text("Insideaten::mm")
    assert view_us(page)[0] <= -940 < view_us(page)[1]


def test_a_runs_kernel_gap_and_range_agree_with_the_run(page, tmp_path):
    run = open_run(page, tmp_path)
    result, details = run.result("branch-parallel"), page.locator(".lw-details")

    def longest(schedule, words):
        kernels = run.result(schedule).timeline
        own = [k for k in kernels if (k.layer, k.phase) == ("block1.1.0", "backward") and words in k.name]
        return max(own, key=lambda kernel: kernel.duration_us)

    kernel = longest("branch-parallel", "cutlass")
    click_kernel(page, "branch-parallel", kernel)
    expect(details).to_contain_text("Twin in serial")
    twin_starts_ms = [longest(name, "cutlass").start_us / 1e3 for name in ("serial", "eager")]
    assert sorted(twin["x0"] for twin in marks(page, "shapes", "twin")) == pytest.approx(sorted(twin_starts_ms))
    assert [pointer["text"][:7] for pointer in marks(page, "annotations", "twin")] == ["twin at"]  # eager's is far off.
    (launch,) = (launch for launch in result.plan if launch.operation == kernel.operation)
    ends_us = [max(k.end_us for k in result.timeline if k.operation == awaited) for awaited in launch.waits]
    assert ends_us and sorted(1e3 * wait["ax"] for wait in marks(page, "annotations", "wait")) == pytest.approx(ends_us)
    expect(page.locator(".lw-rows [aria-current]")).to_contain_text("block1.1.0")
    picture = ElementTree.parse(downloaded(page, tmp_path, page.locator("[data-widget=timeline]").get_by_text("SVG")))
    assert "block1.1.0" in "".join(picture.getroot().itertext())

    page.mouse.click(*point(page, "branch-parallel", f"stream {kernel.lane}", max(ends_us) - 10))
    awaited = next(k for k in result.timeline if k.end_us == max(ends_us))
    expect(details).to_contain_text(f"waiting for {awaited.layer} on stream {awaited.lane}")

    press(page, "Measure")
    total = overlap_of(TimeWindow(k.start_us, k.end_us) for k in result.timeline)
    expect(details).to_contain_text(f"{total.share:.0%} of the busy time")
    expect(details).to_contain_text(f"Kernels{len(result.timeline)}")

    timeline, table = (page.locator(f"[data-widget={name}]").bounding_box() for name in ("timeline", "layers"))
    assert table["x"] >= timeline["x"] + timeline["width"] and table["y"] == timeline["y"]
    page.locator(".lw-rows td", has_text="classifier").click()
    assert faint_bars(page) > 0


def test_a_pipelined_schedule_has_a_twin_for_each_fragment(page, tmp_path):
    run = open_run(page, tmp_path, "cifar-quick-b256-f2")
    kernel = next(k for k in run.baseline.timeline if (k.layer, k.phase) == ("pool1", "backward") and k.duration_us > 9)
    click_kernel(page, "serial", kernel)
    expect(page.locator(".lw-details")).to_contain_text(re.compile(r"Twin in pipelined[\d.]+ µs in 2 kernels"))


def test_on_a_phone_a_vertical_swipe_scrolls_and_a_pinch_zooms(browser, tmp_path):
    with browser.new_context(viewport={"width": 390, "height": 700}, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        open_trace(page, tmp_path, *MIXED)
        session, whole = phone.new_cdp_session(page), view_us(page)

        def touch(*paths):
            for step in range(6):
                points = [{"x": x + dx * step / 5, "y": y + dy * step / 5} for x, y, dx, dy in paths]
                kind = "touchMove" if step else "touchStart"
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        x, y = point(page, "GPU 0", "stream 7", 1500)
        page.touchscreen.tap(x, y)
        expect(page.locator(".lw-details")).to_contain_text("the CPU was late")
        x, y = point(page, "GPU 0", "stream 7", 1500)
        touch((x - 30, y, -30, 0), (x + 30, y, 30, 0))
        start, end = view_us(page)
        assert end - start == pytest.approx(whole[1] / 2, rel=0.05)
        touch((x, y, -60, 0))
        moved = view_us(page)
        assert moved[0] > start
        scrolled = page.evaluate("scrollY")
        touch((x, y, 0, -150))
        page.wait_for_function(f"scrollY > {scrolled + 50}")
        assert view_us(page) == moved


def test_every_layer_gets_its_own_colour_which_shows_on_both_themes(page, tmp_path):
    run = recorded_run(SMALL)
    kernels = [k.model_copy(update={"layer": f"layer{n % 30}"}) for n, k in enumerate(run.baseline.timeline)]
    run = run.model_copy(update={"results": (run.baseline.model_copy(update={"timeline": kernels}),)})
    open_report(page, tmp_path, RUN_FORMATS[".html"].write(run))
    page.get_by_label("Colour by").select_option("layer")
    to_oklab = """(keys) => keys.map((key) => {
      key.style.color = `oklab(from ${key.style.background} l a b)`;
      return getComputedStyle(key).color.match(/[-\\d.e]+/g).map(Number); })"""
    colours = page.locator("[data-widget=timeline] .lw-key i").evaluate_all(to_oklab)
    assert len(colours) == 30 and all(0.46 < lightness < 0.83 for lightness, _, _ in colours)
    assert min(math.dist(a, b) for a, b in itertools.combinations(colours, 2)) > 0.07
