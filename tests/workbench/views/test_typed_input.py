"""What a user types in the editor or the sidebar is never lost, and is what runs."""

import json
from urllib.parse import urljoin, urlsplit

import pytest
from filelock import FileLock

from lanework.sample_nets import EXAMPLE_PROTOTXT
from lanework.workbench.bench.pages import running_server
from tests.browsing import editor_of, expect, expect_in_editor, press, text_in_editor, upload, visit
from tests.waiting import until

pytestmark = pytest.mark.browser


def type_at_top(page, text):
    editor_of(page).click()
    page.keyboard.press("Control+Home")
    page.keyboard.insert_text(f"{text}\n")


def drafts_with(home, text):
    """Return the ids of the saved drafts that contain `text`."""
    return [path.stem for path in home.glob("drafts/*/*.json") if text in path.read_text()]


def test_each_tab_keeps_its_text_across_a_restart(page, home, forking):
    environment = {"LANEWORK_HOME": str(home), "CUDA_VISIBLE_DEVICES": "", **forking}
    tabs = {"# first tab": page, "# second tab": page.context.new_page()}
    with running_server(environment) as link:
        page.request.get(link)
        for text, tab in tabs.items():
            visit(tab, urljoin(link, "/caffe"))
            type_at_top(tab, text)
            until(lambda text=text: drafts_with(home, text))
            tab.wait_for_url(f"**draft={drafts_with(home, text)[0]}")  # That is how a new server knows the tab's draft.
    for tab in tabs.values():
        expect(tab.get_by_label("Stages", exact=True)).to_be_disabled()  # The tab has noticed that the server is gone.
    tabs["# second tab"].keyboard.insert_text("# while down\n")
    expected = [text_in_editor(tab) for tab in tabs.values()]
    with running_server(environment, port=urlsplit(link).port) as link_after:
        assert link_after == link
        for tab in tabs.values():
            expect(tab.get_by_label("Stages", exact=True).first).to_be_enabled()  # The tab has reconnected.
        until(lambda: drafts_with(home, "# while down"))
        type_at_top(page, "# after")
        until(lambda: drafts_with(home, "# after"))
        expected[0] = "# after\n" + expected[0]
        assert [text_in_editor(tab) for tab in tabs.values()] == expected
        page.reload()
        expect(page.get_by_text("Python", exact=True)).to_be_visible()  # The browser is still the owner's.
        assert text_in_editor(page) == expected[0]
        for tab in tabs.values():
            tab.goto("about:blank")


def test_uploads_and_undo_lose_no_edit_and_carry_no_shape_over(page, url, tmp_path):
    example = EXAMPLE_PROTOTXT.read_bytes()
    shape = page.get_by_label("Its input shape", exact=True)
    visit(page, f"{url}caffe")
    shape.fill("3,16,16")
    type_at_top(page, "# before")
    upload(page, tmp_path / "first.prototxt", b"# first\n" + example)
    expect_in_editor(page, "# first")
    expect(shape).to_have_value("")
    type_at_top(page, "# after")
    press(page, "Undo the upload")
    expect_in_editor(page, "# before")
    expect(shape).to_have_value("3,16,16")
    press(page, "Redo the upload")
    expect_in_editor(page, "# after")

    script = f"def main():\n    open({str(tmp_path / 'ran')!r}, 'w')\n"
    upload(page, tmp_path / "train.py", script.encode())
    press(page, "Draw its graph")
    expect(page.get_by_role("alert")).to_contain_text("Choose the network in the file first")
    assert not (tmp_path / "ran").exists()

    page.get_by_role("button", name="Earlier texts").click()
    page.get_by_role("button", name=EXAMPLE_PROTOTXT.name).first.click()
    expect_in_editor(page, "# before")


def test_the_sidebar_runs_what_it_shows(page, url, server_home):
    visit(page, f"{url}sweeps")
    network, data = (page.get_by_role("combobox", name=name) for name in ("Network", "Data"))
    for box, first, second in ((network, "model.py", "model.py:MyNet"), (data, "text", "text.csv")):
        for text in (first, second, second):
            box.click()
            page.keyboard.type(text)
            page.keyboard.press("Enter")
            expect(box).to_have_value(text)

    page.get_by_text("More settings").click()
    shape = page.get_by_label("Input shape", exact=True)
    shape.fill("3,8,8")
    network.click()
    page.keyboard.press("End")
    page.keyboard.type("2")
    expect(network).to_have_value("model.py:MyNet2")
    page.keyboard.press("Tab")
    expect(page.get_by_role("textbox", name="Input shape", exact=True)).to_have_value("")

    run = page.locator(".st-key-run-button button")
    for label, invalid, message, valid in (
        ("Steps", "0", "Steps must be at least 1", "3"),
        ("Batch", "2.5", "Batch must be a whole number", "4"),
        ("Fragments", "65", "Fragments must be at most 64", "2"),
    ):
        page.get_by_label(label, exact=True).fill(invalid)
        run.click()
        expect(page.get_by_text(message)).to_be_visible()
        page.get_by_label(label, exact=True).fill(valid)
    with FileLock(server_home / "device.lock"):
        run.click()
        until(lambda: list(server_home.glob("tickets/*.json")))
    (ticket,) = server_home.glob("tickets/*.json")
    settings = json.loads(ticket.read_text())["settings"]
    expected = {"network": "model.py:MyNet2", "data": "text.csv", "steps": 3, "batch": 4, "input_shape": None}
    assert {name: settings[name] for name in expected} == expected
