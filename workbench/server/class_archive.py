"""Pack a class's work into one ZIP archive. It holds no token.

students.csv                    a row for each student, with a column for each puzzle
runs.csv                        a row for each run, including those that failed
Ada-Lovelace-01/runs/           Run files, each beside the network text that it was made from
                drafts/         the texts in the student's editor
                puzzles.csv     the plans that solved the puzzles
"""

import codecs
import io
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from lanework.engine.errors import InputError
from lanework.engine.runs import folders

from .. import privacy, store
from ..present import wording
from ..present.file_names import network_file_name
from ..present.puzzles import PUZZLE_TEXTS
from ..present.run_table import run_row
from ..reports.csv_table import as_csv
from . import drafts
from .access import Visitor
from .class_work import StudentRun, StudentWork

_MAX_NAME_IN_FOLDER = 40
_RUN_COLUMNS = (
    "student", "file", "submitted_at", "origin", "title", "network", "batch", "status", "best_schedule", "step_ms",
    "speedup", "message",
)  # fmt: skip
_PUZZLE_COLUMNS = ("puzzle", "solved_at", "plan", "own_waits")


def class_archive(work: Sequence[StudentWork]) -> bytes:
    """Return the archive. `work` is in the order of joining, which numbers the folders."""
    content = io.BytesIO()
    student_rows, run_rows = [], []
    with ZipFile(content, "w", ZIP_DEFLATED) as archive:
        for number, each in enumerate(work, start=1):
            folder = folder_name(each.student.name, number)
            student_rows.append(_student_row(each, folder))
            run_rows += [{"student": each.student.name} | _add_run(archive, folder, run) for run in each.runs]
            for draft in drafts.saved_drafts(Visitor(each.student.id, manages_all=False)):
                saved_at = datetime.fromtimestamp(draft.saved_at_s, UTC)
                name = f"{saved_at:%Y%m%d-%H%M%S}-{folders.slug(Path(draft.name).stem)}-{draft.id}.prototxt"
                archive.writestr(f"{folder}/drafts/{name}", draft.text)
            solutions = [
                solved.model_dump() | {"solved_at": _time(solved.solved_at)} for solved in each.solved.values()
            ]
            archive.writestr(f"{folder}/puzzles.csv", _spreadsheet(solutions, _PUZZLE_COLUMNS))
        student_columns = ("student", "folder", "joined_at", "runs", "complete_runs", "puzzles_solved", *PUZZLE_TEXTS)
        archive.writestr("students.csv", _spreadsheet(student_rows, student_columns))
        archive.writestr("runs.csv", _spreadsheet(run_rows, _RUN_COLUMNS))
    return content.getvalue()


def folder_name(name: str, number: int) -> str:
    """Return a folder's name that is valid on every system, such as `Ada-Lovelace-01`.

    It keeps the letters, marks and digits of any script. The number makes it unique, and no reserved name such as CON.
    """
    kept = "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in name)
    return "-".join([*kept[:_MAX_NAME_IN_FOLDER].split(), f"{number:02}"])


def _student_row(work: StudentWork, folder: str) -> dict[str, object]:
    solved_at = {puzzle: _time(work.solved[puzzle].solved_at) for puzzle in PUZZLE_TEXTS if puzzle in work.solved}
    return {
        "student": work.student.name,
        "folder": folder,
        "joined_at": _time(work.student.joined_at),
        "runs": len(work.runs),
        "complete_runs": sum(run.ticket.state == "complete" for run in work.runs),
        "puzzles_solved": len(solved_at),
        **solved_at,
    }


def _add_run(archive: ZipFile, folder: str, student_run: StudentRun) -> dict[str, object]:
    """Write a run's files, if it has any, and return its row of runs.csv."""
    ticket, entry = student_run.ticket, student_run.entry
    row: dict[str, object] = {
        "submitted_at": _time(datetime.fromtimestamp(ticket.submitted_at_s, UTC)),
        "origin": "uploaded" if ticket.uploaded else "predicted" if ticket.predicted else "measured",
        "network": wording.network_name(ticket.settings.network),
        "batch": ticket.settings.batch,
        "status": ticket.state,
        "message": "" if ticket.state == "complete" else privacy.visible(ticket.message),
    }
    stem = f"{folder}/runs/{ticket.path.name.removesuffix(folders.SUFFIX)}"
    if entry is None:  # It failed early or has not ended, but its text still shows what the student tried.
        if not ticket.uploaded and (text := store.editor_text(ticket.settings.network)):
            archive.writestr(f"{stem}.prototxt", text)
        return row
    try:
        run = entry.load()
    except InputError as error:
        return row | {"status": "cannot be opened", "message": privacy.visible(str(error))}
    archive.writestr(stem + folders.SUFFIX, entry.content(), compress_type=ZIP_STORED)
    if run.network_text is not None:
        archive.writestr(stem + Path(network_file_name(run)).suffix, run.network_text)
    summary = run_row(entry.id, run, recorded=False)
    return row | {
        "file": stem + folders.SUFFIX,
        "title": run.title,
        "status": summary.status,
        "best_schedule": summary.best_schedule,
        "step_ms": summary.step_ms,
        "speedup": summary.speedup,
    }


def _spreadsheet(rows: Sequence[Mapping[str, object]], columns: Sequence[str]) -> bytes:
    return codecs.BOM_UTF8 + as_csv(rows, columns)  # Without the mark, Excel garbles every name that is not ASCII.


def _time(moment: datetime) -> str:
    return moment.astimezone().isoformat(timespec="seconds")
