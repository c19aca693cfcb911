"""End-to-end tests of the workbench: a real server, in Chromium."""

import gzip
import json
import re
import zipfile

import psutil
import pytest
from filelock import FileLock

from lanework.engine import load_run, save_run
from lanework.engine.analysis.ablation import ablation_of
from lanework.sample_nets import EXAMPLE_PROTOTXT
from lanework.workbench import store
from lanework.workbench.present import wording
from lanework.workbench.reports import RUN_FORMATS
from tests.browsing import (
    PLOT,
    click_bar,
    downloaded,
    drawn,
    editor_of,
    expect,
    expect_in_editor,
    faint_bars,
    open_page,
    point_at,
    press,
    run_rows,
    text_in_editor,
    upload,
    visit,
)
from tests.hostile import MARKUP, hostile_run
from tests.waiting import until

pytestmark = pytest.mark.browser

SMALL = "?run=recorded-branchy-depth-1-branches-3-b512"


def x_range(page):
    return page.evaluate(f"{PLOT}.layout.xaxis.range")


def test_the_first_screen_shows_a_recorded_run_without_scrolling(page, url):
    page.set_viewport_size({"width": 1366, "height": 768})
    visit(page, url)
    run = store.recorded_run("mini-inception-b32-f2")
    expect(page.locator(".lw-badge")).to_have_text(f"Recorded on {run.device.name}, {run.created:%Y-%m-%d}")
    expect(page.locator(".lw h1")).to_contain_text(f"{run.result('branch-parallel').speedup:.2f}×")
    for name in ("serial", "branch-parallel", "pipelined"):
        card, nvml = page.locator(".lw-cards .lw-card", has=page.locator("h3", has_text=name)), run.result(name).nvml
        expect(card).to_contain_text(f"{nvml.utilization_percent:.0f}% SM activity {nvml.sm_activity_percent:.0f}%")
    expect(page.get_by_text("No GPU found")).to_be_visible()
    last_stream = page.locator(".lw-plot .ytick", has_text=f"stream {run.result('branch-parallel').lanes - 1}")
    for part in (page.locator(".lw-cause"), page.locator("[data-name=speedup]"), last_stream):
        expect(part).to_be_in_viewport(ratio=1)
    expect(page.locator(".lw-note")).to_have_count(0)
    assert page.locator("[data-widget=figure] .main-svg").count() >= 5

    for show in (page.locator(".lw h1 .lw-term").first.hover, page.locator(".lw h1 .lw-term").first.focus):
        show()
        expect(page.locator(".lw-definition")).to_contain_text("The schedule that runs independent branches")
        page.keyboard.press("Escape")
        expect(page.locator(".lw-definition")).to_have_count(0)
    press(page, "Method")
    expect(page.locator("#lw-method h2")).to_be_in_viewport()
    press(page, "Run again with these settings")
    expect(page.get_by_label("Steps", exact=True)).to_have_value(str(run.settings.steps))
    page.goto(f"{url}?run=recorded-squeezenet1-1-b64-f2")
    press(page, "Turn on Fuse kernels")
    expect(page.get_by_label("Fuse kernels", exact=True)).to_be_checked()
    press(page, "Try your own network")
    expect(page.get_by_label("Its input shape", exact=True)).to_be_visible()
    open_page(page, "Explain", "Traces")
    expect(page.get_by_test_id("stSidebar")).to_be_hidden()
    open_page(page, "Measure", "Sweeps")
    expect(page.get_by_label("Batch", exact=True)).to_have_value("64")


