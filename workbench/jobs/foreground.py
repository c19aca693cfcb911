"""A job that the terminal waits for, with a progress bar."""

import signal
from collections.abc import Sequence

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ..present.terminal import console
from .job import Job
from .messages import Order, Status

_STOPPED_BY_TORCHRUN = "Another rank stopped or died, or the job was cancelled, so torchrun ended this rank."


def run_with_progress(orders: Sequence[Order], title: str, rank: int | None = None) -> Status:
    """Ctrl-C and SIGTERM cancel the job; the schedules that finished are kept."""
    name, doing = (TextColumn(text, markup=False) for text in ("{task.fields[title]}", "{task.description}"))
    columns = (name, BarColumn(bar_width=24), TaskProgressColumn(), TimeElapsedColumn(), doing)
    screen = console(stderr=True)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    job = Job(orders, rank=rank)
    try:
        with Progress(
            *columns, console=screen, transient=True, disable=bool(rank) or not screen.is_terminal
        ) as progress:
            bar = progress.add_task("", total=1.0, title=title)
            while (status := job.wait(0.1)).state == "running":
                progress.update(bar, completed=status.done, description=status.message)
            return job.wait()
    except KeyboardInterrupt:
        return job.cancel() if rank is None else job.cancel(_STOPPED_BY_TORCHRUN)
    finally:
        # When one rank fails, torchrun ends the others, which still have their results or their cause to print.
        signal.signal(signal.SIGTERM, previous if rank is None else signal.SIG_IGN)
