"""Gather each student's runs, drafts and solved puzzles, for the Class page and its download."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .. import store
from ..store import Entry
from . import solved_puzzles
from .job_board import board
from .roster import Student
from .solved_puzzles import SolvedPuzzle
from .tickets import Ticket


@dataclass(frozen=True)
class StudentRun:
    ticket: Ticket
    entry: Entry | None  # None if the run has not ended, or saved nothing.


@dataclass(frozen=True)
class StudentWork:
    student: Student
    runs: Sequence[StudentRun]  # Oldest first. Deleted runs are left out.
    solved: dict[str, SolvedPuzzle]  # By the puzzle's name.


def work_of(students: Sequence[Student]) -> list[StudentWork]:
    """Return the work of each of `students`, in the same order."""
    tickets_by_owner: dict[str, list[Ticket]] = defaultdict(list)
    for ticket in board().tickets():
        if ticket.state != "deleted":
            tickets_by_owner[ticket.owner].append(ticket)
    work = []
    for student in students:
        tickets = tickets_by_owner[student.id]
        runs = [StudentRun(ticket, None if ticket.active else store.find(ticket.path)) for ticket in tickets]
        work.append(StudentWork(student, runs, solved_puzzles.solved_by(student.id)))
    return work
