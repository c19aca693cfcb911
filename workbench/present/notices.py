"""Sorts what a run has to say besides its figures, so that only a real problem looks like one."""

from dataclasses import dataclass
from itertools import groupby
from textwrap import dedent

from lanework.engine.analysis.script_gain import script_notes
from lanework.engine.analysis.speedup import best
from lanework.engine.runs.run import Run

from .controls import naming_controls

# A saved note is only text. These openings, which earlier releases share, tell apart the few that have a place of
# their own. Any other note is shown as a remark.
_ABOUT_LOSSES = "Losses and accuracies "
_ABOUT_OTHER_PROGRAMS = "Other programs "
_ABOUT_A_PYTORCH_BUG = "This PyTorch "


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
    problems, remarks, about_losses = [], [], []
    shown_as_sections = script_notes(run)
    for note in run.notes:
        if note.startswith(_ABOUT_LOSSES):
            about_losses.append(note)
        elif note.startswith((_ABOUT_OTHER_PROGRAMS, _ABOUT_A_PYTORCH_BUG)):
            problems.append(note)
        elif note not in shown_as_sections:
            remarks.append(note)
    if run.disturbed and run.baseline is None:  # Earlier releases' note speaks of speedups, and this run has none.
        problems = [note for note in problems if not note.startswith(_ABOUT_OTHER_PROGRAMS)]
        problems.append("Other programs kept the machine busy, so this step time may be too long.")
    if (fastest := best(run)) and fastest.fusion_note:
        remarks.append(f"{fastest.schedule} ran unfused: {fastest.fusion_note.rstrip('.')}.")
    error = run.error or ("" if run.status == "complete" else f"This run is marked as {run.status}.")
    return RunNotices(error, problems, remarks, about_losses)


def message_blocks(message: str) -> list[MessageBlock]:
    """Divide an error's message into its prose and its indented lines, which quote code or a program's output."""
    lines_by_kind = groupby(message.splitlines(), key=lambda line: line.startswith("  "))
    return [MessageBlock(dedent("\n".join(lines)), is_quoted) for is_quoted, lines in lines_by_kind]
