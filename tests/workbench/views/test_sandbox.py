"""Predict in a browser on a machine with no GPU: the button, every page, the sliders and the editor."""

import re

import pytest
from filelock import FileLock

from lanework.engine import save_run
from tests.browsing import PLOT, editor_of, expect, open_page, press, upload, visit
from tests.run_kinds import KINDS, changed

pytestmark = pytest.mark.browser

HEAD = 'input: "data" input_shape { dim: 1 dim: 3 dim: 32 dim: 32 }\n'
PYTHON = """from torch import nn

class Net(nn.Sequential):
    input_shape = (3, 8, 8)

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linaer(192, 10))
"""


def prototxt(branches):
    layers = [
        f'layer {{ name: "b{index}" type: "Convolution" bottom: "data" top: "b{index}" '
        "convolution_param { num_output: 8 kernel_size: 3 } }\n"
        for index in range(branches)
    ]
    bottoms = " ".join(f'bottom: "b{index}"' for index in range(branches))
    return (
        f'{HEAD}{"".join(layers)}layer {{ name: "join" type: "Concat" {bottoms} top: "join" }}\n'
        'layer { name: "fc" type: "InnerProduct" bottom: "join" top: "fc" inner_product_param { num_output: 10 } }\n'
    )


def type_text(page, text):
    editor_of(page).evaluate("(node, text) => node.env.editor.setValue(text)", text)


def wait_for_bar(page, layer):
    page.wait_for_function(f"{PLOT}?.data?.[0].hovertext.some((text) => text.includes('{layer}'))")


def expect_predicted(page):
    view = page.locator(".lw").first
    expect(view.locator(".lw-origin .lw-predicted")).to_contain_text("Predicted for NVIDIA H200")
    expect(view.locator(".lw-accuracy")).to_contain_text("the median error was")
    assert not re.findall(".{0,30}measured.{0,30}", view.inner_text(), flags=re.I)


def test_a_prediction_needs_no_turn_on_the_device_and_every_page_shows_it(page, url, server_home):
    visit(page, f"{url}?run=recorded-branchy-depth-1-branches-3-b512")
    expect(page.get_by_test_id("stSidebar").get_by_test_id("stBaseButton-primary").first).to_have_text("Predict")
    page.get_by_label("Network", exact=True).fill("nonesuch")
    page.keyboard.press("Enter")
    press(page, "Predict")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("nonesuch cannot be predicted.*Unknown network", re.S))
    page.get_by_label("Network", exact=True).fill("branchy")
    page.keyboard.press("Enter")
    expect(page.get_by_role("slider", name="Depth")).to_be_attached()
    page.get_by_text("Fuse kernels", exact=True).click()
    with FileLock(server_home / "device.lock"):
        press(page, "Predict")
        expect_predicted(page)
    expect(page.get_by_text("Fused kernels cannot be predicted")).to_be_visible()
    expect(page.locator(".lw-rows thead")).to_contain_text("Predicted (µs)")
    for title, landmark in (
        ("Network", "Each box is a layer"),
        ("Resources", "predicted to use"),
        ("What if", "Move a"),
    ):
        open_page(page, "Explain", title)
        expect(page.locator(".lw").first).to_contain_text(landmark)
        expect_predicted(page)
    page.get_by_role("slider", name="Micro-batches").press("ArrowRight")
    expect(page.locator(".lw-cards")).to_contain_text("batch 32 in 2 micro-batches")
    expect_predicted(page)

    open_page(page, "Measure", "Sweeps")
    page.get_by_role("button", name="fragments", exact=True).click()
    page.get_by_label("Values", exact=True).fill("1,4")
    press(page, "Predict sweep")
    expect(page.locator(".lw h1")).to_have_text("Predicted best: 4 streams.")
    expect_predicted(page)
    open_page(page, "Measure", "Runs")
    expect(page.locator(".lw-status.lw-predicted")).to_have_count(2)


def test_what_if_resizes_a_measured_run_and_predicts_a_cpu_run(page, url, server_home, tmp_path):
    visit(page, f"{url}what-if?run=recorded-branchy-depth-1-branches-3-b512&batch=64")
    expect(page.locator(".lw h1")).to_contain_text("Predicted for an NVIDIA H200")
    expect(page.locator(".lw-cards")).to_contain_text(
        re.compile("As it ran measured.*from shapes alone.*batch 64", re.S)
    )

    save_run(KINDS["overlap loses"], server_home / "runs" / "cpu.json.gz")
    visit(page, f"{url}what-if?run=saved-cpu")
    expect_predicted(page)
    visit(page, f"{url}?run=saved-cpu")
    press(page, "Predict it for an H200")
    expect_predicted(page)

    (file := tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n" + PYTHON.replace("aer", "ear"))
    run = KINDS["overlap loses"]
    save_run(changed(run, settings=changed(run.settings, network=f"{file}:Net")), server_home / "runs" / "file.json.gz")
    page.goto(f"{url}what-if?run=saved-file")
    expect(page.get_by_text("has to run the code")).to_be_visible()
    assert not (tmp_path / "ran").exists()
    press(page, "Run that file, and predict")
    expect_predicted(page)


def test_the_timeline_follows_the_editor(page, url, tmp_path):
    visit(page, f"{url}caffe")
    type_text(page, prototxt(branches=2))
    wait_for_bar(page, "b1")
    type_text(page, prototxt(branches=2) + "layer {")
    expect(page.get_by_text("This one is of an earlier text")).to_be_visible()
    type_text(page, prototxt(branches=3))
    wait_for_bar(page, "b2")

    upload(page, tmp_path / "mine.py", PYTHON.encode())
    page.get_by_text("Follow my edits", exact=True).click()
    expect(editor_of(page).locator(".ace_error")).to_have_text("7")
    type_text(page, PYTHON.replace("Linaer", "Linear"))
    wait_for_bar(page, "addmm")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator(".lw-outline h3")).to_contain_text("1,930 parameters")
