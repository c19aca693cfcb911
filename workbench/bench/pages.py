"""`lanework bench --suite pages`: measure how quickly the workbench responds, in a real browser."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any
from urllib.parse import urljoin

from lanework.engine.errors import InputError
from lanework.sample_nets import EXAMPLE_PROTOTXT

from ..present import terminal

_REPEATS = 5
_LARGEST_RUN = "recorded-hrnet-w18-b16"
_TIMELINE = "[data-widget=timeline][data-drawn]"
_AWAIT_PAINT_JS = "await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));"
# The timeline follows Plotly.relayout, and redraws its bars for the new range.
_ZOOM_JS = f"""async (share) => {{
  const plot = document.querySelector(".lw-plot"), started = performance.now();
  await Plotly.relayout(plot, {{"xaxis.range": [0.5, 0.5 + 50 * share]}}); {_AWAIT_PAINT_JS}
  return performance.now() - started; }}"""
_RECOLOUR_JS = f"""async (mode) => {{
  const select = document.querySelector(".lw-toolbar select"), started = performance.now();
  select.value = mode; select.dispatchEvent(new Event("change")); {_AWAIT_PAINT_JS}
  return performance.now() - started; }}"""
_MOVE_JS = f"""async (chip) => {{
  const started = performance.now();
  chip.dispatchEvent(new KeyboardEvent("keydown", {{ key: "ArrowDown" }}));
  while (document.querySelector(".lw-board[aria-busy=true]")) await new Promise((later) => setTimeout(later, 2));
  {_AWAIT_PAINT_JS} return performance.now() - started; }}"""
_BETWEEN_MOVES_MS = 500


def chromium_path() -> str | None:
    """Return the path of the system's Chromium, or None to let Playwright use the one that it installed."""
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def running_server(
    environment: Mapping[str, str], *flags: str, python: str = sys.executable, port: int | None = None
) -> Iterator[str]:
    """Run `lanework` on `port` or a free one, and yield the first link that it prints, with its token."""
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    command = [python, "-P", "-m", "lanework.workbench", "--no-browser", "--port", str(port), *flags]
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield next(word for word in server.stdout.readline().split() if word.startswith(("http://", "https://")))
        finally:
            server.terminate()


def print_page_times() -> None:
    """Start the server several times, use its pages, and print how long each action took."""
    try:
        from playwright.sync_api import sync_playwright
    except ImportError as error:
        raise InputError("This suite needs Playwright and Chromium: pip install playwright") from error
    times_ms: dict[str, list[float]] = defaultdict(list)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=chromium_path())
        for repeat in range(_REPEATS):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            started = time.perf_counter()
            with running_server({"LANEWORK_HOME": folder}) as link:
                page.goto(link)
                url = urljoin(link, "/")
                page.wait_for_selector(_TIMELINE)
                times_ms["from the command to the first timeline"].append(_since_ms(started))
                for action, elapsed_ms in _time_actions(page, url):
                    times_ms[action].append(elapsed_ms)
                if repeat == _REPEATS - 1:
                    times_ms["from Run to the default run's timeline"] = [_default_run_ms(page, url)]
                page.close()
    terminal.say(f"Measured in headless Chromium on {os.cpu_count()} cores", style="bold")
    rows = ([name, f"{median(values):,.0f}", f"{max(values):,.0f}"] for name, values in times_ms.items())
    terminal.print_table(["", "median ms", "slowest ms"], rows)


def _time_actions(page: Any, url: str) -> Iterator[tuple[str, float]]:
    """Yield the name of each action, and its time in milliseconds."""
    page.goto(f"{url}?run={_LARGEST_RUN}")
    page.wait_for_selector("[data-name=loss][data-drawn]")
    kernels = page.evaluate(
        f"JSON.parse(document.querySelector('{_TIMELINE} > script').textContent).panels.flatMap(p => p.start).length"
    )
    yield f"drawing {kernels:,} kernels", float(page.get_attribute(_TIMELINE, "data-drawn"))
    for share in (0.5, 0.2, 0.05, 0.01, 1.0):
        yield "zooming them", page.evaluate(_ZOOM_JS, share)
    for mode in ("layer", "kind"):
        yield "recolouring them", page.evaluate(_RECOLOUR_JS, mode)
    for run, title in (("recorded-googlenet-b32", "GoogLeNet"), (_LARGEST_RUN, "HRNet")):
        page.goto(f"{url}what-if?run={run}")
        page.wait_for_selector("text=How far to trust it")
        page.wait_for_selector(_TIMELINE)
        for _ in range(2):
            yield f"moving What if's stream slider, {title}", _move_slider_ms(page, "Streams")
    yield from _time_predictions(page, url)
    page.goto(f"{url}schedule-it-yourself?puzzle=two-micro-batches")
    for operation in range(12, 18):
        page.wait_for_timeout(_BETWEEN_MOVES_MS)
        yield (
            "moving an operation in a puzzle",
            page.locator(f".lw-chip[data-operation='{operation}']").evaluate(_MOVE_JS),
        )


def _default_run_ms(page: Any, url: str) -> float:
    page.goto(url)
    page.wait_for_selector("[data-name=loss][data-drawn]")
    started = time.perf_counter()
    page.get_by_role("button", name="Run", exact=True).click()
    page.wait_for_selector(".lw-live")
    page.wait_for_function(f"document.querySelector('{_TIMELINE}')", polling=200, timeout=300_000)
    return _since_ms(started)


def _time_predictions(page: Any, url: str) -> Iterator[tuple[str, float]]:
    """Time an edit and a slider that each need a new prediction. The server has cached none of them."""
    page.goto(f"{url}caffe")
    page.wait_for_selector(f"{_TIMELINE}[data-drawn]")
    editor = page.frame_locator("iframe").locator(".ace_editor")
    for outputs in range(17, 22):
        text = EXAMPLE_PROTOTXT.read_text(encoding="utf-8").replace("num_output: 16", f"num_output: {outputs}")
        edit = partial(editor.evaluate, "(node, text) => node.env.editor.setValue(text)", text)
        yield "from an edit to its predicted timeline", _new_timeline_ms(page, edit)
    page.goto(f"{url}what-if?run=recorded-mini-inception-b32-f2")
    page.wait_for_selector("text=How far to trust it")
    for _ in range(5):
        yield "moving What if's batch slider, mini-inception", _move_slider_ms(page, "Batch")


def _move_slider_ms(page: Any, name: str) -> float:
    return _new_timeline_ms(page, partial(page.get_by_role("slider", name=re.compile(f"^{name}")).press, "ArrowLeft"))


def _new_timeline_ms(page: Any, act: Callable[[], object]) -> float:
    """Return the time from an action until the page has drawn another timeline."""
    page.evaluate(f"document.querySelector('{_TIMELINE}').dataset.old = ''")
    started = time.perf_counter()
    act()
    page.wait_for_function(f"document.querySelector('{_TIMELINE}[data-drawn]:not([data-old])')", polling=20)
    return _since_ms(started)


def _since_ms(started: float) -> float:
    return (time.perf_counter() - started) * 1e3
