"""The `lanework` command. Each subcommand imports its own slow modules, so that the others start quickly."""

import gc
import io
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.errors import InputError, LaneworkError, RunError
from lanework.engine.runs.input_files import read_bytes
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run_file import load_run
from lanework.engine.spec.files import NamedPath
from lanework.engine.spec.predictable import PREDICTED_SCHEDULES, require_predictable
from lanework.engine.spec.schedules import ABLATION, AUTO, BRANCH_PARALLEL, DEFAULT_SCHEDULES
from lanework.engine.spec.settings import Settings, help_for, parse_shape
from lanework.engine.spec.sweeps import parse_values, swept_schedules

from ..jobs.file_safety.guard import restore_abandoned_journals
from ..jobs.logs import configure_logging
from ..jobs.scripts import PROFILED_SCHEDULES, script_settings
from ..present import terminal, wording
from .options import flag, with_settings_flags
from .outputs import check_bench_output, check_output
from .training import run_and_exit

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
# New objects between garbage collections. At the default of 700, importing Streamlit triggers hundreds of them.
_GC_THRESHOLD = 100_000
_SUITES = (
    "peers, loops, zoo, zoo-report, kernels, tiles, branch, stock, fragments, accumulation, recorded, "
    "trust, setup-memory, shapes, techniques, puzzles, lessons, two-streams, simulator, planning, "
    "costs, predictions, predict-speed, default-run, pages, class, traces"
)

NetworkArgument = Annotated[str, typer.Argument(metavar="NET", help=help_for("network"))]
RunOutOption = Annotated[Path | None, typer.Option(help="Also write the Run here (.json or .json.gz).")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunJsonOption = Annotated[bool, typer.Option("--json", help="Print the Run as JSON. Messages go to standard error.")]
HostOption = Annotated[str | None, typer.Option(help="Listen on this address. Default: loopback only.")]
PortOption = Annotated[
    int | None, typer.Option(min=1, max=65535, help="The port. Default: 8501, or the next free port.")
]
PublicUrlOption = Annotated[
    str | None, typer.Option(help="The address that browsers use, behind a proxy: https://gpu.example.org/lanework/.")
]
NoBrowserOption = Annotated[bool, typer.Option("--no-browser", help="Do not open a browser.")]
NewLinksOption = Annotated[
    bool, typer.Option("--new-links", help="With --host, replace every saved link, and sign everyone out.")
]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    host: HostOption = None,
    port: PortOption = None,
    public_url: PublicUrlOption = None,
    no_browser: NoBrowserOption = False,
    new_links: NewLinksOption = False,
) -> None:
    """See how much faster a training step gets when independent GPU work runs side by side.

    With no command, this opens the workbench.
    """
    if context.invoked_subcommand is None:
        ui(host, port, public_url, no_browser, new_links)
    elif host is not None or port or public_url is not None or no_browser or new_links:
        raise InputError("The server's options, such as --host and --port, go after `ui`, or with no command.")


@app.command()
def ui(
    host: HostOption = None,
    port: PortOption = None,
    public_url: PublicUrlOption = None,
    no_browser: NoBrowserOption = False,
    new_links: NewLinksOption = False,
) -> None:
    """Open the workbench in a browser."""
    gc.set_threshold(_GC_THRESHOLD)
    from ..server.serve import serve

    serve(host, port, public_url, open_browser=not no_browser, new_links=new_links)


@app.command()
@with_settings_flags
def run(
    network: NetworkArgument,
    schedules: Annotated[str, flag("schedules")] = ",".join(DEFAULT_SCHEDULES),
    ablate: Annotated[bool, typer.Option("--ablate", help=wording.ABLATE_HELP)] = False,
    out: RunOutOption = None,
    as_json: RunJsonOption = False,
    **flags: Any,
) -> None:
    """Train a network under several schedules, and compare them. Under torchrun, train data-parallel."""
    names = schedules.split(",")
    if ablate:
        names += ABLATION
    run_and_exit(_settings(network, schedules=tuple(names), **flags), out, as_json=as_json)


