"""A real server, and Chromium, for each file of tests that asks for `page`."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from lanework.workbench.bench.pages import chromium_path, running_server

# No other host can be reached. Playwright's routes could do that too, but they turn the browser's cache off.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        if not (chromium_path() or Path(driver.chromium.executable_path).exists() or os.environ.get("CI")):
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        yield driver.chromium.launch(executable_path=chromium_path(), args=FLAGS)


@pytest.fixture(scope="module")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def url(server_home):
    with running_server({"LANEWORK_HOME": str(server_home), "CUDA_VISIBLE_DEVICES": ""}) as url:
        yield url


@pytest.fixture
def new_page(browser):
    """Each call is another browser. None may raise a script error, show a traceback, or reach beyond this machine."""
    pages, problems = [], []

    def guard(request):
        address = urlsplit(request.url)
        if address.scheme.startswith("http") and address.hostname != "127.0.0.1" and request.failure != "csp":
            problems.append(request.url)

    def new_page():
        context = browser.new_context(viewport={"width": 1440, "height": 900})
        context.set_default_timeout(90_000)
        context.on("requestfailed", guard)
        context.on("weberror", lambda failure: problems.append(failure.error.stack))
        pages.append(context.new_page())
        return pages[-1]

    yield new_page
    for page in pages:
        assert page.is_closed() or not (page.get_by_test_id("stException").count() or page.evaluate("window.broken"))
        page.context.close()
    assert problems == []


@pytest.fixture
def page(new_page):
    return new_page()
