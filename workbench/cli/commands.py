"""The `lanework` command. Heavy modules are imported by the command that needs them."""

import io
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.errors import InputError, LaneworkError, RunError
from lanework.engine.runs import folders
from lanework.engine.runs.outside_files import read_bytes
from lanework.engine.runs.run_file import load_run, save_run, write_atomically
from lanework.engine.spec.schedules import ABLATION, BRANCH_PARALLEL, DEFAULT_SCHEDULES
from lanework.engine.spec.settings import Settings, help_for, parse_shape
from lanework.engine.spec.sweeps import parse_values, swept_schedules

from ..jobs.file_safety.guard import restore_abandoned_journals
from ..jobs.foreground import run_with_progress
from ..jobs.logs import configure_logging
from ..jobs.messages import Order
from ..jobs.scripts import PROFILED_SCHEDULES, script_settings
from ..present import terminal, wording
from .options import flag, with_settings_flags

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_SUITES = (
    "peers, loops, kernels, tiles, branch, stock, fragments, accumulation, recorded, "
    "trust, techniques, puzzles, simulator, planning, default-run, pages, traces"
)

Network = Annotated[str, typer.Argument(metavar="NET", help=help_for("network"))]
RunFile = Annotated[Path | None, typer.Option(help="Also write the Run here (.json or .json.gz).")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunAsJson = Annotated[bool, typer.Option("--json", help="Print the Run as JSON; all else goes to standard error.")]
Host = Annotated[str | None, typer.Option(help="Listen on this address. Default: loopback only.")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 8501, or the next free port.")]
NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Do not open a browser.")]


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, host: Host = None, port: Port = None, no_browser: NoBrowser = False) -> None:
    """See how much faster a training step gets when independent GPU work runs side by side.

    With no command, this opens the workbench.
    """
    if context.invoked_subcommand is None:
        ui(host, port, no_browser)
    elif host is not None or port or no_browser:
        raise InputError("--host, --port and --no-browser go after `ui`, or with no command.")


@app.command()
def ui(host: Host = None, port: Port = None, no_browser: NoBrowser = False) -> None:
    """Open the workbench in a browser."""
    from ..server.serve import serve

    serve(host, port, open_browser=not no_browser)


@app.command()
@with_settings_flags
def run(
    network: Network,
    schedules: Annotated[str, flag("schedules")] = ",".join(DEFAULT_SCHEDULES),
    ablate: Annotated[bool, typer.Option("--ablate", help=wording.ABLATE_HELP)] = False,
    out: RunFile = None,
    as_json: RunAsJson = False,
    **flags: Any,
) -> None:
    """Train a network under several schedules, and compare them. Under torchrun, train data-parallel."""
    _train(_settings(network, schedules=(*schedules.split(","), *(ABLATION if ablate else ())), **flags), out, as_json)


@app.command()
@with_settings_flags
def sweep(
    network: Network,
    over: Annotated[str, flag("over")] = "fragments,lanes",
    values: Annotated[str | None, flag("values")] = None,
    schedules: Annotated[str | None, typer.Option(help="Also train and trace these. Default: the swept ones.")] = None,
    out: RunFile = None,
    as_json: RunAsJson = False,
    **flags: Any,
) -> None:
    """Predict the step time over a setting's values, then measure it."""
    swept = tuple(name.strip() for name in over.split(","))
    traced = tuple(schedules.split(",")) if schedules else swept_schedules(swept)
    _train(_settings(network, schedules=traced, over=swept, values=parse_values(values), **flags), out, as_json)


@app.command(context_settings={"allow_interspersed_args": False})
def profile(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT.py", help="A training script, as it is.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ITS ARGUMENTS]...")] = None,
    schedules: Annotated[str, flag("schedules")] = ",".join(PROFILED_SCHEDULES),
    fuse: Annotated[bool, flag("fuse")] = False,
    out: RunFile = None,
) -> None:
    """Measure what the schedules would give a training script. Lanework's flags go before the script."""
    _train(script_settings(script, schedules, fuse), out, False, tuple(arguments or ()))


def _settings(network: str, input_shape: str | None, **values: Any) -> Settings:
    return Settings.parse(network=network, input_shape=parse_shape(input_shape), **values)


def _train(
    settings: Settings, out: Path | None, as_json: bool, script_arguments: tuple[str, ...] | None = None
) -> NoReturn:
    if out:
        _require_writable(out)
    path = folders.new_run_path(settings.network)
    order = Order(
        settings=settings, path=path, fallback=out and out.with_name(f".{path.name}"), script_arguments=script_arguments
    )
    rank = int(os.environ["RANK"]) if {"RANK", "TORCHELASTIC_RUN_ID"} <= set(os.environ) else None
    status = run_with_progress([order], settings.network, rank)
    if saved := next((file for file in (order.fallback, path) if file and file.exists()), None):
        finished = load_run(saved)
        if as_json:
            typer.echo(finished.model_dump_json().encode())
        else:
            terminal.print_run(finished)
        if saved == path:
            terminal.say(f"Saved as {path}", stderr=as_json)
        if out:
            save_run(finished, out)
            terminal.say(f"Wrote {out}", stderr=as_json)
        if saved != path:
            saved.unlink()
    if status.state != "complete":
        terminal.say(("" if rank is None else f"Rank {rank}: ") + status.message, style="red", stderr=True)
    raise typer.Exit(status.exit_status)


