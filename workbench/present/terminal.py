"""Prints messages, tables and results on the command line."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from lanework.engine.analysis.speedup import challengers, factors, title_of, verdict
from lanework.engine.analysis.traces.explanation import duration
from lanework.engine.analysis.unreplayed import eager_findings
from lanework.engine.runs.run import Run

from . import prediction_wording, wording

if TYPE_CHECKING:
    from lanework.engine.experiment.inspection import Inspection

    from .trace_view import TraceView

_PIPED_WIDTH = 200


def console(*, stderr: bool = False) -> Console:
    """Return a Rich console with markup off, because a layer could be named `[red]`."""
    output = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not output.is_terminal:
        output.width = _PIPED_WIDTH
    return output


def say(text: str, *, style: str | None = None, stderr: bool = False) -> None:
    """Print a message, and leave line wrapping to the terminal."""
    console(stderr=stderr).print(text, style=style, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> None:
    """Print a table. The first `words` columns hold text and are left-aligned; the rest are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < words else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table)


def print_run(run: Run) -> None:
    """Print a run's results, its verdict, the reasons for it, and any caveats."""
    # These import networkx, which the server must not wait for before it listens.
    from lanework.engine.analysis.gains import rewrites_of

    from . import sections

    if run.predicted:
        _print_predictions(run)
    else:
        _print_measurements(run)
    say(verdict(run), style="bold")
    for finding in eager_findings(run):
        say(f"{finding.title}. {finding.text} {finding.advice}")
    for result in challengers(run):
        split = factors(run, result)
        if split.overlap:
            say(
                f"{result.schedule}: {wording.times(split.rewrites)} from {rewrites_of(result)}, "
                f"{wording.times(split.overlap)} from overlap on {wording.lane_count(run, result)}."
            )
    for section in sections.technique_sections(run):
        say(f"\n{section.title}", style="bold")
        say(section.text)
        if section.tables:
            print_table(*section.tables[0])
    _print_caveats(run)


def _print_predictions(run: Run) -> None:
    from lanework.engine.analysis.paths import critical_path_of  # It imports networkx.

    say(f"{run.network}, predicted for {wording.hardware(run)}", style="bold")
    say(f"Settings: {wording.setup(run)}")
    rows = [
        [
            result.schedule + ("" if result.same_maths else "*"),
            wording.number(result.step_ms),
            wording.times(result.speedup),
            str(result.lanes),
            wording.number(result.peak_memory_mib),
            wording.number(critical_path_of(result.operations).span_us / 1e3),
        ]
        for result in run.results
    ]
    print_table(["schedule", "predicted ms/step", "speedup", "streams", "MiB", "critical path (ms)"], rows)
    say(prediction_wording.accuracy(run))
    if warning := prediction_wording.unfamiliar_warning(run):
        say(warning, style="yellow")


def _print_measurements(run: Run) -> None:
    say(f"{run.network} on {wording.hardware(run)}", style="bold")
    say(f"Measured: {wording.setup(run)}, {wording.count(run.settings.steps, 'step')}")
    if run.workload.reading:
        say(f"Data: {run.workload.reading}")
    is_classifier = any(result.accuracy is not None for result in run.results)
    quality_header = "accuracy" if is_classifier else "held-out loss"
    rows = [
        [
            title_of(result) + ("" if result.same_maths else "*"),
            wording.number(result.step_ms),
            wording.times(result.speedup),
            wording.interval(result),
            wording.number(result.peak_memory_mib),
            wording.percent(result.accuracy, 1) if is_classifier else wording.number(result.held_out_loss),
            wording.check_word(result.check),
        ]
        for result in run.results
    ]
    print_table(["schedule", "ms/step", "speedup", "95% interval", "MiB", quality_header, "check"], rows)


def _print_caveats(run: Run) -> None:
    for result in run.results:
        if result.maths_note:
            say(f"* {result.schedule} changes the result: {result.maths_note}.")
        if result.timeline_note and run.settings.profile:
            say(f"The timeline of {result.schedule} is {wording.NOT_AVAILABLE}: {result.timeline_note}.")
    for note in run.notes:
        say(note, style="yellow" if note in run.warning_notes else None)


def print_trace(view: "TraceView") -> None:
    """Print the explanation of a profiler trace."""
    summary = view.found.summary
    say(view.verdict, style="bold")
    for note in summary.notes:
        say(note, style="yellow")
    if summary.gpus:
        print_table(*view.totals_table)
        say(view.window)
        print_table(*view.time_table)
        for finding in view.found.findings:
            saving_us = finding.estimated_saving_us
            estimate = f" (estimate: saves up to {duration(saving_us)})" if saving_us else ""
            say(finding.title + estimate, style="bold")
            say(f"{finding.text} {finding.advice}\n")
        tables = {
            "Steps": view.step_table,
            "Streams": view.stream_table,
            "The longest gaps": view.gap_table,
            "The costliest kernels": view.kernel_table,
        }
        for title, table in tables.items():
            if table.rows:
                say(title, style="bold")
                print_table(*table)
    if summary.steps:
        say(f"Steps: {', '.join(summary.steps)}")


def print_inspection(inspection: "Inspection") -> None:
    """Print a network's size, and how much of its training step could run in parallel."""
    phases = ", ".join(f"{count:,} {phase}" for phase, count in inspection.operations_by_phase.items())
    facts = {
        "input": ", ".join(map(wording.shape, inspection.input_shapes)),
        "parameters": f"{inspection.parameters:,} ({inspection.trainable_parameters:,} trainable)",
        "operations": f"{inspection.operations:,} per step ({phases})",
        "longest chain": f"{inspection.longest_chain:,} operations",
        "parallelism": (
            f"{inspection.parallelism:.2f} as recorded, {inspection.parallelism_rewritten:.2f} after rewrites"
        ),
    }
    say(inspection.network, style="bold")
    for name, value in facts.items():
        say(f"  {name:<14}{value}")
    say("Parallelism is the number of operations divided by the longest chain. It is counted on the CPU, not timed.")
    for note in inspection.notes:
        say(note, style="yellow")
