"""The server's queue of runs. They train one at a time, in the order that they were submitted."""

import os
import threading
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.spec.settings import Settings

from ..jobs.job import Job, Worker, start_worker
from ..jobs.messages import Limits, RunRequest
from ..jobs.processes import lower_priority
from ..privacy import is_hosted
from . import class_settings, waiting_time
from .access import Visitor
from .gpus import gpu_names
from .predictions import predictor
from .tickets import Ticket, load_earlier_tickets

VISITOR_LIMITS = Limits(seconds=300, memory_mib=8192)
MAX_WAITING = 60
MAX_WAITING_PER_VISITOR = 2
_DOUBLE_CLICK_S = 2.0
_PRELOAD_DELAY_S = 4.0  # A worker's imports occupy a core for seconds, so let the page finish drawing first.
_MIN_CORES_TO_PRELOAD_DURING_RUN = 8  # With this many, those imports do not disturb a run on the GPU.
_IDLE_CPU_PERCENT = 5


@dataclass(frozen=True)
class _Submission:
    ticket: Ticket
    time_s: float


class Board:
    """Holds a ticket for every run, and starts a worker for each in turn. It is safe to use from many threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tickets = {ticket.id: ticket for ticket in load_earlier_tickets()}  # In order of submission.
        self._jobs: dict[str, Job] = {}  # By ticket id. It holds at most one job: the running one.
        self._last_submissions: dict[str, _Submission] = {}  # By visitor id.
        self._spare_worker: Worker | None = None
        self._preloading_enabled = False
        with self._lock:
            self._start_next()  # An earlier server may have left runs waiting.

    def submit(self, settings: Settings, visitor: Visitor, script_arguments: tuple[str, ...] | None = None) -> Ticket:
        """Queue a run and return its ticket. The second click of a double click gets the first one's ticket."""
        with self._lock:
            last = self._last_submissions.get(visitor.id)
            is_repeat = last is not None and last.ticket.active and last.ticket.settings == settings
            if last and is_repeat and time.monotonic() - last.time_s < _DOUBLE_CLICK_S:
                return last.ticket
            if not visitor.manages_all:
                self._check_room_in_queue(visitor)
            ticket = Ticket(
                path=folders.new_run_path(settings.network),
                owner=visitor.id,
                settings=settings,
                script_arguments=script_arguments,
                limited=not visitor.is_owner,
                in_class=is_hosted(),
            )
            self._add(ticket)
            self._last_submissions[visitor.id] = _Submission(ticket, time.monotonic())
            self._start_next()
            return ticket

    def register_upload(self, path: Path, settings: Settings, visitor: Visitor) -> None:
        """Record that an uploaded Run belongs to the visitor who uploaded it."""
        self._add(
            Ticket(path=path, owner=visitor.id, settings=settings, state="complete", dismissed=True, uploaded=True)
        )

    def register_prediction(self, path: Path, settings: Settings, visitor: Visitor) -> None:
        """Record that a predicted Run belongs to the visitor who asked for it."""
        self._add(Ticket(path=path, owner=visitor.id, settings=settings, state="complete", predicted=True))

    def register_deletion(self, run_id: str, visitor: Visitor) -> None:
        """Record that a visitor has deleted a Run's file. If it was someone else's, they get a notice."""
        if ticket := self.find(run_id):
            by_whom = "The lecturer" if is_hosted() else "The server's owner"
            is_own = ticket.owner == visitor.id
            message = "You deleted this run." if is_own else f"{by_whom} deleted this run."
            ticket.update(state="deleted", message=message, dismissed=is_own)

    @property
    def is_paused(self) -> bool:
        return is_hosted() and class_settings.current().queue_paused

    def set_paused(self, *, paused: bool) -> None:
        """Stop starting a class's runs, or start again. The running one finishes, and more may be submitted."""
        with self._lock:
            class_settings.change(queue_paused=paused)
            self._start_next()

    def wait_s(self, ticket: Ticket) -> float:
        """Return about how long a waiting run will still wait, unless the queue is paused."""
        with self._lock:
            time_left_s = next((job.time_left_s() for job in self._jobs.values()), None)
        return waiting_time.wait_s(ticket, self.tickets(), time_left_s)

    def cancel(self, ticket: Ticket, visitor: Visitor) -> None:
        """Cancel a waiting or running run, if the visitor may."""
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
        """Return whether the visitor may cancel, rename or delete a run."""
        ticket = self.find(run_id)
        return visitor.manages_all or (ticket is not None and ticket.owner == visitor.id)

    def may_see(self, run_id: str, visitor: Visitor) -> bool:
        """Return whether the visitor may see a run of this machine's. A student sees theirs, and shared ones."""
        return self.may_change(run_id, visitor) or self.is_shared(run_id)

    def visible_run_ids(self, visitor: Visitor) -> set[str]:
        """Return the ids of the runs that a student or a guest may see."""
        shared_ids = class_settings.current().shared_run_ids if is_hosted() else ()
        return {ticket.id for ticket in self.tickets() if ticket.owner == visitor.id}.union(shared_ids)

    def is_shared(self, run_id: str) -> bool:
        """Return whether the lecturer has shared a run with the class."""
        return is_hosted() and run_id in class_settings.current().shared_run_ids

    def find(self, run_id: str | None) -> Ticket | None:
        return self._tickets.get(run_id or "")

    def job_of(self, ticket: Ticket) -> Job | None:
        """Return the ticket's job, if it is running."""
        return self._jobs.get(ticket.id)

    def tickets(self) -> list[Ticket]:
        with self._lock:
            return list(self._tickets.values())

    def waiting(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets() if ticket.state == "waiting"]

    def keep_a_worker_ready(self) -> None:
        """From now on, start each run's worker in advance, whenever that disturbs no timing."""
        if not self._preloading_enabled:
            self._preloading_enabled = True
            self._schedule_preload()

    def worker_is_ready(self) -> bool:
        """Return whether the spare worker has finished its imports. This takes a second to measure."""
        worker = self._spare_worker
        if worker is None:
            return False
        return worker.poll() is not None or psutil.Process(worker.pid).cpu_percent(interval=1.0) < _IDLE_CPU_PERCENT

    def take_worker(self) -> Worker:
        """Return the spare worker if it is alive, or else a new one."""
        with self._lock:
            worker = self._spare_worker
            self._spare_worker = None
            self._schedule_preload()
            return worker if worker and worker.poll() is None else start_worker()

    def _check_room_in_queue(self, visitor: Visitor) -> None:
        owners = [ticket.owner for ticket in self.waiting()]
        if owners.count(visitor.id) >= MAX_WAITING_PER_VISITOR:
            raise InputError(f"You have {MAX_WAITING_PER_VISITOR} runs waiting already. Let one start, or cancel one.")
        if len(owners) >= MAX_WAITING:
            raise InputError(f"{MAX_WAITING} runs are waiting already. Try again shortly.")

    def _add(self, ticket: Ticket) -> None:
        with self._lock:
            self._tickets[ticket.id] = ticket
            ticket.update(submitted_at_s=time.time())

    def _start_next(self) -> None:
        """Start the first waiting run, unless one is running or the queue is paused. The caller holds the lock."""
        for ticket in self.waiting():
            if self._jobs or self.is_paused:
                break
            try:
                worker = self.take_worker()
            except OSError as error:
                ticket.update(state="failed", message=f"Cannot start a worker: {error.strerror}.")
                continue
            _yield_cpu_to_class(worker, ticket.settings.device)
            order = RunRequest(settings=ticket.settings, path=ticket.path, script_arguments=ticket.script_arguments)
            job = Job([order], VISITOR_LIMITS if ticket.limited else None, worker=worker)
            self._jobs[ticket.id] = job
            ticket.update(state="running", started_at_s=time.time())
            threading.Thread(target=self._finish, args=(ticket, job), daemon=True).start()
        self._schedule_preload()

    def _finish(self, ticket: Ticket, job: Job) -> None:
        """Wait for a job to end, record its outcome, and start the next."""
        status = job.outcome()
        with self._lock:
            if ticket.active:  # After a cancellation, two threads get here.
                duration_s = time.time() - (ticket.started_at_s or time.time())
                ticket.update(state=status.state, message=status.message, duration_s=duration_s)
                del self._jobs[ticket.id]
                self._start_next()

    def _schedule_preload(self) -> None:
        if self._preloading_enabled:
            timer = threading.Timer(_PRELOAD_DELAY_S, self._preload)
            timer.daemon = True
            timer.start()

    def _preload(self) -> None:
        """Start a spare worker, if there is none and its imports would not disturb the running job."""
        with self._lock:
            runs_on_gpu = gpu_names() and all(job.orders[0].settings.device != "cpu" for job in self._jobs.values())
            has_spare_cores = (os.cpu_count() or 1) >= _MIN_CORES_TO_PRELOAD_DURING_RUN
            worth_doing_during_run = self.waiting() and runs_on_gpu and has_spare_cores
            if self._spare_worker is None and (not self._jobs or worth_doing_during_run):
                self._spare_worker = start_worker(preload=True)
                _yield_cpu_to_class(self._spare_worker)
            if not (self._jobs or gpu_names()):  # Predict is then the main button.
                predictor().warm_up()


def _yield_cpu_to_class(worker: Worker, device: str = "auto") -> None:
    """On a class's server, let the pages go before a worker that trains on the CPU, which would take every core.

    If that disturbs its timing, the Run says so. A GPU run has no such check, and needs only one core.
    """
    if is_hosted() and (device == "cpu" or not gpu_names()):
        lower_priority(worker.pid)


_creation_lock = threading.Lock()


def board() -> Board:
    """Return the one Board of the current data folder."""
    with _creation_lock:
        return _board_of(folders.home())


@cache
def _board_of(home: Path) -> Board:
    return Board()
