"""The record of a run that was submitted to the server. It is saved to a file, to outlive the tab and the server."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, Field, ValidationError

from lanework.engine.errors import RunError
from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically
from lanework.engine.spec.settings import Settings

from .. import store
from ..privacy import is_hosted

_START_TIME_TOLERANCE_S = 2.0  # The system derives a process's start from the clock, which may be adjusted.


class Ticket(BaseModel):
    """Who submitted a run, and how far it has got."""

    path: Path  # The Run file, which exists once the first schedule has finished.
    owner: str  # The id of the Visitor who submitted it.
    settings: Settings
    # Set when the run profiles a script. Arguments may contain secrets, so they are not saved.
    script_arguments: tuple[str, ...] | None = Field(default=None, exclude=True)
    prediction_id: str | None = None  # The predicted Run that this run puts to the test.
    limited: bool = False  # A visitor's limits on time and memory apply.
    state: Literal["waiting", "running", "complete", "failed", "cancelled", "deleted"] = "waiting"
    message: str = ""  # Why the run failed, or who cancelled or deleted it.
    seen: bool = False  # The owner has opened the result.
    dismissed: bool = False  # The owner has closed the notice about its outcome.
    in_class: bool = False  # It was submitted to a shared server, so the next such server resumes it.
    predicted: bool = False  # Its Run is a prediction, which did not wait in the queue.
    uploaded: bool = False  # Its Run was uploaded, and not made here.
    was_interrupted: bool = False  # A server stopped while running it, and it was queued again.
    submitted_at_s: float = 0.0
    started_at_s: float | None = None
    duration_s: float | None = None
    server_pid: int = Field(default_factory=os.getpid)

    @cached_property
    def id(self) -> str:
        """The id of the ticket's Run in the store."""
        return store.id_of(self.path)

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    def update(self, **changes: object) -> None:
        """Change some fields, and save the ticket."""
        for name, value in changes.items():
            setattr(self, name, value)
        self.save()

    def save(self) -> None:
        with suppress(RunError):  # On a full disk, the ticket still works for as long as the server runs.
            write_atomically(self.path.parents[1] / "tickets" / f"{self.id}.json", self.model_dump_json().encode())


def load_earlier_tickets() -> list[Ticket]:
    """Return the tickets that earlier servers left, oldest first, and delete those that are no longer needed.

    A shared server resumes a class's unfinished runs, and a local server leaves those out. Any other run that was cut
    short is marked as failed. One that another live server is handling is left out.
    """
    tickets = []
    for file in sorted((folders.home() / "tickets").glob("*.json")):
        with suppress(OSError, ValidationError):
            ticket = Ticket.model_validate_json(file.read_bytes())
            if ticket.active and (_is_handled_elsewhere(ticket, file) or (ticket.in_class and not is_hosted())):
                continue
            if ticket.active:
                _take_over(ticket)
            if ticket.dismissed and ticket.state != "deleted" and not ticket.path.exists():
                file.unlink()
            else:
                tickets.append(ticket)
    return sorted(tickets, key=lambda ticket: ticket.submitted_at_s)


def _is_handled_elsewhere(ticket: Ticket, file: Path) -> bool:
    """Return whether the server that saved the ticket is alive. After a reboot, a newer process may have its pid."""
    if ticket.server_pid == os.getpid():
        return False
    try:
        process = psutil.Process(ticket.server_pid)
        is_newer = process.create_time() > file.stat().st_mtime + _START_TIME_TOLERANCE_S
        return not is_newer and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _take_over(ticket: Ticket) -> None:
    """Put a class's unfinished run back in the queue, or fail it. One that is cut short twice may be the cause."""
    was_running = ticket.state == "running"
    if ticket.in_class and not (was_running and ticket.was_interrupted):
        ticket.update(state="waiting", was_interrupted=ticket.was_interrupted or was_running, server_pid=os.getpid())
    else:
        ticket.update(state="failed", message="The server stopped before this run had finished.")
