"""A real server, and Chromium, for each file of tests that asks for `page`."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from lanework.workbench.bench.pages import chromium_path, running_server

FLAGS = [
    # No other host can be reached. Playwright's routes could see to that too, but they turn the browser's cache off.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-gpu",
    # A page is left before V8's optimisers would pay, or its heap would need collecting.
    "--js-flags=--no-turbofan --no-maglev --no-flush-bytecode --no-memory-reducer --single-threaded-gc "
    "--min-semi-space-size=64 --initial-old-space-size=1000",
]


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        if not (chromium_path() or Path(driver.chromium.executable_path).exists() or os.environ.get("CI")):
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        yield driver.chromium


@pytest.fixture(scope="module")
def browser(chromium):
    """The headless shell, where it is installed, is spared drawing a window around each visitor's page."""
    return chromium.launch(executable_path=shutil.which("chromium-headless-shell") or chromium_path(), args=FLAGS)


@pytest.fixture
def whole_browser(chromium):
    """Only this one has DevTools' pages."""
    with chromium.launch(executable_path=chromium_path(), channel="chromium", args=FLAGS) as whole:
        yield whole


@pytest.fixture(scope="module")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def url(server_home, forking):
    with running_server({"LANEWORK_HOME": str(server_home), "CUDA_VISIBLE_DEVICES": "", **forking}) as url:
        yield url


@pytest.fixture(scope="module")
def idle_pages(browser):
    """A new page takes seconds to compile Streamlit and Plotly, so tests pass theirs on, without the cookies."""
    return []


@pytest.fixture
def new_page(browser, idle_pages):
    """Each call is another visitor. None may raise a script error, show a traceback, or reach beyond this machine."""
    pages, problems = [], []

    def guard(request):
        address = urlsplit(request.url)
        if address.scheme.startswith("http") and address.hostname != "127.0.0.1" and request.failure != "csp":
            problems.append(request.url)

    listeners = {"requestfailed": guard, "weberror": lambda failure: problems.append(failure.error.stack)}

    def new_page():
        page = idle_pages.pop() if idle_pages else browser.new_context(reduced_motion="reduce").new_page()
        pages.append(page)
        page.set_viewport_size({"width": 1440, "height": 900})
        page.context.set_default_timeout(90_000)
        for event, listener in listeners.items():
            page.context.on(event, listener)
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
