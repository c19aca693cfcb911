"""Exports: a printed report, a chart saved as an image, and a report in a notebook."""

import math
from xml.etree import ElementTree

import pytest

from lanework.engine import save_run
from lanework.workbench.present.trace_view import TraceView
from lanework.workbench.reports import RUN_FORMATS, TRACE_FORMATS
from lanework.workbench.reports.html_page import comparison_page
from lanework.workbench.store import recorded_run
from tests.browsing import downloaded, drawn, expect, press, visit
from tests.run_kinds import EAGER, PARALLEL, SERIAL, SOUND, changed, slowed
from tests.traces import MIXED, trace_of

pytestmark = pytest.mark.browser
X_RANGE = "document.querySelector('.lw-plot').layout.xaxis.range"


def open_report(page, folder, content):
    (folder / "report.html").write_bytes(content)
    visit(page, (folder / "report.html").as_uri())


def printed(page, paper="A4"):
    """Print the page. Return each sheet's text, the font sizes in points, and how far across the paper text reaches."""
    pdfium = pytest.importorskip("pypdfium2")
    sheets, sizes, reach = [], [], 0
    for sheet in pdfium.PdfDocument(page.pdf(format=paper)):
        letters = sheet.get_textpage()
        sheets.append(" ".join(letters.get_text_range().split()))
        for index in range(letters.count_chars()):
            if letters.get_text_range(index, 1) in set("aeno0123456789"):  # Ligatures, such as fi, get a wrong box.
                matrix = pdfium.raw.FS_MATRIX()
                pdfium.raw.FPDFText_GetMatrix(letters, index, matrix)
                sizes.append(pdfium.raw.FPDFText_GetFontSize(letters, index) * math.hypot(matrix.a, matrix.b))
                reach = max(reach, letters.get_charbox(index)[2] / sheet.get_width())
    return sheets, sorted(sizes), reach


def test_a_crowded_report_keeps_its_summary_to_one_page_and_each_timeline_whole(page, tmp_path):
    names = [f"branch-parallel+variant-{letter}" for letter in "abcdefghi"]
    copies = [changed(PARALLEL, schedule=name, maths_note="BatchNorm sees half of the batch") for name in names]
    run = changed(SOUND, results=(EAGER, SERIAL, *copies), title="A long title " * 9, error="It broke. " * 99)
    open_report(page, tmp_path, RUN_FORMATS[".html"].write(changed(run, status="failed")))
    (summary, *details), sizes, reach = printed(page, "Letter")
    assert "written by Lanework" in summary and "The details Measured on" in details[0]
    assert sizes[0] >= 8 and reach < 0.95

    with_timelines = [sheet for sheet in details if "running, 0" in sheet]
    assert len(with_timelines) > 1
    assert all("Each row is one stream" in sheet and "backward" in sheet for sheet in with_timelines)
    (with_losses,) = (sheet for sheet in details if "loss (batch mean)" in sheet)
    assert " ".join(["eager", "serial", *names]) in with_losses
    assert page.locator(".lw-timeline-part").count() == 0 and page.locator("[data-name=loss] .legend").is_visible()


def test_a_comparison_prints(page, tmp_path):
    open_report(page, tmp_path, comparison_page(SOUND, changed(slowed(SOUND, 900), disturbed=True)))
    sheets, sizes, reach = printed(page, "Letter")
    assert "No verdict" in sheets[0] and sizes[0] >= 8 and reach < 0.95


def test_a_report_prints_at_full_size_and_its_pictures_say_what_they_show(page, tmp_path):
    run = recorded_run("googlenet-b32")
    fourth = run.results[-1].model_copy(update={"schedule": "auto", "timeline": None})  # Four cards are the tightest.
    open_report(page, tmp_path, RUN_FORMATS[".html"].write(run.model_copy(update={"results": (*run.results, fourth)})))
    sheets, sizes, reach = printed(page)
    assert sizes[0] >= 8 and sizes[len(sizes) // 2] >= 8.5 and reach < 0.95
    assert "the first 15 of" in " ".join(sheets)
    on_screen = page.locator("[data-widget=timeline]").bounding_box()["width"]  # The paper is 688 pixels wide.
    assert page.evaluate("document.querySelector('.lw-plot').layout.width") == round(on_screen) > 800

    page.get_by_label("Colour by").select_option("layer")
    timeline = page.locator("[data-widget=timeline]")
    hidden = int(timeline.locator(".lw-legend").inner_text().partition("and ")[2].split()[0])
    path = downloaded(page, tmp_path, timeline.get_by_text("SVG"))
    picture = ElementTree.parse(path).getroot()
    title, _, *legend = picture.findall("{*}text")
    assert (path.name, title.text) == (
        "torchvision-googlenet-batch-32-2026-12-26-timeline.svg",
        f"torchvision:googlenet on {run.device.name}",
    )
    assert len(legend) == 14 + hidden and all(float(entry.get("y")) < float(picture.get("height")) for entry in legend)


def test_a_traces_report_shows_a_gap_on_its_timeline_and_prints(page, tmp_path):
    open_report(page, tmp_path, TRACE_FORMATS[".html"].write(TraceView.of("t.json", trace_of(*MIXED), None)))
    page.get_by_role("row", name="another stream").get_by_role("button").click()
    assert page.evaluate(X_RANGE) == pytest.approx([0.25, 0.85])
    sheets, sizes, reach = printed(page)
    assert "Waiting for data" in " ".join(sheets) and sizes[0] >= 8 and reach < 0.95


def test_show_draws_the_report_from_a_real_kernel(page, tmp_path):
    start_new_kernel = pytest.importorskip("jupyter_client.manager").start_new_kernel
    save_run(run := recorded_run("branchy-depth-1-branches-3-b512"), tmp_path / "run.json")
    code = "import sys, lanework.workbench\nlanework.workbench.show('run.json')\nassert 'torch' not in sys.modules"
    manager, client = start_new_kernel(cwd=str(tmp_path))
    messages = []
    try:
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    (shown,) = (message["content"]["data"] for message in messages if message["msg_type"] == "display_data")
    # Colab gives each output a sandboxed frame. This one grants only two of its rights, and has no network.
    page.context.set_offline(True)
    page.set_content('<iframe sandbox="allow-scripts allow-downloads" style="width: 98vw; height: 98vh"></iframe>')
    page.locator("iframe").evaluate("(frame, html) => { frame.srcdoc = html; }", shown["text/html"])
    frame = page.frame_locator("iframe").locator("iframe").element_handle().content_frame()
    drawn(frame)
    before = frame.evaluate(X_RANGE)
    press(frame, "Zoom in")
    assert frame.evaluate(X_RANGE)[1] < before[1]
    expect(frame.locator("h1")).to_have_text(shown["text/plain"].rpartition(f"{run.device.name}: ")[2])
    assert downloaded(page, tmp_path, frame.get_by_text("PNG")).read_bytes().startswith(b"\x89PNG")