def test_a_run_from_the_page_survives_a_reload_and_is_charted(page, url, server_home, tmp_path):
    visit(page, url + SMALL)
    page.get_by_label("Steps", exact=True).fill("4")
    page.get_by_label("Batch", exact=True).fill("4")
    with FileLock(server_home / "device.lock"):
        page.get_by_role("button", name="Run", exact=True).dblclick()
        expect(page.get_by_role("button", name="Cancel")).to_be_visible()
        page.reload()
        expect(page.get_by_role("button", name="Cancel")).to_have_count(1)
        expect(page.get_by_label("Steps", exact=True)).to_have_value("4")
        expect(page.locator(".lw-live")).to_be_visible()
    expect(page.locator(".lw-provisional").first).to_be_visible(timeout=120_000)
    expect(page.locator("[data-name=live-loss] .scatterlayer .trace").first).to_be_attached()
    expect(page.locator(".lw-badge")).to_contain_text("Measured on CPU threads", timeout=180_000)
    drawn(page)
    (run,) = map(load_run, server_home.glob("runs/*mini-inception*"))
    expect(page.get_by_text("has finished")).to_have_count(0)
    assert (run.settings.steps, run.settings.batch) == (4, 4)
    expect(page.locator(".lw-figure b")).to_have_text([wording.number(result.step_ms, "ms") for result in run.results])
    assert page.evaluate(f"{PLOT}.layout.yaxis.ticktext.filter((t) => t.startsWith('thread')).length") == sum(
        r.lanes for r in run.results
    )
    assert page.evaluate("document.querySelector('[data-name=loss] .js-plotly-plot').data[1].y") == list(
        run.baseline.losses
    )
    expect(page.get_by_text("not available (this run used no GPU)")).to_be_attached()


def test_timeline_controls_keep_the_zoom_and_the_url_restores_them(page, url):
    visit(page, url + SMALL)
    point_at(page, ["stem · backward"])
    expect(page.locator(".lw-plot .hovertext")).to_contain_text("stem · backward")
    box, whole = page.locator(".lw-plot .nsewdrag").bounding_box(), x_range(page)
    page.mouse.move(box["x"] + 50, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 60, steps=4)
    page.mouse.up()
    press(page, "Zoom to it")
    page.wait_for_function("location.hash.includes('range')")
    zoomed = x_range(page)
    assert whole[0] < zoomed[0] < zoomed[1] < whole[1]

    page.get_by_label("Colour by").select_option("kind")
    expect(page.locator(".lw-legend").first).to_contain_text("convolution")
    assert faint_bars(page) == 0
    page.get_by_label("Critical path").check()
    off_path = faint_bars(page)
    page.get_by_label("Find a layer or kernel").fill("stem")
    assert faint_bars(page) > off_path > 0
    page.reload()
    drawn(page)
    assert x_range(page) == pytest.approx(zoomed) and faint_bars(page) > off_path
    expect(page.get_by_label("Colour by")).to_have_value("kind")

    link = page.url
    page.get_by_label("Colour by").select_option("lane")
    page.evaluate("(link) => { location.href = link; }", link)  # Pasted into this tab, only its fragment differs.
    expect(page.get_by_label("Colour by")).to_have_value("kind")


def test_a_kernel_shows_its_details_and_waits_and_a_row_highlights_its_layer(page, url):
    visit(page, url + SMALL)
    result = store.recorded_run("branchy-depth-1-branches-3-b512").results[-1]
    waiting = {launch.operation for launch in result.plan if launch.waits}
    kernel = max((k for k in result.timeline if k.operation in waiting and k.grid), key=lambda k: k.duration_us)
    click_bar(page, [f"{kernel.layer} · {kernel.phase}", f"{kernel.duration_us:.3g} µs"])
    for words in (
        kernel.layer,
        "→",
        f"grid {kernel.grid[0]}×",
        f"{kernel.duration_us / round(kernel.alone_us, 2):.2f}×",
        "(stream ",
    ):
        expect(page.locator(".lw-details")).to_contain_text(words)
    assert page.evaluate(f"{PLOT}.layout.annotations.some((note) => note.name === 'wait')")

    press(page, "Slowdown")
    stretches = [float(text[:-1]) for text in page.locator(".lw-rows td:nth-child(6)").all_inner_texts()]
    assert stretches == sorted(stretches, reverse=True) and len(stretches) > 5
    page.locator(".lw-rows td", has_text="classifier").click()
    expect(page.get_by_role("status").first).to_contain_text("highlighted in classifier")


