"""Runs a job from the terminal, with a progress bar."""

import signal
from collections.abc import Sequence

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ..present.terminal import console
from .job import Job
from .messages import RunRequest, Status

_STOPPED_BY_TORCHRUN = "Another rank stopped or died, or the job was cancelled, so torchrun ended this rank."


def run_with_progress(orders: Sequence[RunRequest], title: str, rank: int | None = None) -> Status:
    """Run a job and return its final status. Ctrl-C and SIGTERM cancel it, and keep the schedules that finished."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    job = Job(orders, rank=rank)
    try:
        with _progress_display(hidden=bool(rank)) as display:
            task = display.add_task("", total=1.0, title=title)
            while (status := job.wait(0.1)).state == "running":
                display.update(task, completed=status.done, description=status.message)
            return job.wait()
    except KeyboardInterrupt:
        return job.cancel() if rank is None else job.cancel(_STOPPED_BY_TORCHRUN)
    finally:
        # When one rank fails, torchrun sends SIGTERM to the others, which still have results or an error to print.
        signal.signal(signal.SIGTERM, previous_handler if rank is None else signal.SIG_IGN)


def _progress_display(*, hidden: bool) -> Progress:
    stderr = console(stderr=True)
    return Progress(
        TextColumn("{task.fields[title]}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=stderr,
        transient=True,
        disable=hidden or not stderr.is_terminal,
    )
