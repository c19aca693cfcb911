"""Renders the comparison of two runs: the verdict, paired timelines, overlaid losses and the layers that changed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import plotly.graph_objects as go

from lanework.engine.analysis.best_choice import best_choice
from lanework.engine.analysis.speedup import title_of
from lanework.engine.analysis.two_runs import LayerChange, layer_changes
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.spec.schedules import EAGER

from . import two_runs, wording
from .charts.curves import losses_figure
from .charts.style import BLUE, ORANGE
from .charts.timeline import Payload, result_panel, timeline_payload
from .file_names import comparison_file_stem
from .render import render
from .summary import WHAT_LANEWORK_DOES

_MAX_LAYERS = 10
_COLOURS = {"A": BLUE, "B": ORANGE}


@dataclass(frozen=True)
class ComparedRun:
    """One side of the comparison, and the schedule that stands for it."""

    letter: str
    run: Run
    result: ScheduleResult | None

    @property
    def colour(self) -> str:
        return _COLOURS[self.letter]

    @property
    def title(self) -> str:
        letter = two_runs.marked_letter(self.letter, self.run)
        return f"{letter}: {title_of(self.result)}" if self.result else letter


@dataclass(frozen=True)
class TimelinePair:
    heading: str
    payload: Payload


@dataclass(frozen=True)
class ChangedLayers:
    explanation: str
    rows: list[LayerChange]


def two_runs_html(first: Run, second: Run, key: str, *, as_report: bool = False) -> str:
    """Return the HTML that compares two runs. The timelines keep their zoom and selection in the URL under `key`."""
    side_a = ComparedRun("A", first, best_choice(first))
    side_b = ComparedRun("B", second, best_choice(second))
    if two_runs.checks_prediction(first, second):  # The verdict speaks of the schedule that measured fastest.
        measured, predicted = (second, first) if first.predicted else (first, second)
        schedule = two_runs.fastest_in_both(measured, predicted)
        side_a, side_b = replace(side_a, result=first.result(schedule)), replace(side_b, result=second.result(schedule))
    return render(
        "two_runs",
        as_report=as_report,
        what_lanework_does=WHAT_LANEWORK_DOES,
        sides=[side_a, side_b],
        subject=f"A {wording.subject(first)}; B {wording.subject(second)}",
        file_stem=comparison_file_stem(first, second),
        verdict=two_runs.verdict(first, second),
        accuracies=two_runs.accuracies(first, second),
        warnings=two_runs.warnings(first, second),
        setting=two_runs.setting(first, second),
        table=two_runs.side_by_side(first, second),
        noise=two_runs.table_note(first, second),
        pairs=list(_timeline_pairs(side_a, side_b, key)),
        loss_chart=_loss_chart(side_a, side_b),
        loss_note=_loss_note(first, second),
        layers=_changed_layers(side_a, side_b),
        signed=two_runs.signed,
    )


def _timeline_pairs(side_a: ComparedRun, side_b: ComparedRun, key: str) -> Iterator[TimelinePair]:
    """Yield the best schedules' timelines, and then those of each other replayed schedule that both runs have."""
    heading = "The best schedule of each"
    if side_a.result and two_runs.checks_prediction(side_a.run, side_b.run):
        heading = f"Both under {side_a.result.schedule}"
    pairs = {heading: (side_a, side_b)}
    for before in side_a.run.results:
        after = side_b.run.result(before.schedule)
        is_shown = before is side_a.result and after is side_b.result
        if after and before.schedule != EAGER and not is_shown:
            pairs[f"Both under {before.schedule}"] = (replace(side_a, result=before), replace(side_b, result=after))

    for position, (heading, sides) in enumerate(pairs.items()):
        panels = []
        for side in sides:
            if side.result and side.result.timeline:
                panel = result_panel(side.run, side.result, side.title)
                detail = f"batch {side.run.settings.batch} · {panel.detail}"
                panels.append(replace(panel, detail=detail, sets_range=True))
        if panels:
            yield TimelinePair(heading, timeline_payload(panels, f"{key}-{position}"))


def _loss_chart(side_a: ComparedRun, side_b: ComparedRun) -> go.Figure | None:
    """Overlay the two loss curves. With different batch sizes, they are aligned by the samples trained on."""
    curves = [(side, side.result.losses) for side in (side_a, side_b) if side.result and side.result.losses]
    if not curves:
        return None
    chart = losses_figure({side.title: losses for side, losses in curves})
    by_samples = side_a.run.settings.batch != side_b.run.settings.batch
    for (side, _), trace in zip(curves, chart.data, strict=True):
        trace.line.color = trace.marker.color = side.colour
        if by_samples:
            trace.x = [step * side.run.settings.batch for step in trace.x]
    if by_samples:
        chart.update_layout(xaxis_title_text="samples trained on", hovermode="closest")
    return chart.update_layout(showlegend=True, height=300)


def _loss_note(first: Run, second: Run) -> str:
    if first.predicted or second.predicted:
        return ""
    if not two_runs.same_network(first, second):
        return "The networks differ, so the lower loss need not be the better one."
    if first.workload.data != second.workload.data:
        return "The data differ, so the lower loss need not be the better one."
    if first.workload.synthetic:
        return "The data are random numbers, so these curves say nothing about learning."
    return ""


def _changed_layers(side_a: ComparedRun, side_b: ComparedRun) -> ChangedLayers:
    first, second = side_a.run, side_b.run
    before, after = side_a.result, side_b.result
    if not (before and before.timeline and after and after.timeline):
        letter = "B" if before and before.timeline else "A"
        return ChangedLayers(f"{letter} has no timeline, so the layers cannot be compared.", rows=[])
    rows = [row for row in layer_changes(first, before, second, after) if row.difference_us][:_MAX_LAYERS]
    if not rows:
        return ChangedLayers("No layer's time changed.", rows=[])

    explanation = (
        f"The total duration of each layer's {wording.work_noun(first)} in one step, "
        f"under {title_of(before)} in A and {title_of(after)} in B."
    )
    if first.settings.batch != second.settings.batch:
        explanation += f" B's times are scaled from its batch of {second.settings.batch} to A's {first.settings.batch}."
    if not two_runs.same_network(first, second):
        explanation += " The networks differ, so layers are matched only by name."
    return ChangedLayers(explanation, rows)
