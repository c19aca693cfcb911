"""The part that `run`, `predict`, `sweep` and `profile` share: run one job, print its Run, and exit with its status."""

import os
from pathlib import Path
from typing import NoReturn

import typer

from lanework.engine.analysis.script_gain import train_command, train_prediction
from lanework.engine.runs import folders
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.settings import Settings

from ..jobs.foreground import run_with_progress
from ..jobs.messages import RunRequest
from ..present import terminal
from .outputs import check_run_output


def run_and_exit(
    settings: Settings,
    out: Path | None,
    *,
    as_json: bool = False,
    script_arguments: tuple[str, ...] | None = None,
    predict: bool = False,
) -> NoReturn:
    """Run or predict an experiment or, with `script_arguments`, profile a script."""
    if out:
        check_run_output(out, settings, script_arguments)
    path = folders.new_run_path(settings.network)
    fallback = out.with_name(f".{path.name}") if out else None
    order = RunRequest(
        settings=settings, path=path, fallback=fallback, script_arguments=script_arguments, predict=predict
    )
    rank = _torchrun_rank()
    status = run_with_progress([order], settings.network, rank)
    if fallback and fallback.exists():
        _deliver_run(fallback, out, as_json=as_json, in_workbench=False)
        fallback.unlink()
    elif path.exists():
        _deliver_run(path, out, as_json=as_json, in_workbench=True)
    if status.state != "complete":
        prefix = "" if rank is None else f"Rank {rank}: "
        terminal.say(prefix + status.message, style="red", stderr=True)
    raise typer.Exit(status.exit_status)


def _torchrun_rank() -> int | None:
    if "RANK" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["RANK"])
    return None


def _deliver_run(saved: Path, out: Path | None, *, as_json: bool, in_workbench: bool) -> None:
    """Print the Run that the worker saved, and write it to `out`."""
    run = load_run(saved)
    if as_json:
        typer.echo(run.model_dump_json().encode())
    else:
        terminal.print_run(run)
    if in_workbench:
        terminal.say(f"Saved as {saved}", stderr=as_json)
    if out:
        save_run(run, out)
        terminal.say(f"Wrote {out}", stderr=as_json)
    if prediction := train_prediction(run):
        terminal.say(f"\n{prediction}\n  {train_command(run)}", style="bold")
