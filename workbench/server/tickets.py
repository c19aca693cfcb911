"""The record of a run that was submitted to the server. It is saved to a file, to outlive the tab and the server."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, Field, ValidationError

from lanework.engine.errors import RunError
from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically
from lanework.engine.spec.settings import Settings

from .. import store


class Ticket(BaseModel):
    """Who submitted a run, and how far it has got."""

    path: Path  # The Run file, which exists once the first schedule has finished.
    owner: str  # The id of the Visitor who submitted it.
    settings: Settings
    # Set when the run profiles a script. Arguments may contain secrets, so they are not saved.
    script_arguments: tuple[str, ...] | None = Field(default=None, exclude=True)
    limited: bool = False  # A visitor's limits on time and memory apply.
    state: Literal["waiting", "running", "complete", "failed", "cancelled"] = "waiting"
    message: str = ""  # Why the run failed, or who cancelled it.
    seen: bool = False  # The owner has opened the result.
    dismissed: bool = False  # The owner has closed the notice about its outcome.
    server_pid: int = Field(default_factory=os.getpid)

    @property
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

    A run that was cut short is marked as failed. One that another live server is handling is left out.
    """
    tickets = []
    for file in sorted((folders.home() / "tickets").glob("*.json")):
        with suppress(OSError, ValidationError):
            ticket = Ticket.model_validate_json(file.read_bytes())
            if ticket.active and ticket.server_pid != os.getpid() and psutil.pid_exists(ticket.server_pid):
                continue
            if ticket.active:
                ticket.update(state="failed", message="The server stopped before this run had finished.")
            if ticket.dismissed and not ticket.path.exists():
                file.unlink()
            else:
                tickets.append(ticket)
    return tickets
