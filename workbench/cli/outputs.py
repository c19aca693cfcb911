"""Checks a command's output paths before it does any work."""

from collections.abc import Sequence
from pathlib import Path

from lanework.engine.runs.folders import SUFFIX
from lanework.engine.runs.output_files import require_writable
from lanework.engine.spec.files import (
    NamedPath,
    data_inputs,
    expand_user,
    is_existing_file,
    network_inputs,
    require_separate,
)
from lanework.engine.spec.settings import Settings

_BENCH_FILE_PATTERNS = (f"*{SUFFIX}", "tiles.csv", "loops.json", "zoo.json")


def check_output(out: Path, inputs: Sequence[NamedPath]) -> None:
    """Raise InputError if `--out` cannot be written, or would overwrite an input."""
    require_separate([NamedPath("--out", out)], inputs)
    require_writable(out)


def check_run_output(out: Path, settings: Settings, script_arguments: Sequence[str] | None) -> None:
    """Check the `--out` of `run`, `sweep` or `profile`."""
    require_separate([*settings.output_files(), NamedPath("--out", out)], inputs=())
    if script_arguments is None:
        check_output(out, settings.input_files())
    else:
        check_output(out, [NamedPath("the script", Path(settings.network)), *_files_named_in(script_arguments)])


def check_bench_output(folder: Path, networks: Sequence[str], data: Sequence[str]) -> None:
    """Check the `--out` folder of `bench`, and the files in it that a suite may replace."""
    inputs = [source for network in networks for source in network_inputs(network)]
    inputs += [source for pair in data for source in data_inputs(pair.partition("=")[2])]
    require_writable(folder / f"run{SUFFIX}")
    for pattern in _BENCH_FILE_PATTERNS:
        for file in folder.glob(pattern):
            require_separate([NamedPath("The benchmark's file", file)], inputs)


def _files_named_in(arguments: Sequence[str]) -> list[NamedPath]:
    """Return the existing files among a script's arguments, whether given as `FILE` or as `--flag=FILE`."""
    names = [name for argument in arguments for name in (argument, argument.partition("=")[2])]
    paths = [expand_user(name) for name in names if is_existing_file(expand_user(name))]
    return [NamedPath("one of the script's arguments", path) for path in paths]