@app.command()
@with_settings_flags
def predict(
    network: NetworkArgument,
    schedules: Annotated[str, flag("schedules")] = ",".join(PREDICTED_SCHEDULES),
    ablate: Annotated[bool, typer.Option("--ablate", help=wording.ABLATE_HELP)] = False,
    over: Annotated[str | None, flag("over")] = None,
    values: Annotated[str | None, flag("values")] = None,
    out: RunOutOption = None,
    as_json: RunJsonOption = False,
    **flags: Any,
) -> None:
    """Predict each schedule's timeline, step time and peak memory on an H200. This needs no GPU, and trains nothing."""
    names = (*schedules.split(","), *(ABLATION if ablate else ()))
    swept = tuple(name.strip() for name in over.split(",")) if over else ()
    settings = _settings(network, schedules=names, over=swept, values=parse_values(values), **flags)
    require_predictable(settings)
    run_and_exit(settings, out, as_json=as_json, predict=True)


@app.command()
@with_settings_flags
def sweep(
    network: NetworkArgument,
    over: Annotated[str, flag("over")] = "fragments,lanes",
    values: Annotated[str | None, flag("values")] = None,
    schedules: Annotated[
        str | None, typer.Option(help="Schedules to train and trace. Default: the swept ones.")
    ] = None,
    out: RunOutOption = None,
    as_json: RunJsonOption = False,
    **flags: Any,
) -> None:
    """Measure the step time at several values of a setting."""
    swept = tuple(name.strip() for name in over.split(","))
    traced = tuple(schedules.split(",")) if schedules else swept_schedules(swept)
    settings = _settings(network, schedules=traced, over=swept, values=parse_values(values), **flags)
    run_and_exit(settings, out, as_json=as_json)


@app.command(context_settings={"allow_interspersed_args": False})
def profile(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT.py", help="An unmodified training script.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ITS ARGUMENTS]...")] = None,
    schedules: Annotated[str, flag("schedules")] = ",".join(PROFILED_SCHEDULES),
    fuse: Annotated[bool, flag("fuse")] = False,
    out: RunOutOption = None,
) -> None:
    """Measure how much the schedules would speed up a training script. Lanework's flags go before the script.

    Any existing file that the script changes is restored afterwards. The new files that it makes are kept and listed.
    """
    run_and_exit(script_settings(script, schedules, fuse), out, script_arguments=tuple(arguments or ()))


@app.command(context_settings={"allow_interspersed_args": False})
def train(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py", help="An unmodified training script.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ITS ARGUMENTS]...")] = None,
    schedule: Annotated[str, typer.Option(help="Replay under this schedule, even where that is slower.")] = AUTO,
    fuse: Annotated[
        bool, typer.Option("--fuse", help="Fuse kernels, in place of any torch.compile. It rounds differently.")
    ] = False,
) -> None:
    """Run a training script to its end, as python would, but faster. Lanework's flags go before the script."""
    from ..jobs.train.launcher import train_script

    train_script(script, arguments or [], schedule, fuse=fuse)


def _settings(network: str, input_shape: str | None, **values: Any) -> Settings:
    return Settings.parse(network=network, input_shape=parse_shape(input_shape), **values)


@app.command()
def inspect(
    network: NetworkArgument,
    input_shape: Annotated[str | None, flag("input_shape")] = None,
    tape: Annotated[bool, typer.Option("--tape", help="Print each operation's layer, stream and waits.")] = False,
    schedule: Annotated[str, typer.Option(help="The schedule whose tape --tape prints.")] = BRANCH_PARALLEL,
    as_json: JsonOption = False,
) -> None:
    """Count a network's parameters, operations and parallelism."""
    from contextlib import redirect_stdout

    from pydantic import TypeAdapter

    from lanework.engine.experiment.inspection import Inspection, inspect_workload, print_tape

    from ..jobs.networks import load_workload

    if schedule != BRANCH_PARALLEL and not tape:
        raise InputError("--schedule needs --tape.")
    if as_json and tape:
        raise InputError("--tape cannot be printed as JSON. Leave out --json.")
    settings = _settings(network, input_shape, batch=2, schedules=())
    with redirect_stdout(sys.stderr):  # What the user's file prints must not mix with the JSON.
        workload = load_workload(settings)
        if workload.data is None:
            settings = settings.model_copy(update={"data": "synthetic"})
        result = print_tape(workload, settings, schedule) if tape else inspect_workload(workload, settings)
    if isinstance(result, str):
        typer.echo(result)
    elif as_json:
        typer.echo(TypeAdapter(Inspection).dump_json(result, indent=2))
    else:
        terminal.print_inspection(result)


