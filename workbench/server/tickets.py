"""The record of a run that someone asked the server for. It is a file, so it outlives the tab and the server."""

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
    path: Path  # Of its Run, which exists once a schedule has finished.
    owner: str
    settings: Settings
    # For a script to profile. They may hold a token, so they stay out of the file.
    script_arguments: tuple[str, ...] | None = Field(default=None, exclude=True)
    state: Literal["waiting", "running", "complete", "failed", "cancelled"] = "waiting"
    message: str = ""  # Why it failed, or who cancelled it.
    seen: bool = False  # Its owner has opened its result.
    dismissed: bool = False
    server_pid: int = Field(default_factory=os.getpid)

    @property
    def id(self) -> str:
        """The same as its Run's."""
        return store.id_of(self.path)

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    def update(self, **changes: object) -> None:
        for name, value in changes.items():
            setattr(self, name, value)
        with suppress(RunError):  # On a full disk, the ticket still holds for as long as the server runs.
            write_atomically(self.path.parents[1] / "tickets" / f"{self.id}.json", self.model_dump_json().encode())


def earlier_tickets() -> list[Ticket]:
    """Those of earlier servers, the oldest first. What another server is still running is left to it."""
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