@app.command()
def inspect(
    network: Network,
    input_shape: Annotated[str | None, flag("input_shape")] = None,
    tape: Annotated[bool, typer.Option("--tape", help="Print each operation's layer, lane and waits instead.")] = False,
    schedule: Annotated[str, typer.Option(help="Whose tape and plan --tape prints.")] = BRANCH_PARALLEL,
    as_json: AsJson = False,
) -> None:
    """Count a network's parameters, operations and parallelism."""
    from contextlib import redirect_stdout

    from pydantic import TypeAdapter

    from lanework.engine.experiment.inspection import Inspection, inspect_workload, print_tape

    from ..jobs.networks import load_workload

    if (as_json and tape) or (schedule != BRANCH_PARALLEL and not tape):
        raise InputError("--schedule needs --tape, and --tape has no --json form.")
    settings = _settings(network, input_shape, batch=2, schedules=())
    with redirect_stdout(sys.stderr):  # What the user's file prints must not spoil the JSON.
        workload = load_workload(settings)
        if workload.data is None:
            settings = settings.model_copy(update={"data": "synthetic"})
        found = print_tape(workload, settings, schedule) if tape else inspect_workload(workload, settings)
    if isinstance(found, str):
        typer.echo(found)
    elif as_json:
        typer.echo(TypeAdapter(Inspection).dump_json(found, indent=2))
    else:
        terminal.print_inspection(found)


@app.command()
def report(
    file: Annotated[Path, typer.Argument(metavar="RUN.json", help="A saved Run.")],
    out: Annotated[Path, typer.Option(help="The ending picks the form: .html, .csv, .md or .trace.json.")],
) -> None:
    """Write a report of a saved Run."""
    from ..reports import write_report

    _require_writable(out)
    if out.resolve() == file.resolve():
        raise InputError(f"The report would overwrite the Run itself, {file}.")
    write_report(load_run(file), out)
    terminal.say(f"Wrote {out}")


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="A.json", help="The Run to compare with.")],
    second: Annotated[Path, typer.Argument(metavar="B.json", help="The newer Run.")],
    fail_above: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with 1 if a schedule is slower in B by more, beyond noise."),
    ] = None,
) -> None:
    """Set two saved Runs side by side, or use them as a gate in CI."""
    from lanework.engine.analysis.two_runs import regressions

    from ..present import two_runs

    if fail_above is not None and not 0 <= fail_above < float("inf"):
        raise InputError(f"--fail-above must be a percentage from 0, such as 5, not {fail_above:g}.")
    a, b = load_run(first), load_run(second)
    terminal.say(f"A: {first}, {wording.name(a)}\nB: {second}, {wording.name(b)}", style="bold")
    terminal.say(two_runs.setting(a, b))
    terminal.print_table(*two_runs.side_by_side(a, b))
    terminal.say(two_runs.NOISE)
    for warning in two_runs.warnings(a, b):
        terminal.say(f"Warning: {warning}", style="yellow", stderr=True)
    if fail_above is None:
        return
    if slower := regressions(a, b, fail_above):
        named = ", ".join(f"{change.schedule} ({two_runs.signed(change.ratio)})" for change in slower)
        raise RunError(f"B is slower by more than {fail_above:g}%, beyond noise, under {named}.")
    terminal.say(f"Passed: no schedule is slower in B by more than {fail_above:g}%, beyond noise.", style="bold")


@app.command()
def trace(
    file: Annotated[Path, typer.Argument(help="A PyTorch profiler trace (.json or .json.gz).")],
    step: Annotated[str | None, typer.Option(help="Only the time in which this ProfilerStep's work ran.")] = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(help="Also write a report: .html, .md or .csv.")] = None,
) -> None:
    """Explain any PyTorch profiler trace: where its time went, why, and what to do."""
    from ..present.trace_view import TraceView
    from ..reports import TRACE_FORMS, form_for

    if out:
        form = form_for(out, TRACE_FORMS)
        _require_writable(out)
        if out.resolve() == file.resolve():
            raise InputError(f"The report would overwrite the trace itself, {file}.")
    view = TraceView.of(file.name, read_trace(read_bytes(file), file.name), step)
    if as_json:
        found = asdict(view.found)
        typer.echo(json.dumps(found.pop("summary") | found, indent=2))
    else:
        terminal.print_trace(view)
    if out:
        write_atomically(out, form.write(view))
        terminal.say(f"Wrote {out}", stderr=as_json)


@app.command()
def bench(
    networks: Annotated[list[str] | None, typer.Argument(metavar="[NET]...", help="Default: the suite's own.")] = None,
    suite: Annotated[str, typer.Option(help=f"One of: {_SUITES}.")] = "peers",
    batch: Annotated[int | None, typer.Option(min=1, help="Default: the suite's own.")] = None,
    device: Annotated[str, flag("device")] = "auto",
    data: Annotated[
        list[str] | None,
        typer.Option(help="NAME=PATH. For techniques: mnist, cifar10 or cifar100. For loops: images or text."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Also write each Run into this folder.")] = None,
    schedules: Annotated[str | None, typer.Option(help="For peers: only these, comma-separated, and serial.")] = None,
) -> None:
    """Measure the schedules on a fixed set of networks."""
    from ..bench import run_bench

    raise typer.Exit(run_bench(suite, networks or (), batch, device, data or (), out, schedules))


def _require_writable(path: Path) -> None:
    """Refuse a hopeless path before minutes of training, not after them."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir():
        raise InputError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else f'{folder} is a file'}.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Redirected on Windows, it cannot hold every name.
    try:
        configure_logging()
        restore_abandoned_journals()
        app(prog_name="lanework")
    except LaneworkError as error:
        terminal.say(str(error), style="red", stderr=True)
        sys.exit(error.exit_status)
