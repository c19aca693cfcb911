"""A shared server, with a browser for each student and one for the lecturer."""

import gzip
import re
from urllib.parse import urlsplit

import pytest
from filelock import FileLock

from lanework.workbench.bench.pages import running_server
from tests.browsing import downloaded, expect, open_page, press, visit

pytestmark = pytest.mark.browser

SMALL = "recorded-branchy-depth-1-branches-3-b512"


@pytest.fixture(scope="module")
def url(server_home, forking):
    tokens = {"LANEWORK_TOKEN": "class", "LANEWORK_LECTURER_TOKEN": "lecturer"}
    environment = {"LANEWORK_HOME": str(server_home), "CUDA_VISIBLE_DEVICES": "", **tokens, **forking}
    with running_server(environment, "--host", "127.0.0.1") as link:
        yield link.partition("?")[0]


def join(page, url, path, token="class"):
    page.goto(f"{url}{path}{'&' if '?' in path else '?'}token={token}")
    expect(page.get_by_test_id("stTopNavSection").first).to_be_visible()
    return page


def run(page, network=None, **numbers):
    """Fill in the sidebar and press Run. Nothing is confirmed with Enter, because Run must use what is shown."""
    for label, value in numbers.items():
        page.get_by_label(label, exact=True).fill(str(value))
    if network:
        page.get_by_role("combobox", name="Network").fill(network)
    page.locator(".st-key-run-button button").click()


def bars(page):
    return page.locator("[class*=st-key-job-]")


def test_runs_are_served_in_order_and_belong_to_whoever_started_them(new_page, url, server_home, tmp_path):
    ada, bo = join(new_page(), url, f"?run={SMALL}"), join(new_page(), url, "caffe")
    with FileLock(server_home / "device.lock"):  # The first run stays at the head of the line.
        for page, batch, count in ((ada, 2, 1), (bo, 3, 1), (ada, 4, 2), (bo, 5, 2)):
            run(page, Batch=batch)
            expect(bars(page)).to_have_count(count)
        expect(bars(ada)).to_have_text([re.compile("waiting for another run"), re.compile("yours, 2nd in line")])
        expect(bars(bo)).to_have_text([re.compile("yours, 1st in line"), re.compile("yours, 3rd in line")])
        expect(bo.get_by_text("Others' runs: mini-inception is running, and 1 waiting")).to_be_visible()
        run(bo, Batch=6)
        expect(bo.get_by_role("alert")).to_contain_text("2 runs waiting already")

        expect(ada.locator(".lw h1")).to_contain_text("This run is 2nd in line")
        bo.goto(ada.url + "&job=" + urlsplit(ada.url).query.partition("=")[2])
        expect(bo.locator(".lw h1")).to_contain_text("This run is 2nd in line")
        expect(bo.get_by_role("button", name="Cancel")).to_have_count(2)  # Still only Bo's own.
        expect(bo.get_by_role("button", name="Manage")).to_have_count(0)

        visit(ada, f"{url}?run={SMALL}")
        with ada.expect_download() as download:
            ada.get_by_role("link", name="Download report").click()
        ada.wait_for_timeout(2000)  # A slow connection asks late, after many reruns of the strip.
        assert "branchy" in ada.request.get(download.value.url).text()

        for menu, title, words in (("Measure", "Runs", "Saved runs"), ("Explain", "Traces", "To record a trace")) * 2:
            open_page(bo, menu, title)  # A poll that crosses a change of page must not break the page.
            expect(bo.get_by_text(words)).to_be_visible()

        bars(ada).first.get_by_role("button", name="Cancel").click()
        expect(bars(ada)).to_have_text([re.compile("yours, 1st in line")])
        expect(bars(bo)).to_have_text([re.compile("mini-inception · (?!yours)"), re.compile("yours, 2nd in line")])
        lecturer = join(new_page(), url, "traces", "lecturer")
        lecturer.get_by_role("button", name="Manage").click()
        for left in (3, 2, 1):
            expect(lecturer.get_by_role("button", name="Cancel")).to_have_count(left)
            lecturer.get_by_role("button", name="Cancel").last.click()
        expect(bo.get_by_text("The lecturer cancelled this run")).to_have_count(2)


def test_an_outcome_waits_for_its_owner_and_interrupts_nothing(new_page, url, server_home, tmp_path):
    ada = join(new_page(), url, "caffe")
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run(ada, f"{tmp_path / 'net.py'}:Net")
    expect(ada.get_by_role("alert")).to_contain_text("opens no files")
    assert not (tmp_path / "ran").exists()
    with FileLock(server_home / "device.lock"):  # Neither run ends before its owner has gone to another page.
        run(ada, "torchvision:nonesuch", Steps=1, Batch=2)
        expect(bars(ada)).to_have_count(1)
        visit(ada, url + "caffe")
        expect(ada.get_by_text("Python", exact=True)).to_have_count(0)
        press(ada, "Run this network")
        expect(ada.locator(".lw-live")).to_be_visible()
        open_page(ada, "Learn", "Lessons")
        expect(ada.get_by_text("Guess first")).to_be_visible()
    expect(ada.get_by_text("Your run of two_paths.prototxt has finished")).to_be_visible(timeout=180_000)
    assert urlsplit(ada.url).path == "/learn"

    tab = ada.context.new_page()
    tab.goto(url + "traces")
    tab.get_by_text("1 earlier run did not finish").click()  # It is folded away, because a later run worked.
    expect(tab.get_by_role("alert").filter(has_text="nonesuch failed")).to_contain_text("Unknown")
    press(tab, "Dismiss all")
    expect(ada.get_by_text("earlier run did not finish")).to_have_count(0)
    press(tab, "Open the result")
    expect(tab.locator(".lw-badge")).to_contain_text("Measured on CPU threads")
    tab.get_by_role("button", name="Other formats").click()
    run_file = gzip.decompress(downloaded(tab, tmp_path, tab.get_by_role("link", name="Run file")).read_bytes())
    for seen in (tab.content(), tab.url, run_file.decode()):
        assert server_home.name not in seen and "two" in seen
    tab.goto("about:blank")

    ada.goto(url)
    with FileLock(server_home / "device.lock"):
        run(ada, "lenet")
        expect(bars(ada)).to_have_count(1)
        open_page(ada, "Measure", "Runs")
        press(ada, "Rename")
        ada.get_by_label("Name", exact=True).fill("half typed")
        join(tab, url, "traces")
        press(tab, "Cancel")
        expect(ada.get_by_text("The run was cancelled")).to_be_attached()
        expect(ada.get_by_label("Name", exact=True)).to_have_value("half typed")  # Its dialog is still open.

    tab.close()
    for page, token, count in ((ada, "class", 1), (new_page(), "class", 0), (new_page(), "lecturer", 1)):
        join(page, url, "runs", token)
        expect(page.get_by_text("Saved runs")).to_be_visible()
        expect(page.get_by_role("button", name="Open", exact=True).first).to_be_visible()
        expect(page.get_by_role("button", name="Delete")).to_have_count(count)
        page.goto("about:blank")
