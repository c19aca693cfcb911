"""Sorts what a run has to say besides its figures, so that only a real problem looks like one."""

from dataclasses import dataclass
from itertools import groupby
from textwrap import dedent

from lanework.engine.analysis.script_gain import script_notes
from lanework.engine.analysis.speedup import best
from lanework.engine.runs.run import Run

from .controls import naming_controls


@dataclass(frozen=True)
class RunNotices:
    error: str  # Why the run is not complete, or empty if it is.
    problems: list[str]  # Reasons to distrust the result.
    remarks: list[str]
    about_losses: list[str]  # Why the loss curves differ, which is expected.

    def naming_controls(self) -> "RunNotices":
        """Return these notices with the sidebar's controls in place of command-line flags."""
        return RunNotices(
            error=naming_controls(self.error),
            problems=list(map(naming_controls, self.problems)),
            remarks=list(map(naming_controls, self.remarks)),
            about_losses=list(map(naming_controls, self.about_losses)),
        )


@dataclass(frozen=True)
class MessageBlock:
    text: str
    is_quoted: bool


def notices_of(run: Run) -> RunNotices:
    """Sort a run's notes, and leave out those that its view shows in another form."""
    problems, about_losses = list(run.warning_notes), list(run.loss_notes)
    shown_elsewhere = {*problems, *about_losses, *script_notes(run)}
    remarks = [note for note in run.notes if note not in shown_elsewhere]
    if run.disturbed and run.baseline is None:  # The saved note may speak of speedups, and this run has none.
        problems = ["Other programs kept the machine busy, so this step time may be too long."]
    if (fastest := best(run)) and fastest.fusion_note:
        remarks.append(f"{fastest.schedule} ran unfused: {fastest.fusion_note.rstrip('.')}.")
    error = run.error or ("" if run.status == "complete" else f"This run is marked as {run.status}.")
    return RunNotices(error, problems, remarks, about_losses)


def message_blocks(message: str) -> list[MessageBlock]:
    """Divide an error's message into its prose and its indented lines, which quote code or a program's output."""
    lines_by_kind = groupby(message.splitlines(), key=lambda line: line.startswith("  "))
    return [MessageBlock(dedent("\n".join(lines)), is_quoted) for is_quoted, lines in lines_by_kind]
