"""`lanework bench --suite class`: thirty browsers join a class, read lessons, move puzzles and queue runs.

An answer is timed from a student's click until its result is painted. Afterwards the server is killed and started
again, and the lecturer's download must still hold every student and every run.
"""

import asyncio
import csv
import io
import os
import shutil
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Sequence
from statistics import median, quantiles
from typing import Any
from urllib.parse import urljoin, urlsplit

import psutil

from lanework.engine.errors import InputError

from ..present import terminal
from .pages import chromium_path, running_server
from .simulated_student import SimulatedStudent

_STUDENTS = 30
_ARRIVAL_INTERVAL_S = 3.0  # Loading the scripts keeps a core busy for most of this time.
_PUZZLE_INTERVAL_S = 0.5  # Once everyone has arrived, the students turn to the puzzle one after another.
_IDLE_CORES = 0.1
_VIEWPORT = {"width": 1024, "height": 768}
_TOKENS = {"LANEWORK_TOKEN": "class", "LANEWORK_LECTURER_TOKEN": "lecturer"}
# The browsers share the server's cores, as real students' do not. These flags spare work that no answer depends on.
_BROWSER_FLAGS = [
    "--disable-gpu",
    "--js-flags=--no-turbofan --no-maglev --no-flush-bytecode --no-memory-reducer --single-threaded-gc "
    "--min-semi-space-size=32 --initial-old-space-size=500",
]


def run_class(count: int = _STUDENTS) -> int:
    """Simulate a class of `count` students, print how long the answers took, and return 1 if anything was lost."""
    try:
        from playwright.async_api import async_playwright
    except ImportError as error:
        raise InputError("This suite needs Playwright and Chromium: pip install playwright") from error

    async def simulate(home: str) -> int:
        async with async_playwright() as playwright:
            executable = shutil.which("chromium-headless-shell") or chromium_path()
            browser = await playwright.chromium.launch(executable_path=executable, args=_BROWSER_FLAGS)
            return await _hold_class(browser, count, {"LANEWORK_HOME": home, **_TOKENS})

    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as folder:  # A killed server's worker ends a bit later.
        return asyncio.run(simulate(folder))


async def _hold_class(browser: Any, count: int, environment: dict[str, str]) -> int:
    async def new_browser() -> Any:
        return await browser.new_page(viewport=_VIEWPORT, reduced_motion="reduce")  # It has its own cookies and cache.

    with running_server(environment, "--host", "127.0.0.1") as link:
        url = urljoin(link, "/")
        server = next(child for child in psutil.Process().children() if "lanework.workbench" in child.cmdline())
        lecturer = await new_browser()
        await lecturer.goto(f"{url}class?token={_TOKENS['LANEWORK_LECTURER_TOKEN']}")
        await lecturer.wait_for_selector(".lw-students", timeout=120_000)
        students = [SimulatedStudent(number, await new_browser()) for number in range(1, count + 1)]
        await _wait_until_idle(server)  # A lecturer starts the server some time before the class.

        started_s, earlier_cpu_s = time.perf_counter(), _cpu_s(server)
        async with asyncio.TaskGroup() as tasks:
            for index, student in enumerate(students):
                arrival_s = index * _ARRIVAL_INTERVAL_S
                puzzle_s = count * _ARRIVAL_INTERVAL_S + index * _PUZZLE_INTERVAL_S
                tasks.create_task(student.attend(link.replace("/?", "/learn?"), arrival_s=arrival_s, puzzle_s=puzzle_s))
        _print_times(students, time.perf_counter() - started_s, _cpu_s(server) - earlier_cpu_s)
        for student in students:
            await student.page.close()
        await lecturer.goto("about:blank")
        server.kill()

    with running_server(environment, "--host", "127.0.0.1", port=urlsplit(url).port):
        runs = await _downloaded_runs(lecturer, url)
    losses = [loss for student in students for loss in student.losses] + _lost_runs(students, runs)
    statuses = ", ".join(f"{number} {status}" for status, number in Counter(run["status"] for run in runs).items())
    terminal.say(f"After a kill and a restart, the lecturer's download has {len(runs)} runs: {statuses}.")
    terminal.say("\n".join(losses) or "Nothing was lost.")
    return 1 if losses else 0


async def _wait_until_idle(server: psutil.Process) -> None:
    """Wait until the server has started its workers, and they and it have finished loading."""
    cpu_s = 0.0
    while True:
        await asyncio.sleep(1.0)
        workers = server.children()
        earlier_cpu_s, cpu_s = cpu_s, sum(map(_cpu_s, [server, *workers]))
        if workers and cpu_s - earlier_cpu_s < _IDLE_CORES:
            return


async def _downloaded_runs(lecturer: Any, url: str) -> list[dict[str, str]]:
    """Return the rows of runs.csv in the lecturer's download."""
    await lecturer.goto(f"{url}class")
    address = await lecturer.locator("a[href*='lanework/download/']").first.get_attribute("href", timeout=120_000)
    response = await lecturer.request.get(url + address, timeout=120_000)
    with zipfile.ZipFile(io.BytesIO(await response.body())) as archive:
        return list(csv.DictReader(io.StringIO(archive.read("runs.csv").decode("utf-8-sig"))))


def _lost_runs(students: Sequence[SimulatedStudent], runs: Sequence[dict[str, str]]) -> list[str]:
    """Return a sentence for each student who has not exactly one run, and for each run that ended with no result."""
    counts = Counter(run["student"] for run in runs)
    losses = [f"{student.name} has {counts[student.name]} runs." for student in students if counts[student.name] != 1]
    for run in runs:
        if run["message"] or not (run["file"] or run["status"] in ("waiting", "running")):
            losses.append(f"The run of {run['student']} has no result. {run['message']}")
    return losses


def _print_times(students: Sequence[SimulatedStudent], elapsed_s: float, server_cpu_s: float) -> None:
    times_s: dict[str, list[float]] = {}
    for student in students:
        for answer in student.answers:
            times_s.setdefault(answer.action, []).append(answer.time_s)
    all_s = [time_s for values in times_s.values() for time_s in values]
    rows = []
    for action, values in (times_s | {"all answers": all_s}).items():
        percentile_95 = quantiles(values, n=20, method="inclusive")[-1] if len(values) > 1 else values[0]
        rows.append(
            [action, str(len(values)), *(f"{each:.2f}" for each in (median(values), percentile_95, max(values)))]
        )
    terminal.say(
        f"Measured with {len(students)} headless browsers and the server on {os.cpu_count()} cores", style="bold"
    )
    terminal.print_table(["", "count", "median s", "95th percentile s", "slowest s"], rows)
    terminal.say(f"The class took {elapsed_s:.0f} s, in which the server used {server_cpu_s:.1f} s of CPU time.")


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