def test_every_download_works(page, url, tmp_path):
    visit(page, url + SMALL)
    for widget in ("timeline", "figure"):
        chart = page.locator(f"[data-widget={widget}]").last
        chart.hover()
        assert downloaded(page, tmp_path, chart.get_by_text("PNG")).read_bytes().startswith(b"\x89PNG")
        assert "serial" in downloaded(page, tmp_path, chart.get_by_text("SVG")).read_text()
    report = downloaded(page, tmp_path, page.get_by_role("link", name="Download report"))
    page.get_by_role("button", name="Other formats").click()
    files = {
        title: downloaded(page, tmp_path, page.get_by_role("link", name=title, exact=True))
        for title in ("CSV", "Markdown", "Chrome trace", "Run file")
    }
    run = load_run(files["Run file"])
    assert [files[RUN_FORMATS[ending].title].read_bytes() for ending in (".csv", ".md", ".trace.json")] == [
        RUN_FORMATS[ending].write(run) for ending in (".csv", ".md", ".trace.json")
    ]

    page.context.set_offline(True)
    visit(page, report.as_uri())
    expect(page.locator("pre:not(.lw-code)")).to_have_text(["lanework train train.py", run.settings.command()])
    before = x_range(page)
    press(page, "Zoom in")
    assert x_range(page)[1] < before[1]
    assert page.pdf().startswith(b"%PDF")


def test_the_trace_engine_of_chromiums_devtools_reads_the_export(whole_browser):
    run = store.recorded_run("googlenet-b32")
    viewer = whole_browser.new_page()
    viewer.goto("devtools://devtools/bundled/trace_app.html")
    seen = viewer.evaluate(
        """async (text) => {
          const { TraceModel } = await import("./models/trace/trace.js");
          const model = TraceModel.Model.createWithAllHandlers();
          await model.parse(JSON.parse(text).traceEvents);
          const { Meta, Renderer, Flows } = model.parsedTrace().data;
          const threads = (process) => [...process.threads.values()];
          return {
            arrows: Flows.flows.map((flow) => flow.map((slice) => slice.args.operation)),
            slices: Object.fromEntries([...Renderer.processes].map(([id, process]) =>
              [Meta.processNames.get(id).args.name, threads(process).flatMap((t) => t.entries).length])),
            tracks: [...Renderer.processes.values()].flatMap(threads).map((thread) => thread.name),
          };
        }""",
        RUN_FORMATS[".trace.json"].write(run).decode(),
    )
    viewer.close()
    result = run.results[-1]
    traced = {kernel.operation for kernel in result.timeline}
    waits = [[other, x.operation] for x in result.plan for other in x.waits if {other, x.operation} <= traced]
    assert seen["slices"] == {result.schedule: len(result.timeline) for result in run.results}
    assert sorted(seen["arrows"]) == sorted(waits) and len(waits) > 100
    assert {f"stream {lane}" for lane in range(result.lanes)} <= set(seen["tracks"])


def test_the_graph_and_the_timeline_highlight_each_other(page, url, tmp_path):
    visit(page, f"{url}network{SMALL}")
    page.locator(".lw-node[data-module=classifier]").click()
    assert faint_bars(page) > 0
    click_bar(page, ["stem · backward"])
    expect(page.locator(".lw-picked")).to_have_attribute("data-module", "stem")
    press(page, "Collapse")
    expect(page.locator(".lw-node")).to_have_count(5)
    page.get_by_label("Open block1").click()
    expect(page.locator(".lw-node")).to_have_count(8)
    graph = page.locator("[data-widget=network]")
    assert "classifier" in downloaded(page, tmp_path, graph.get_by_text("SVG")).read_text()
    assert downloaded(page, tmp_path, graph.get_by_text("PNG")).read_bytes().startswith(b"\x89PNG")


