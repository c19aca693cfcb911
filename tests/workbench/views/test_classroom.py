"""A shared server, with a browser for each student and one for the lecturer."""

import csv
import gzip
import json
import re
import zipfile
from urllib.parse import urlsplit

import pytest
from filelock import FileLock

from lanework.sample_nets import EXAMPLE_PROTOTXT
from lanework.workbench.bench.pages import running_server
from tests.browsing import downloaded, expect, join_class, open_page, press, run_rows, text_in_editor, upload, visit
from tests.hostile import MARKUP, hostile_run

pytestmark = pytest.mark.browser

SMALL = "recorded-branchy-depth-1-branches-3-b512"


@pytest.fixture(scope="module")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("class")


@pytest.fixture(scope="module")
def url(server_home, forking):
    tokens = {"LANEWORK_TOKEN": "class", "LANEWORK_LECTURER_TOKEN": "lecturer"}
    environment = {"LANEWORK_HOME": str(server_home), "CUDA_VISIBLE_DEVICES": "", **tokens, **forking}
    with running_server(environment, "--host", "127.0.0.1") as link:
        yield link.partition("?")[0]


def join(page, url, path, name):
    link = f"{url}{path}{'&' if '?' in path else '?'}token="
    if name == "lecturer":
        page.goto(link + "lecturer")
    else:
        join_class(page, link + "class", name)
    expect(page.get_by_test_id("stTopNavSection").first).to_be_visible()
    return page


def run(page, network=None, **numbers):
    """Fill in the sidebar and press Run. Nothing is confirmed with Enter, because Run must use what is shown."""
    for label, value in numbers.items():
        page.get_by_label(label, exact=True).fill(str(value))
    if network:
        page.get_by_role("combobox", name="Network").fill(network)
    page.locator(".st-key-run-button button").first.click()


def bars(page):
    return page.locator("[class*=st-key-job-]")


def test_runs_are_served_in_order_and_belong_to_whoever_started_them(new_page, url, server_home, tmp_path):
    ada, bo = join(new_page(), url, f"?run={SMALL}", "Ada"), join(new_page(), url, "caffe", "Bo")
    with FileLock(server_home / "device.lock"):  # The first run stays at the head of the line.
        for page, batch, count in ((ada, 2, 1), (bo, 3, 1), (ada, 4, 2), (bo, 5, 2)):
            run(page, Batch=batch)
            expect(bars(page)).to_have_count(count)
        expect(bars(ada)).to_have_text([re.compile("waiting for another run"), re.compile("yours, 2nd in line")])
        expect(bars(bo)).to_have_text(
            [re.compile("yours, 1st in line, and starts in about"), re.compile("yours, 3rd in line")]
        )
        expect(bo.get_by_text("Others' runs: one is running, and 1 waiting")).to_be_visible()
        run(bo, Batch=6)
        expect(bo.get_by_role("alert")).to_contain_text("2 runs waiting already")

        expect(ada.locator(".lw h1")).to_contain_text("This run is 2nd in line")
        bo.goto(ada.url + "&job=" + urlsplit(ada.url).query.partition("=")[2])
        expect(bo.get_by_text("The run in this link is not one of yours")).to_be_visible()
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
    ada = join(new_page(), url, "caffe", "Ada L.")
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
        expect(ada.get_by_role("heading", name="A kernel is one job")).to_be_visible()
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
    assert json.loads(run_file)["network_text"] == EXAMPLE_PROTOTXT.read_text()
    for seen in (tab.content(), tab.url, run_file.decode()):
        assert server_home.name not in seen and "two" in seen

    with FileLock(server_home / "device.lock"):  # A student's prediction does not wait for the device.
        press(tab, "Predict it for an H200")
        expect(tab.locator(".lw-badge")).to_contain_text("Predicted for NVIDIA H200")
    assert server_home.name not in tab.content()
    tab.go_back()
    tab.keyboard.press("Escape")
    press(tab, "Run again with these settings")
    expect(tab.get_by_text("The editor now has this run's text")).to_be_visible()
    assert text_in_editor(tab) == EXAMPLE_PROTOTXT.read_text()
    tab.goto("about:blank")

    ada.goto(url)
    with FileLock(server_home / "device.lock"):
        run(ada, "lenet")
        expect(bars(ada)).to_have_count(1)
        open_page(ada, "Measure", "Runs")
        press(ada, "Rename")
        ada.get_by_label("Name", exact=True).fill("half typed")
        tab.goto(f"{url}traces?token=class")  # Opening the class's link again keeps who one is.
        press(tab, "Cancel")
        expect(ada.get_by_text("The run was cancelled")).to_be_attached()
        expect(ada.get_by_label("Name", exact=True)).to_have_value("half typed")  # Its dialog is still open.

    tab.close()
    ada.reload()
    expect(ada.get_by_role("button", name="Delete")).to_have_count(2)  # Her run, and its prediction.


