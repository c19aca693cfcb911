"""The puzzles that each visitor has solved. Each is a file in `solved/VISITOR/`, so it outlives the server."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically


class SolvedPuzzle(BaseModel, frozen=True):
    """A visitor's first solution of a puzzle."""

    puzzle: str
    plan: str  # Empty if the answer is that it cannot be done.
    own_waits: bool  # The student placed the waits.
    solved_at: datetime


def record(visitor_id: str, puzzle: str, plan: str, *, own_waits: bool = False) -> None:
    """Save a solution, unless the visitor has solved this puzzle before. Raises RunError if it cannot be written."""
    if puzzle not in solved_by(visitor_id):
        solved = SolvedPuzzle(puzzle=puzzle, plan=plan, own_waits=own_waits, solved_at=datetime.now(UTC))
        write_atomically(_folder(visitor_id) / f"{folders.slug(puzzle)}.json", solved.model_dump_json().encode())


def solved_by(visitor_id: str) -> dict[str, SolvedPuzzle]:
    """Return the visitor's solutions, by the puzzle's name."""
    solutions = {}
    for path in sorted(_folder(visitor_id).glob("*.json")):
        with suppress(OSError, ValidationError):
            solved = SolvedPuzzle.model_validate_json(path.read_bytes())
            solutions[solved.puzzle] = solved
    return solutions


def _folder(visitor_id: str) -> Path:
    return folders.home() / "solved" / visitor_id
