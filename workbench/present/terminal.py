"""Messages and tables for the command line."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from lanework.engine.analysis.speedup import challengers, factors, title_of, verdict
from lanework.engine.analysis.traces.explanation import duration
from lanework.engine.analysis.unreplayed import eager_findings
from lanework.engine.runs.run import Run

from . import sections, wording

if TYPE_CHECKING:
    from lanework.engine.experiment.inspection import Inspection

    from .trace_view import TraceView

_PIPED_WIDTH = 200


def console(*, stderr: bool = False) -> Console:
    """Markup is off: a layer may well be called `[red]`."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _PIPED_WIDTH
    return made


def say(text: str, *, style: str | None = None, stderr: bool = False) -> None:
    console(stderr=stderr).print(text, style=style, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < words else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table)


def print_run(run: Run) -> None:
    say(f"{run.network} on {wording.hardware(run)}", style="bold")
    say(f"Measured: {wording.setup(run)}, {wording.count(run.settings.steps, 'step')}")
    if run.workload.reading:
        say(f"Data: {run.workload.reading}")
    classifies = any(result.accuracy is not None for result in run.results)
    print_table(
        [
            "schedule",
            "ms/step",
            "speedup",
            "95% interval",
            "MiB",
            "accuracy" if classifies else "held-out loss",
            "check",
        ],
        (
            [
                title_of(result) + ("" if result.same_maths else "*"),
                wording.number(result.step_ms),
                wording.times(result.speedup),
                wording.interval(result),
                wording.number(result.peak_memory_mib),
                wording.percent(result.accuracy, 1) if classifies else wording.number(result.held_out_loss),
                wording.check_word(result.check),
            ]
            for result in run.results
        ),
    )
    say(verdict(run), style="bold")
    for finding in eager_findings(run):
        say(f"{finding.title}. {finding.text} {finding.advice}")
    for result in challengers(run):
        parts = factors(run, result)
        if parts.overlap:
            say(
                f"{result.schedule}: {wording.times(parts.rewrites)} from {wording.rewrites(result)}, "
                f"{wording.times(parts.overlap)} from overlap on {wording.count(result.lanes, 'lane')}."
            )
    for section in sections.technique_sections(run):
        say(f"\n{section.title}", style="bold")
        say(section.text)
        for table in section.tables[:1]:
            print_table(*table)
    for result in run.results:
        if result.maths_note:
            say(f"* {result.schedule} changes the maths: {result.maths_note}.")
        if result.timeline_note and run.settings.profile:
            say(f"The timeline of {result.schedule} is {wording.NOT_AVAILABLE}: {result.timeline_note}.")
    for note in run.notes:
        say(note, style="yellow")


def print_trace(view: "TraceView") -> None:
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
            say(finding.title + (f" (estimate: saves up to {duration(saving_us)})" if saving_us else ""), style="bold")
            say(f"{finding.text} {finding.advice}\n")
        for title, table in {"The longest gaps": view.gap_table, "The costliest kernels": view.kernel_table}.items():
            if table.rows:
                say(title, style="bold")
                print_table(*table)
    if summary.steps:
        say(f"Steps: {', '.join(summary.steps)}")


def print_inspection(found: "Inspection") -> None:
    phases = ", ".join(f"{count:,} {phase}" for phase, count in found.operations_by_phase.items())
    say(found.network, style="bold")
    for name, value in {
        "input": ", ".join(map(wording.shape, found.input_shapes)),
        "parameters": f"{found.parameters:,} ({found.trainable_parameters:,} trainable)",
        "operations": f"{found.operations:,} a step ({phases})",
        "longest chain": f"{found.longest_chain:,} operations",
        "parallelism": f"{found.parallelism:.2f} as recorded, {found.parallelism_rewritten:.2f} once rewritten",
    }.items():
        say(f"  {name:<14}{value}")
    say("Parallelism is operations over the longest chain: counted on the CPU, not timed.")
    for note in found.notes:
        say(note, style="yellow")