@app.command()
def report(
    file: Annotated[Path, typer.Argument(metavar="RUN.json", help="A saved Run.")],
    out: Annotated[Path, typer.Option(help="Its extension picks the format: .html, .csv, .md or .trace.json.")],
) -> None:
    """Write a report of a saved Run."""
    from ..reports import write_report

    check_output(out, [NamedPath("the Run itself", file)])
    write_report(load_run(file), out)
    terminal.say(f"Wrote {out}")


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="A.json", help="The reference Run.")],
    second: Annotated[Path, typer.Argument(metavar="B.json", help="The newer Run.")],
    fail_above: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with 1 if any schedule is this much slower in B, beyond noise."),
    ] = None,
) -> None:
    """Compare two saved Runs. With --fail-above, check for a slowdown in CI."""
    from lanework.engine.analysis.two_runs import regressions

    from ..present import two_runs

    if fail_above is not None and not 0 <= fail_above < float("inf"):
        raise InputError(f"--fail-above must be a percentage of 0 or more, such as 5, not {fail_above:g}.")
    run_a = load_run(first)
    run_b = load_run(second)
    terminal.say(f"A: {first}, {wording.name(run_a)}\nB: {second}, {wording.name(run_b)}", style="bold")
    terminal.say(two_runs.verdict(run_a, run_b), style="bold")
    terminal.say(two_runs.setting(run_a, run_b))
    terminal.print_table(*two_runs.side_by_side(run_a, run_b))
    terminal.say(two_runs.table_note(run_a, run_b))
    for accuracy in two_runs.accuracies(run_a, run_b):
        terminal.say(accuracy)
    for warning in two_runs.warnings(run_a, run_b):
        terminal.say(f"Warning: {warning}", style="yellow", stderr=True)
    if fail_above is None:
        return
    if slower := regressions(run_a, run_b, fail_above):
        named = ", ".join(f"{change.schedule} ({two_runs.signed(change.ratio)})" for change in slower)
        raise RunError(f"B is slower by more than {fail_above:g}%, beyond noise, under {named}.")
    terminal.say(f"Passed: no schedule is slower in B by more than {fail_above:g}%, beyond noise.", style="bold")


@app.command()
def trace(
    file: Annotated[Path, typer.Argument(help="A PyTorch profiler trace (.json or .json.gz).")],
    step: Annotated[str | None, typer.Option(help="Explain only the ProfilerStep with this number.")] = None,
    as_json: JsonOption = False,
    out: Annotated[Path | None, typer.Option(help="Also write a report: .html, .md or .csv.")] = None,
) -> None:
    """Explain any PyTorch profiler trace: where its time went, why, and what to do."""
    from ..present.trace_view import TraceView
    from ..reports import TRACE_FORMATS, format_for

    if out:
        form = format_for(out, TRACE_FORMATS)
        check_output(out, [NamedPath("the trace itself", file)])
    view = TraceView.of(file.name, read_trace(read_bytes(file), file.name), step)
    if as_json:
        fields = asdict(view.found)
        summary = fields.pop("summary")
        typer.echo(json.dumps(summary | fields, indent=2))
    else:
        terminal.print_trace(view)
    if out:
        write_atomically(out, form.write(view))
        terminal.say(f"Wrote {out}", stderr=as_json)


@app.command()
def bench(
    networks: Annotated[list[str] | None, typer.Argument(metavar="[NET]...", help="Default: the suite's own.")] = None,
    suite: Annotated[str, typer.Option(help=f"One of: {_SUITES}.")] = "peers",
    batch: Annotated[int | None, typer.Option(min=1, help="The batch size. Default: the suite's own.")] = None,
    device: Annotated[str, flag("device")] = "auto",
    data: Annotated[
        list[str] | None,
        typer.Option(help="NAME=PATH. For techniques: mnist, cifar10 or cifar100. For loops: images or text."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Also write each Run into this folder.")] = None,
    schedules: Annotated[
        str | None, typer.Option(help="For --suite peers or zoo: the schedules to time, comma-separated.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(min=0.1, help="For --suite zoo: the seconds that auto may search. Default: 5.")
    ] = None,
) -> None:
    """Measure the schedules on a fixed set of networks."""
    from ..bench import run_bench

    if out:
        check_bench_output(out, networks or (), data or ())
    raise typer.Exit(run_bench(suite, networks or (), batch, device, data or (), out, schedules, budget))


def main() -> None:
    """Run the command line, and turn Lanework's errors into a message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Redirected output on Windows cannot encode every character.
    try:
        configure_logging()
        restore_abandoned_journals()
        app(prog_name="lanework")
    except LaneworkError as error:
        terminal.say(str(error), style="red", stderr=True)
        sys.exit(error.exit_status)
