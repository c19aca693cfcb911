"""`lanework bench --suite pages`: how quick the workbench feels, measured in a real browser."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import median
from typing import Any

from lanework.engine.errors import InputError

from ..present import terminal

_REPEATS = 5
_LARGEST_RUN = "recorded-hrnet-w18-b16"
_TIMELINE = "[data-widget=timeline][data-drawn]"
_PAINTED = "await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));"
# Plotly.relayout is what a drag ends in. The timeline then redraws its bars for the new range.
_ZOOM = f"""async (share) => {{
  const plot = document.querySelector(".lw-plot"), started = performance.now();
  await Plotly.relayout(plot, {{"xaxis.range": [0.5, 0.5 + 50 * share]}}); {_PAINTED}
  return performance.now() - started; }}"""
_COLOUR = f"""async (mode) => {{
  const select = document.querySelector(".lw-toolbar select"), started = performance.now();
  select.value = mode; select.dispatchEvent(new Event("change")); {_PAINTED}
  return performance.now() - started; }}"""
_MOVE = f"""async (chip) => {{
  const started = performance.now();
  chip.dispatchEvent(new KeyboardEvent("keydown", {{ key: "ArrowDown" }}));
  while (document.querySelector(".lw-board[aria-busy=true]")) await new Promise((later) => setTimeout(later, 2));
  {_PAINTED} return performance.now() - started; }}"""
_BETWEEN_MOVES_MS = 500


def chromium_path() -> str | None:
    """None leaves Playwright to use the browser that it installed itself."""
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def running_server(environment: Mapping[str, str], *flags: str, python: str = sys.executable) -> Iterator[str]:
    """Starts `lanework` on a free port, and gives the link that it prints."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [python, "-P", "-m", "lanework.workbench", "--no-browser", "--port", str(port), *flags]
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[3]
        finally:
            server.terminate()


def print_page_times() -> None:
    try:
        from playwright.sync_api import sync_playwright
    except ImportError as error:
        raise InputError("This suite needs Playwright and Chromium: pip install playwright") from error
    times_ms: dict[str, list[float]] = {}
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=chromium_path())
        for repeat in range(_REPEATS):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            started = time.perf_counter()
            with running_server({"LANEWORK_HOME": folder}) as url:
                page.goto(url)
                page.wait_for_selector(_TIMELINE)
                times_ms.setdefault("from the command to the first timeline", []).append(_since_ms(started))
                for name, value in _measure(page, url):
                    times_ms.setdefault(name, []).append(value)
                if repeat == _REPEATS - 1:
                    times_ms["from Run to the default run's timeline"] = [_default_run_ms(page, url)]
                page.close()
    terminal.say(f"Measured in headless Chromium on {os.cpu_count()} cores", style="bold")
    rows = ([name, f"{median(values):,.0f}", f"{max(values):,.0f}"] for name, values in times_ms.items())
    terminal.print_table(["", "median ms", "slowest ms"], rows)


def _measure(page: Any, url: str) -> Iterator[tuple[str, float]]:
    page.goto(f"{url}?run={_LARGEST_RUN}")
    page.wait_for_selector("[data-name=loss][data-drawn]")
    kernels = page.evaluate(
        f"JSON.parse(document.querySelector('{_TIMELINE} > script').textContent).panels.flatMap(p => p.start).length"
    )
    yield f"drawing {kernels:,} kernels", float(page.get_attribute(_TIMELINE, "data-drawn"))
    for share in (0.5, 0.2, 0.05, 0.01, 1.0):
        yield "zooming them", page.evaluate(_ZOOM, share)
    for mode in ("layer", "kind"):
        yield "recolouring them", page.evaluate(_COLOUR, mode)
    for run, title in (("recorded-googlenet-b32", "GoogLeNet"), (_LARGEST_RUN, "HRNet")):
        page.goto(f"{url}what-if?run={run}")
        page.wait_for_selector("text=How far to trust it")
        page.wait_for_selector(_TIMELINE)
        for _ in range(2):
            yield f"moving What if's lane slider, {title}", _one_lane_fewer_ms(page)
    page.goto(f"{url}schedule-it-yourself?puzzle=two-micro-batches")
    for operation in range(12, 18):
        page.wait_for_timeout(_BETWEEN_MOVES_MS)
        yield "moving an operation in a puzzle", page.locator(f".lw-chip[data-operation='{operation}']").evaluate(_MOVE)


def _default_run_ms(page: Any, url: str) -> float:
    page.goto(url)
    page.wait_for_selector("[data-name=loss][data-drawn]")
    started = time.perf_counter()
    page.get_by_role("button", name="Run", exact=True).click()
    page.wait_for_selector(".lw-live")
    page.wait_for_function(f"document.querySelector('{_TIMELINE}')", polling=200, timeout=300_000)
    return _since_ms(started)


def _one_lane_fewer_ms(page: Any) -> float:
    page.evaluate(f"document.querySelector('{_TIMELINE}').dataset.old = ''")
    started = time.perf_counter()
    page.get_by_role("slider").first.press("ArrowLeft")
    page.wait_for_function(f"document.querySelector('{_TIMELINE}:not([data-old])')", polling=20)
    return _since_ms(started)


def _since_ms(started: float) -> float:
    return (time.perf_counter() - started) * 1e3
