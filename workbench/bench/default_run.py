"""`lanework bench --suite default-run`: from Run to the full result, by the server's own path, with no browser."""

import time
from statistics import median

from lanework.engine.errors import RunError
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
    """Each run finds its worker ready, as it does once the page has been open for some seconds."""
    settings = Settings.parse(network=next(iter(SAMPLES)), steps=default_steps())
    board().keep_a_worker_ready()
    seconds = []
    for _ in range(REPEATS):
        while not board().worker_is_ready():
            time.sleep(0.1)
        started = time.perf_counter()
        ticket = board().submit(settings, Visitor("benchmark", manages_all=True))
        while ticket.active:
            time.sleep(0.05)
        ticket.update(dismissed=True)
        if ticket.state != "complete" or not (entry := store.find(ticket.path)):
            raise RunError(ticket.message)
        run_html(run := entry.load(), recorded=False, key="")
        seconds.append(time.perf_counter() - started)
        rounds = len(run.results[0].rounds_ms)
        terminal.say(f"{seconds[-1]:.1f} s, with {rounds} timing rounds" + ", on a busy machine" * run.disturbed)
    terminal.say(f"Measured on {wording.hardware(run)}: {run.network}, {settings.steps} steps", style="bold")
    terminal.say(f"From Run to the full result: median {median(seconds):.1f} s, slowest {max(seconds):.1f} s")
