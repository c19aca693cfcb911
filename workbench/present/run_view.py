"""Renders one run in full. This is the Compare page, and the body of the HTML report."""

from collections.abc import Iterable
from dataclasses import dataclass

import plotly.graph_objects as go

from lanework.engine.analysis import speedup
from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.runs.run import Run, ScheduleResult

from . import tables, wording
from .charts import curves, timeline
from .charts.techniques import section_figure
from .render import render
from .sections import ReportSection, technique_sections
from .snippet import snippet_for


@dataclass(frozen=True)
class _ScheduleCard:
    """The headline figures of one schedule."""

    result: ScheduleResult
    title: str
    factors: speedup.Factors
    samples_per_s: float


def run_html(run: Run, recorded: bool, key: str) -> str:
    """Return the HTML for a run. The timeline keeps its zoom and selection in the URL under `key`."""
    panels = timeline.measured_panels(run)
    cards = [
        _ScheduleCard(
            result=result,
            title=speedup.title_of(result),
            factors=speedup.factors(run, result),
            samples_per_s=speedup.samples_per_second(run, result),
        )
        for result in run.results
    ]
    return render(
        "run",
        run=run,
        recorded=recorded,
        verdict=speedup.verdict(run),
        winner=speedup.clear_winner(run),
        cards=cards,
        samples=wording.samples_noun(run),
        timeline=timeline.timeline_payload(panels, key) if panels else None,
        findings=diagnose(run),
        sections=with_charts(technique_sections(run)),
        factors=tables.factors(run),
        layers=timeline.layer_table_payload(run),
        utilization=wording.utilization_line(run),
        nvml_charts={metric.field: curves.nvml_figure(run, metric) for metric in curves.NVML_METRICS},
        nvml=tables.nvml(run),
        nvml_gaps=tables.nvml_gaps(run),
        loss_chart=curves.loss_figure(run),
        training=tables.training(run),
        snippet=snippet_for(run),
        method=wording.method(run),
        environment=tables.environment(run),
        command=wording.command(run),
    )


def with_charts(sections: Iterable[ReportSection]) -> list[tuple[ReportSection, go.Figure | None]]:
    """Pair each section with its chart, or with None if it has no chart."""
    return [(section, section_figure(section.chart_data)) for section in sections]
