"""Runs a training script as `python` would, under a follower that measures one of its steps."""

import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from textwrap import indent

from ...capture.source_lines import call_step
from ...errors import InputError
from ...experiment.listener import Progress
from ...runs.run import Run
from ...spec.settings import Settings
from ...workloads.user_code import as_input_error
from .follower import ScriptFollower, StopScript
from .output import ScriptOutput

_ERROR_OUTPUT_LINES = 12


def profile_script(
    settings: Settings,
    arguments: Sequence[str] = (),
    progress: Progress = lambda done, doing: None,
    *,
    try_train: bool = True,
    before_measuring: Callable[[], None] = lambda: None,
    on_outcome: Callable[[Run | Exception], None] = lambda outcome: None,
) -> Run:
    """Run the file `settings.network` as `python` would, and measure one of its steps under each schedule.

    With `try_train`, the script also takes some steps as under `train`, to predict what that would give.

    `before_measuring` is called after the script's last step. `on_outcome` gets the Run, or Lanework's own error, if
    that comes while the script is still in its loop. A worker ends the process there, so that no `finally` block of
    the script runs. The worker also protects the user's files; this function does not.
    """
    path = Path(settings.network).resolve()
    output = ScriptOutput()
    follower = ScriptFollower(settings, arguments, output, progress, before_measuring, on_outcome, try_train=try_train)
    progress(0.0, "waiting for the script's first training step")
    with _quoting_on_error(output):
        with (
            _script_environment(path, arguments),
            output.capturing(),
            follower.hooks.installed(),
            closing(follower),
            suppress(StopScript),
            as_input_error(f"{path.name} failed"),
        ):
            _run_as_main(path)
        return follower.result(path.name)


def _run_as_main(path: Path) -> None:
    try:
        call_step(lambda: runpy.run_path(str(path), run_name="__main__"))
    except SystemExit as leaving:
        if isinstance(leaving.code, int | None):
            if leaving.code:
                raise InputError(f"{path.name} exited with status {leaving.code}.") from leaving
        else:
            raise InputError(f"{path.name} exited: {leaving.code}") from leaving


@contextmanager
def _quoting_on_error(output: ScriptOutput) -> Iterator[None]:
    """Add the script's last output to an InputError. It often holds the cause, as argparse's message does."""
    try:
        yield
    except InputError as error:
        if not (tail := output.tail(_ERROR_OUTPUT_LINES)):
            raise
        raise InputError(f"{error}\nIts output ended with:\n{indent(tail, '  ')}") from error.__cause__


@contextmanager
def _script_environment(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    """Set `sys.argv` and `sys.path` as `python script.py arguments…` would."""
    argv, import_path = sys.argv, sys.path
    sys.argv = [str(path), *arguments]
    sys.path = [str(path.parent), *import_path]
    try:
        yield
    finally:
        sys.argv, sys.path = argv, import_path