def test_what_if_redraws_and_keeps_the_zoom(page, url):
    visit(page, f"{url}what-if?run=recorded-googlenet-b8&lanes=2")
    expect(page.get_by_text("median error")).to_be_visible()
    press(page, "Zoom in")
    zoomed, before = x_range(page), page.locator(".lw h1").inner_text()
    page.get_by_role("slider").first.press("ArrowLeft")
    expect(page.locator(".lw-plot")).to_contain_text("PREDICTED · 1 stream")
    milliseconds = [float(re.search(r"[\d.]+", text)[0]) for text in (before, page.locator(".lw h1").inner_text())]
    assert milliseconds[0] < milliseconds[1] and x_range(page) == pytest.approx(zoomed) and "lanes=1" in page.url


def test_a_sweep_from_the_page_plots_the_formula_against_measurement(page, url):
    visit(page, url + "sweeps")
    expect(page.locator(".lw-badge")).to_contain_text("Recorded on")
    page.get_by_role("button", name="fragments", exact=True).click()
    for label, value in {"Values": "1,2", "Steps": "1", "Batch": "4"}.items():
        page.get_by_label(label, exact=True).fill(value)
        page.keyboard.press("Enter")
    press(page, "Sweep")
    expect(page.locator(".lw-badge")).to_contain_text("Measured on CPU threads", timeout=120_000)
    drawn(page)
    expect(page.locator(".lw h2").first).to_have_text("branch-parallel over threads")
    lines = page.evaluate("document.querySelector('.js-plotly-plot').data.map((line) => [line.name, line.x])")
    assert lines == [[name, [1, 2]] for name in ("measured", "serial, measured", "formula")]


def test_resources_explain_a_pair_and_compare_shows_an_ablation_and_the_snippet(page, url):
    visit(page, url + "resources?run=recorded-resources-googlenet&pair=3")
    expect(page.locator(".lw h1")).to_contain_text("independent convolutions overlapped")
    expect(page.locator(".lw-card h3")).to_have_text(re.compile("^(Overlapped|Apart|Too close)"))
    expect(page.get_by_role("status")).to_contain_text("highlighted in the pair")
    expect(page.locator(".lw")).to_contain_text("with those chosen together")
    assert page.locator("[data-name=compute-and-memory] .point").count() > 100
    visit(page, url + "?run=recorded-ablation-googlenet")
    gains = ablation_of(store.recorded_run("techniques/ablation-googlenet"))
    assert page.locator("[data-name=chart-1] .barlayer .point").count() == len(gains) > 1
    expect(page.locator(".lw-code")).to_contain_text('optimizer=optimizer, schedule="branch-parallel')


def test_runs_upload_rename_compare_open_and_delete(page, url, server_home, tmp_path):
    run = hostile_run()
    save_run(
        run.model_copy(update={"device": run.device.model_copy(update={"name": "Other card"})}),
        tmp_path / "r.json",
    )
    visit(page, f"{url}runs?a=saved-gone")
    expect(page.get_by_text("The run in this link is not on this machine")).to_be_visible()
    press(page, "All runs")
    page.locator("input[type=file]").set_input_files(tmp_path / "r.json")
    row = run_rows(page).filter(has_text="Other card")
    expect(row).to_contain_text(MARKUP)
    (saved,) = server_home.glob("runs/*branchy*")
    row.get_by_role("checkbox").check()
    run_rows(page).filter(has_text="unet").get_by_role("checkbox").check()
    press(page, "Compare the two")
    expect(page.get_by_text("The hardware differs")).to_be_visible()
    assert store.id_of(saved) in page.url and "recorded-unet-b32" in page.url
    comparison = downloaded(page, tmp_path, page.get_by_text("Download comparison"))
    assert "-batch-512-2026-" in comparison.name and page.locator(".lw h1").inner_text()[:20] in comparison.read_text()

    press(page, "All runs")
    row.get_by_role("button", name="Open").click()
    expect(page.locator(".lw-origin")).to_contain_text(MARKUP)
    drawn(page)
    point_at(page, ["=1+1", "backward"])
    expect(page.locator(".lw-plot .hovertext")).to_contain_text(MARKUP)
    open_page(page, "Measure", "Runs")
    row.get_by_role("button", name="Rename").click()
    page.get_by_label("Name", exact=True).fill("mine")
    press(page, "Save")
    expect(row).to_contain_text("mine")
    assert load_run(saved).title == "mine"
    row.get_by_role("button", name="Delete").click()
    press(page, "Delete for good")
    expect(row).to_have_count(0)
    assert not saved.exists()