def test_a_students_work_is_private_follows_their_link_and_reaches_the_lecturer(new_page, url, tmp_path):
    name = "=*Zoë* <img src=x onerror=broken=1> :smile: www.a.org ../"
    student, other, lecturer = (
        new_page(),
        join(new_page(), url, "runs", "Cy"),
        join(new_page(), url, "class", "lecturer"),
    )
    private_link = join_class(student, f"{url}runs?token=class", name)
    upload(student, tmp_path / "run.json", hostile_run().model_dump_json().encode())
    run_id = run_rows(student).filter(has_text=MARKUP).get_attribute("data-run")
    expect(run_rows(student).filter(has_text=MARKUP)).to_contain_text("uploaded")

    expect(lecturer.get_by_role("alert")).to_contain_text("This link works only on this computer")
    lecturer.get_by_role("button", name="Starter network").click()
    starter = EXAMPLE_PROTOTXT.read_text() + "# For the class\n"
    upload(lecturer, tmp_path / "Week 1.prototxt", starter.encode())
    press(lecturer, "Hand it out")
    expect(lecturer.get_by_text("The class has week-1.prototxt")).to_be_visible()
    lecturer.keyboard.press("Escape")
    row = lecturer.locator(".lw-students tr").filter(has_text=MARKUP)
    expect(row.locator("bdi")).to_have_text(name)
    button = lecturer.get_by_role("link", name="Download everyone's work")
    with zipfile.ZipFile(downloaded(lecturer, tmp_path, button)) as archive:
        students = list(csv.DictReader(archive.read("students.csv").decode("utf-8-sig").splitlines()))
        assert students[-1]["student"] == f"'{name}"
        assert f"{students[-1]['folder']}/runs/{run_id.removeprefix('saved-')}.json.gz" in archive.namelist()
    assert other.request.get(url + button.get_attribute("href")).status == 403

    student.context.clear_cookies()  # Another laptop.
    assert student.goto(f"{url}?run={run_id}").status == 401
    student.get_by_label("Link or token").fill(private_link)
    press(student, "Sign in")
    report = url + student.get_by_role("link", name="Download report").get_attribute("href")
    expect(student.get_by_role("combobox", name="Run to show")).to_have_value(re.compile(re.escape(MARKUP)))
    assert [page.request.get(report).status for page in (student, other)] == [200, 403]
    open_page(student, "Measure", "Open a network")
    assert text_in_editor(student) == starter

    other.goto(f"{url}runs?a={run_id}&b={SMALL}")
    expect(other.get_by_text("The run in this link is not one of yours")).to_be_visible()
    press(other, "All runs")
    expect(run_rows(other).first).to_contain_text("recorded example")
    open_page(lecturer, "Measure", "Runs")
    row = run_rows(lecturer).filter(has_text=name)
    row.get_by_role("button", name="Share").click()
    expect(row).to_contain_text("shared with the class")
    other.reload()
    expect(run_rows(other).first).to_contain_text("shared with the class")
    expect(run_rows(other).first.get_by_role("button")).to_have_text(["Open"])

    row.get_by_role("button", name="Delete").click()
    press(lecturer, "Delete for good")
    expect(student.get_by_text("The lecturer deleted this run")).to_be_visible()
    second_tab = lecturer.context.new_page()
    second_tab.goto(f"{url}class")
    press(second_tab, "Sign out")
    expect(lecturer.get_by_text("This tab is signed out")).to_be_visible()
    assert lecturer.request.get(url).status == 401
