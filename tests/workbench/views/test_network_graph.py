"""The layer graph's folding, zoom and overview, in Chromium."""

import pytest

from tests.browsing import expect, faint_bars, press, visit

pytestmark = pytest.mark.browser


def box(page, module):
    return page.locator(f".lw-node[data-module='{module}']")


def test_gpt2_opens_with_its_embeddings_one_folded_block_and_the_optimizer(page, url):
    visit(page, f"{url}network?run=recorded-hf-gpt2-small-b4")
    expect(box(page, "transformer.wte")).to_be_in_viewport()
    expect(page.locator(".lw-repeat")).to_contain_text("×12")
    shares = page.locator(".lw-node text").filter(has_text="%").all_text_contents()
    assert sum(float(share.strip("<%")) for share in shares) == pytest.approx(100, abs=2)

    box(page, "(optimizer)").click()
    expect(page.locator(".lw-picked")).to_have_attribute("data-module", "(optimizer)")
    assert faint_bars(page) > 0

    box(page, "transformer.h.0.attn").click()
    expect(page.get_by_role("status")).to_contain_text("in 12 × transformer.h.0.attn")
    faint_with_twelve = faint_bars(page)
    page.get_by_label("Unfold transformer.h.0 to transformer.h.11").click()
    expect(box(page, "transformer.h.11")).to_have_count(1)
    expect(page.locator(".lw-picked")).to_have_count(12)
    assert faint_bars(page) < faint_with_twelve  # The other blocks are closed, so all their layers are selected.


def test_zoom_fit_dragging_and_the_overview_move_the_graph(page, url):
    visit(page, f"{url}network?run=recorded-googlenet-b32")
    pane, optimizer = page.locator(".lw-graph"), box(page, "(optimizer)")
    expect(optimizer).not_to_be_in_viewport()
    overview = page.get_by_label("Overview of the layer graph")
    overview.click(position={"x": 20, "y": overview.bounding_box()["height"] - 3})
    expect(optimizer).to_be_in_viewport()

    press(page, "Fit")
    expect(optimizer).to_be_in_viewport()
    expect(box(page, "conv1")).to_be_in_viewport()

    pool = box(page, "maxpool3")
    before = pool.bounding_box()
    pool.hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -600)
    page.keyboard.up("Control")
    page.wait_for_function("document.querySelector('.lw-graph').scrollTop > 0")
    after = pool.bounding_box()
    assert after["height"] == pytest.approx(4 * before["height"], rel=0.1)
    assert after["y"] + after["height"] / 2 == pytest.approx(before["y"] + before["height"] / 2, abs=5)

    scrolled = pane.evaluate("(pane) => pane.scrollTop")
    x, y = after["x"] + after["width"] / 2, after["y"] + after["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y - 80, steps=2)
    page.mouse.up()
    assert pane.evaluate("(pane) => pane.scrollTop") == pytest.approx(scrolled + 80, abs=1)
    expect(page.locator(".lw-picked")).to_have_count(0)
