"""`lanework bench --suite puzzles --out FOLDER`: record the steps for Schedule it yourself, on a GPU."""

import gzip
from pathlib import Path

from lanework.engine.analysis.puzzle import Puzzle, PuzzleFile
from lanework.engine.runs import folders
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import load_run
from lanework.engine.spec.settings import Settings

from ..jobs.foreground import run_with_progress
from ..jobs.messages import RunRequest
from ..present import terminal
from ..present.wording import number

_SCHEDULES = {
    "fork-and-join": "branch-parallel",
    "weight-gradients": "branch-parallel",
    "two-micro-batches": "pipelined",
    "frozen-blocks": "branch-parallel",
}
RECORDINGS = {
    name: Settings.parse(
        network=f"puzzle:number={position}", schedules=(schedule,), batch=64, steps=10, lanes=3, device="cuda"
    )
    for position, (name, schedule) in enumerate(_SCHEDULES.items(), start=1)
}


def record_puzzles(out: Path | None) -> int:
    """Record each puzzle, write it into `out`, print its times, and return the exit status."""
    rows = []
    for name, settings in RECORDINGS.items():
        request = RunRequest(settings=settings, path=folders.new_run_path(settings.network))
        status = run_with_progress([request], name)
        if status.state != "complete":
            terminal.say(status.message, style="red", stderr=True)
            return status.exit_status
        puzzle = Puzzle(file_for(load_run(request.path)))
        if out:
            content = gzip.compress(puzzle.file.model_dump_json().encode(), mtime=0)
            write_atomically(out / f"{name}{folders.SUFFIX}", content)
        times_us = (puzzle.one_lane_us, puzzle.target_us, puzzle.bound_us, puzzle.planner_us)
        rows.append([name, *map(number, (*times_us, puzzle.planned.step_ms * 1e3))])
    terminal.print_table(["µs", "one stream", "to beat", "bound", "planner, predicted", "planner, measured"], rows)
    return 0


def file_for(run: Run) -> PuzzleFile:
    """Return the puzzle for a recorded Run."""
    from lanework.engine.experiment.puzzles import puzzle_file

    from ..jobs.networks import load_workload

    return puzzle_file(run, load_workload(run.settings))
