"""Fixtures for browser tests. They share one Chromium and one local server."""

import os
import shutil
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import pytest

from lanework.workbench.bench.pages import chromium_path, running_server

FLAGS = [
    # No other host can be reached. Playwright's routes could block them too, but they disable the browser's cache.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-gpu",
    # Pages are too short-lived for V8's optimisers or its garbage collector to pay off.
    "--js-flags=--no-turbofan --no-maglev --no-flush-bytecode --no-memory-reducer --single-threaded-gc "
    "--min-semi-space-size=64 --initial-old-space-size=1000",
]


@pytest.fixture(scope="package")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        if not (chromium_path() or Path(driver.chromium.executable_path).exists() or os.environ.get("CI")):
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        yield driver.chromium


@pytest.fixture(scope="package")
def browser(chromium):
    """Chromium's headless shell if it is installed, which is faster because it draws no window."""
    return chromium.launch(executable_path=shutil.which("chromium-headless-shell") or chromium_path(), args=FLAGS)


@pytest.fixture
def whole_browser(chromium):
    """The full Chromium. The headless shell has no DevTools pages."""
    with chromium.launch(executable_path=chromium_path(), channel="chromium", args=FLAGS) as browser:
        yield browser


@pytest.fixture(scope="package")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="package")
def owner_link(server_home, forking):
    with running_server({"LANEWORK_HOME": str(server_home), "CUDA_VISIBLE_DEVICES": "", **forking}) as link:
        yield link


@pytest.fixture(scope="module")
def url(owner_link, server_home):
    """The local server's address, with no token. Pages from `new_page` have already opened the owner's link.

    Each test file starts with none of the files that an earlier one saved.
    """
    for folder in ("runs", "drafts", "tickets"):
        for path in (server_home / folder).rglob("*.json*"):
            path.unlink()
    return urljoin(owner_link, "/")


@pytest.fixture(scope="package")
def idle_pages(browser):
    """A new page takes seconds to compile Streamlit and Plotly, so tests reuse pages, with their cookies cleared."""
    return []


@pytest.fixture
def new_page(request, browser, idle_pages):
    """Open a page as a new visitor. The test fails on a script error, a traceback, or a request to another host."""
    pages, problems = [], []

    def note_outside_request(failed):
        address = urlsplit(failed.url)
        if address.scheme.startswith("http") and address.hostname != "127.0.0.1" and failed.failure != "csp":
            problems.append(failed.url)

    listeners = {
        "requestfailed": note_outside_request,
        "weberror": lambda failure: problems.append(failure.error.stack),
    }

    def new_page():
        page = idle_pages.pop() if idle_pages else browser.new_context(reduced_motion="reduce").new_page()
        pages.append(page)
        page.set_viewport_size({"width": 1440, "height": 900})
        page.context.set_default_timeout(90_000)
        for event, listener in listeners.items():
            page.context.on(event, listener)
        if "owner_link" in request.fixturenames:
            page.request.get(request.getfixturevalue("owner_link"), max_redirects=0)
        return page

    yield new_page
    for page in pages:
        if page.get_by_test_id("stException").count() or page.evaluate("window.broken"):
            problems.append(f"{page.url} is broken")
        for event, listener in listeners.items():
            page.context.remove_listener(event, listener)
        for tab in page.context.pages[1:]:
            tab.close()
        page.context.set_offline(False)
        page.goto("about:blank")
        page.context.clear_cookies()
    idle_pages.extend(reversed(pages))
    assert problems == []


@pytest.fixture
def page(new_page):
    return new_page()
