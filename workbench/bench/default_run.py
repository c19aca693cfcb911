"""`lanework bench --suite default-run`: the time from pressing Run to the full result, in the server alone."""

import time
from statistics import median

from lanework.engine.errors import RunError
from lanework.engine.runs.run import Run
from lanework.engine.spec.settings import Settings
from lanework.sample_nets import SAMPLES

from .. import store
from ..present import terminal, wording
from ..present.run_view import run_html
from ..server.access import Visitor
from ..server.gpus import default_steps
from ..server.job_board import board

REPEATS = 3


def print_default_run_times() -> None:
    """Time the page's default run. Each finds a worker ready, as it does once the page has been open for a while."""
    settings = Settings.parse(network=next(iter(SAMPLES)), steps=default_steps())
    board().keep_a_worker_ready()
    seconds = []
    for _ in range(REPEATS):
        while not board().worker_is_ready():
            time.sleep(0.1)
        started = time.perf_counter()
        run = _run_and_render(settings)
        seconds.append(time.perf_counter() - started)
        caveat = ", on a busy machine" if run.disturbed else ""
        terminal.say(f"{seconds[-1]:.1f} s, with {len(run.results[0].rounds_ms)} timing rounds{caveat}")
    terminal.say(f"Measured on {wording.hardware(run)}: {run.network}, {settings.steps} steps", style="bold")
    terminal.say(f"From Run to the full result: median {median(seconds):.1f} s, slowest {max(seconds):.1f} s")


def _run_and_render(settings: Settings) -> Run:
    ticket = board().submit(settings, Visitor("benchmark", manages_all=True))
    while ticket.active:
        time.sleep(0.05)
    ticket.update(dismissed=True)
    entry = store.find(ticket.path)
    if ticket.state != "complete" or not entry:
        raise RunError(ticket.message)
    run = entry.load()
    run_html(run, recorded=False, key="")
    return run
