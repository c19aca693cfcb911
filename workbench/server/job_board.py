"""The server's runs: who asked for each, and their order. They train one at a time, first come, first served."""

import os
import threading
import time
from functools import cache
from pathlib import Path

import psutil

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.spec.settings import Settings

from ..jobs.job import Job, Worker, start_worker
from ..jobs.messages import Order
from ..privacy import is_hosted
from . import hosting
from .access import Visitor
from .gpus import gpu_names
from .tickets import Ticket, earlier_tickets

_DOUBLE_CLICK_S = 2.0
_PRELOAD_AFTER_S = 2.0  # A worker's imports take a core for seconds, so a page that is being drawn goes first.
_CORES_TO_SPARE = 8  # With so many, those imports do not disturb a run on the GPU.


class Board:
    """Pages call this from many threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tickets = {ticket.id: ticket for ticket in earlier_tickets()}  # In the order of asking.
        self._jobs: dict[str, Job] = {}  # At most one: that of the running ticket.
        self._last_asked: dict[str, tuple[Ticket, float]] = {}  # By owner.
        self._spare: Worker | None = None
        self._preloads = False

    def submit(self, settings: Settings, visitor: Visitor, script_arguments: tuple[str, ...] | None = None) -> Ticket:
        with self._lock:
            if visitor.id in self._last_asked:
                last, asked_at = self._last_asked[visitor.id]
                if last.active and last.settings == settings and time.monotonic() - asked_at < _DOUBLE_CLICK_S:
                    return last
            if not visitor.manages_all:
                hosting.check_room_in_line([ticket.owner for ticket in self.waiting()], visitor.id)
            path = folders.new_run_path(settings.network)
            ticket = self._add(
                Ticket(path=path, owner=visitor.id, settings=settings, script_arguments=script_arguments)
            )
            self._last_asked[visitor.id] = ticket, time.monotonic()
            self._advance()
            return ticket

    def adopt(self, path: Path, settings: Settings, visitor: Visitor) -> None:
        """An uploaded Run is its uploader's."""
        self._add(Ticket(path=path, owner=visitor.id, settings=settings, state="complete", dismissed=True))

    def cancel(self, ticket: Ticket, visitor: Visitor) -> None:
        if not self.may_change(ticket.id, visitor):
            raise InputError("Only its owner or the lecturer can cancel this run.")
        by_lecturer = is_hosted() and ticket.owner != visitor.id
        message = "The lecturer cancelled this run." if by_lecturer else "The run was cancelled."
        with self._lock:
            if ticket.state == "waiting":
                ticket.update(state="cancelled", message=message)
            job = self.job_of(ticket)
        if job:
            job.cancel(message)
            self._finish(ticket, job)

    def may_change(self, run_id: str, visitor: Visitor) -> bool:
        ticket = self.find(run_id)
        return visitor.manages_all or (ticket is not None and ticket.owner == visitor.id)

    def find(self, run_id: str | None) -> Ticket | None:
        return self._tickets.get(run_id or "")

    def job_of(self, ticket: Ticket) -> Job | None:
        return self._jobs.get(ticket.id)

    def tickets(self) -> list[Ticket]:
        with self._lock:
            return list(self._tickets.values())

    def waiting(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets() if ticket.state == "waiting"]

    def keep_a_worker_ready(self) -> None:
        """From now on, the next run's worker is started ahead of it, whenever that disturbs no timing."""
        if not self._preloads:
            self._preloads = True
            self._preload_soon()

    def worker_is_ready(self) -> bool:
        """The next worker has done its imports, and sits idle."""
        spare = self._spare
        return spare is not None and (spare.poll() is not None or psutil.Process(spare.pid).cpu_percent(1.0) < 5)

    def take_worker(self) -> Worker:
        with self._lock:
            spare, self._spare = self._spare, None
            self._preload_soon()
            return spare if spare and spare.poll() is None else start_worker()

    def _add(self, ticket: Ticket) -> Ticket:
        with self._lock:
            self._tickets[ticket.id] = ticket
            ticket.update()
            return ticket

    def _advance(self) -> None:
        while not self._jobs and (waiting := self.waiting()):
            ticket = waiting[0]
            try:
                worker = self.take_worker()
            except OSError as error:
                ticket.update(state="failed", message=f"Cannot start a worker: {error.strerror}.")
                continue
            order = Order(settings=ticket.settings, path=ticket.path, script_arguments=ticket.script_arguments)
            job = self._jobs[ticket.id] = Job([order], hosting.LIMITS if is_hosted() else None, worker=worker)
            ticket.update(state="running")
            threading.Thread(target=self._finish, args=(ticket, job), daemon=True).start()
        self._preload_soon()

    def _finish(self, ticket: Ticket, job: Job) -> None:
        status = job.outcome()
        with self._lock:
            if ticket.active:
                ticket.update(state=status.state, message=status.message)
                del self._jobs[ticket.id]
                self._advance()

    def _preload_soon(self) -> None:
        if self._preloads:
            timer = threading.Timer(_PRELOAD_AFTER_S, self._preload)
            timer.daemon = True
            timer.start()

    def _preload(self) -> None:
        with self._lock:
            on_gpu = gpu_names() and all(job.orders[0].settings.device != "cpu" for job in self._jobs.values())
            beside_run = self.waiting() and on_gpu and (os.cpu_count() or 1) >= _CORES_TO_SPARE
            if self._spare is None and (not self._jobs or beside_run):
                self._spare = start_worker(preload=True)


_making = threading.Lock()


def board() -> Board:
    with _making:
        return _board_of(folders.home())


@cache
def _board_of(home: Path) -> Board:
    return Board()