def test_runs_are_searched_sorted_and_exported(page, url, tmp_path):
    page.goto(f"{url}runs")
    page.get_by_label("Search runs").fill("torchvision:GoogLeNet recorded branch-parallel")
    press(page, "Speedup")
    speedups = [float(text.strip(" ×\n")) for text in run_rows(page).locator("td:nth-child(7)").all_inner_texts()]
    assert len(speedups) >= 3 and speedups == sorted(speedups, reverse=True)

    page.get_by_label("Search runs").fill("squeezenet fragments 64 recorded")
    count = run_rows(page).count()
    page.get_by_label("Tick every run that is shown").check()
    expect(page.get_by_text(f"{count} runs ticked")).to_be_visible()
    page.get_by_role("button", name="Export").click()
    table = downloaded(page, tmp_path, page.get_by_text("CSV table")).read_text()
    assert table.count(",serial,") == count >= 3
    names = zipfile.ZipFile(downloaded(page, tmp_path, page.get_by_text("Markdown of each"))).namelist()
    assert len(set(names)) == count and all("-batch-64-2026-" in name for name in names)


def test_a_runs_status_follows_the_run_without_a_reload(page, url, server_home):
    run = store.recorded_run("unet-b32").model_copy(update={"title": "watched"})
    path = server_home / "runs" / "watched.json.gz"
    row = run_rows(page).filter(has_text="watched")
    with FileLock(server_home / "device.lock"):
        save_run(run.model_copy(update={"status": "incomplete"}), path)
        page.goto(f"{url}runs")
        expect(row).to_contain_text("in progress")
        expect(row.get_by_role("button", name="Delete")).to_have_count(0)
        save_run(run, path)
        expect(row.get_by_text("complete", exact=True)).to_be_visible()
    path.unlink()


