"""The local server without its token: a visitor's rights, and none of the owner's runs or files."""

import pytest
from filelock import FileLock

from lanework.engine import save_run
from lanework.workbench import store
from lanework.workbench.server.private_files import protect_data_folder, write_redirect_page
from tests.browsing import downloaded, expect, open_page, press, run_rows, upload, visit

pytestmark = pytest.mark.browser

SMALL = "branchy-depth-1-branches-3-b512"


@pytest.fixture
def guest(new_page):
    page = new_page()
    page.context.clear_cookies()
    return page


def test_a_guest_sees_none_of_the_owners_runs_or_downloads(page, guest, url, owner_link, server_home, tmp_path):
    path = server_home / "runs" / "private.json.gz"
    save_run(store.recorded_run(SMALL).model_copy(update={"title": "unpublished"}), path)
    visit(page, f"{url}?run={store.id_of(path)}")
    expect(page.get_by_text("You are a guest")).to_have_count(0)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download report").click()
    assert "unpublished" in page.request.get(download.value.url).text()
    assert guest.request.get(download.value.url).status == 403

    with FileLock(server_home / "device.lock"):  # The owner's run stays in progress.
        page.get_by_role("combobox", name="Network").fill("torchvision:unpublished")
        page.locator(".st-key-run-button button").first.click()
        expect(page.locator(".lw-live")).to_be_visible()
        for address in (page.url, f"{url}runs?a={store.id_of(path)}&b=recorded-{SMALL}"):
            visit(guest, address)
            expect(guest.get_by_text("The run in this link is not one of yours")).to_be_visible()
            expect(guest.get_by_text("Others' runs: one is running")).to_be_visible()
            assert "unpublished" not in guest.locator("body").inner_text()
        press(page, "Cancel")
    guest.goto(f"{url}runs")
    expect(run_rows(guest)).to_have_count(len(store.recorded_entries()))
    assert "unpublished" not in guest.content()
    expect(guest.get_by_text("The owner's link, with its token, is printed in the terminal")).to_be_visible()

    protect_data_folder()
    guest.goto(write_redirect_page(owner_link.replace("?", "runs?"), port=0).as_uri())  # As `lanework` opens it.
    expect(run_rows(guest).filter(has_text="unpublished")).to_have_count(1)


def test_a_guest_runs_no_python_but_has_their_own_uploads_and_downloads(guest, url, tmp_path):
    visit(guest, f"{url}caffe")
    upload(guest, tmp_path / "net.py", f"open({str(tmp_path / 'ran')!r}, 'w')".encode())
    expect(guest.get_by_text("runs no Python files")).to_be_visible()
    guest.get_by_role("combobox", name="Network").fill(f"{tmp_path / 'net.py'}:Net")
    guest.locator(".st-key-run-button button").first.click()
    expect(guest.get_by_text("opens no files")).to_be_visible()
    open_page(guest, "Measure", "Profile a script")
    expect(guest.get_by_text("runs no scripts")).to_be_visible()
    assert not (tmp_path / "ran").exists()

    guest.goto(f"{url}runs")
    run = store.recorded_run(SMALL).model_copy(update={"title": "the guest's own"})
    upload(guest, tmp_path / "run.json", run.model_dump_json().encode())
    expect(run_rows(guest).first).to_contain_text("the guest's own")
    run_rows(guest).first.get_by_role("button", name="Open").click()
    assert downloaded(guest, tmp_path, guest.get_by_role("link", name="Download report")).stat().st_size > 10_000
