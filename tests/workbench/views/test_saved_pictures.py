"""A saved picture travels without its page, so it must carry the page's caveats."""

from xml.etree import ElementTree

import pytest
from PIL import Image

from lanework.engine.analysis.speedup import verdict
from lanework.workbench.present.caveats import run_caveats
from lanework.workbench.present.file_names import file_stem
from lanework.workbench.present.render import standalone
from lanework.workbench.present.run_view import run_html
from lanework.workbench.present.two_runs_view import two_runs_html
from lanework.workbench.store import recorded_run
from tests.browsing import downloaded, visit
from tests.hostile import MARKUP

RUN = recorded_run("branchy-depth-1-branches-3-b512")


def with_failed_check(result):
    return result.model_copy(update={"check": result.check.model_copy(update={"passed": False})})


def open_view(page, folder, html):
    (folder / "view.html").write_bytes(standalone("view", html))
    visit(page, (folder / "view.html").as_uri())


def saved_caption(page, folder, selector):
    """Save a chart as SVG, and return the text around the chart."""
    chart = page.locator(selector).first
    chart.hover()
    picture = ElementTree.parse(downloaded(page, folder, chart.get_by_text("SVG"))).getroot()
    return " ".join(line.text for line in picture.findall("{*}text"))


@pytest.mark.browser
def test_every_chart_of_a_run_is_saved_with_the_caveats_of_the_run(page, tmp_path):
    last = with_failed_check(RUN.results[-1]).model_copy(update={"maths_note": "BatchNorm sees half of the batch"})
    changes = {
        "disturbed": True,
        "status": "failed",
        "error": f"It's broken: {MARKUP}",
        "notes": ("Other programs took 3 cores.",),
        "warning_notes": ("Other programs took 3 cores.",),
        "results": (*RUN.results[:-1], last),
    }
    open_view(page, tmp_path, run_html(RUN.model_copy(update=changes), recorded=True, key="view"))
    for selector in ("[data-widget=timeline]", "[data-name=loss]"):
        caption = saved_caption(page, tmp_path, selector)
        for caveat in (
            f"Recorded on {RUN.device.name}",
            f"This run is marked as failed. It's broken: {MARKUP}",
            "timed on a busy machine",
            "Other programs took 3 cores.",
            f"The numerical check failed for {last.schedule}.",
            f"{last.schedule} changes the result: BatchNorm sees half of the batch.",
        ):
            assert caption.count(caveat) == 1


@pytest.mark.browser
def test_a_comparison_is_saved_with_its_warnings(page, tmp_path):
    other_device = RUN.device.model_copy(update={"name": "Other card"})
    second = RUN.model_copy(update={"disturbed": True, "device": other_device})
    open_view(page, tmp_path, two_runs_html(RUN, second, "view"))
    warnings = page.locator(".lw-note p").all_text_contents()
    caption = saved_caption(page, tmp_path, "[data-widget=timeline]")
    assert len(warnings) == 2 and all(warning in caption for warning in warnings)


@pytest.mark.browser
def test_the_speedup_chart_is_a_slide_and_a_timeline_explains_its_highlighting(page, tmp_path):
    open_view(page, tmp_path, run_html(RUN, recorded=True, key="view"))
    assert saved_caption(page, tmp_path, "[data-name=speedup]").startswith(verdict(RUN))
    path = downloaded(page, tmp_path, page.locator("[data-name=speedup]").get_by_text("PNG"))
    assert (path.name, Image.open(path).size) == (f"{file_stem(RUN)}-speedup.png", (1920, 1080))

    assert "critical path" not in saved_caption(page, tmp_path, "[data-widget=timeline]")
    page.get_by_role("checkbox", name="Critical path").check()
    assert "critical path" in saved_caption(page, tmp_path, "[data-widget=timeline]")


def test_a_sound_run_has_no_caveats():
    assert run_caveats(RUN) == []


def test_the_caveats_of_a_sweep_name_its_values():
    run = recorded_run("techniques/sweeps-squeezenet")
    sweep = run.sweeps[0]
    failed = with_failed_check(sweep.points[0])
    changed = sweep.points[1].model_copy(update={"same_maths": False})
    run = run.model_copy(update={"results": (), "sweeps": (sweep.model_copy(update={"points": (failed, changed)}),)})
    assert run_caveats(run) == [
        f"The numerical check failed for {sweep.schedule} at {sweep.over} {failed.value}.",
        f"{sweep.schedule} changes the result at {sweep.over} {changed.value}.",
    ]