def test_names_stay_text_in_the_html_report(page, tmp_path):
    (tmp_path / "r.html").write_bytes(RUN_FORMATS[".html"].write(hostile_run()))
    visit(page, (tmp_path / "r.html").as_uri())
    expect(page.locator(".lw-rows")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0 and page.title().startswith(MARKUP)


def test_a_prototxt_is_edited_kept_uploaded_and_run(page, url, tmp_path):
    text, typo = EXAMPLE_PROTOTXT.read_text(), 'layer { name: "x" type: "ReLU"\nbotom: "prob" top: "y" }'
    visit(page, f"{url}caffe")
    page.get_by_label("Its input shape", exact=True).fill("3,16,16")
    editor_of(page).click()
    page.keyboard.press("Control+End")
    page.keyboard.insert_text(typo[:-8])
    page.keyboard.type(typo[-8:])
    assert downloaded(page, tmp_path, page.get_by_role("button", name="Download")).read_text() == text + typo
    line = text.count("\n") + 2
    expect(page.get_by_role("alert")).to_contain_text(f"line {line}: 'botom'")
    expect(editor_of(page).locator(".ace_error")).to_have_text(str(line))
    expect(editor_of(page).locator(".lw-word")).to_be_visible()

    upload(page, tmp_path / "net.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    expect(page.get_by_text("net.png is not a text file")).to_be_visible()
    open_page(page, "Measure", "Runs")
    expect(page.get_by_text("Saved runs")).to_be_visible()
    for go in (lambda: open_page(page, "Measure", "Open a network"), page.reload):
        go()
        expect(page.get_by_label("Its input shape", exact=True)).to_have_value("3,16,16")
        assert text_in_editor(page) == text + typo
    expect(editor_of(page).locator(".lw-word")).to_be_in_viewport()  # The editor has scrolled to it.

    upload(page, tmp_path / "Mon réseau.prototxt", text.replace('name: "wide"', 'name: "broad"').encode("utf-16"))
    expect(page.locator(".lw-node[data-module=broad]")).to_be_visible()
    assert downloaded(page, tmp_path, page.get_by_text("SVG")).name.endswith("seau-prototxt-network.svg")
    page.get_by_label("Steps", exact=True).fill("2")
    page.get_by_label("Batch", exact=True).fill("2")
    press(page, "Run this network")
    expect(page.locator(".lw-origin")).to_contain_text("seau.prototxt")
    expect(page.locator(".lw-rows")).to_contain_text("broad", timeout=180_000)


def test_a_python_file_is_drawn_and_its_error_is_marked(page, url, tmp_path):
    code = (
        "from torch import nn\nclass Net(nn.Sequential):\n    input_shape = (64,)\n"
        "    def __init__(self):\n        super().__init__()\n        self.only = nn.Linaer(64, 10)\n"
    )
    visit(page, f"{url}caffe")
    upload(page, tmp_path / "model.py", code.encode())
    press(page, "Draw its graph")
    expect(editor_of(page).locator(".ace_error")).to_have_text("6", timeout=120_000)
    expect(page.get_by_role("alert")).to_contain_text("Linaer")
    editor_of(page).evaluate("(node) => node.env.editor.replace('Linear', { needle: 'Linaer' })")
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Draw its graph")
    expect(page.locator(".lw-node[data-module=only]")).to_be_visible(timeout=120_000)
    expect(page.locator(".lw h3")).to_contain_text("650 parameters")
    press(page, "Undo the upload")
    expect(page.get_by_text("two_tower_lstm.py")).to_be_visible()

    page.get_by_role("combobox", name="Data").fill("no-photos/")  # Run must use it even without Enter.
    page.get_by_text("Run this network").first.click()
    expect(page.get_by_role("alert")).to_contain_text("no-photos/", timeout=120_000)
    page.reload()
    expect(page.get_by_role("combobox", name="Data")).to_have_value("no-photos/")

    pid = tmp_path / "pid"  # A file that hangs must not block the page, or leave a worker behind.
    hangs = f"import os, pathlib, time\npathlib.Path({str(pid)!r}).write_text(str(os.getpid()))\ntime.sleep(300)\n"
    open_page(page, "Measure", "Open a network")
    expect(editor_of(page)).to_be_visible()
    upload(page, tmp_path / "hangs.py", (hangs + code).encode())
    expect_in_editor(page, "time.sleep")
    press(page, "Draw its graph")
    until(lambda: pid.exists() and pid.read_text())
    open_page(page, "Explain", "Traces")
    expect(page.get_by_text("To record a trace")).to_be_visible()
    assert not psutil.pid_exists(int(pid.read_text()))


def test_a_trace_opens_with_a_step_picker_and_hides_no_kernel(page, url, tmp_path):
    def event(category, name, ts, dur):
        return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": dur}

    events = [event("user_annotation", f"ProfilerStep#{n}", 100 * n, 99) for n in (0, 1)]
    events += [
        event("kernel", "warm", 1, 5),
        event("kernel", "first", 100, 10),
        event("kernel", "second", 108, 7),
    ]
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    page.goto(f"{url}traces")
    page.locator("input[type=file]").set_input_files(tmp_path / "t.json.gz")
    drawn(page)
    assert page.evaluate(f"new Set({PLOT}.data[0].y).size") == 2
    expect(page.locator(".lw-totals tbody td")).to_have_text(["0", "2", "1", "99", "15", "2"])
    page.get_by_role("combobox", name="Step").click()
    page.get_by_role("option", name="the whole trace").click()
    expect(page.locator(".lw-totals tbody td").nth(1)).to_have_text("3")
    page.reload()
    expect(page.locator(".lw-totals tbody td").nth(1)).to_have_text("3")
    expect(page.get_by_text("Showing t.json.gz")).to_be_visible()

    page.get_by_role("button", name="Close").click()
    page.get_by_text("A loop that waits for data").click()
    expect(page.locator(".lw-trace")).to_contain_text("recorded this sample on an H200")
    expect(page.locator(".lw-plot")).to_contain_text("enumerate(DataLoader)")
