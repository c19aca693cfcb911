"""One run in full: the Compare page, and the body of the HTML report."""

from collections.abc import Iterable

import plotly.graph_objects as go

from lanework.engine.analysis import speedup
from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.runs.run import Run

from . import tables, wording
from .charts import curves, timeline
from .charts.techniques import section_figure
from .render import render
from .sections import Section, technique_sections
from .snippet import snippet_for


def run_html(run: Run, recorded: bool, key: str) -> str:
    """`key` names the view in the URL, which keeps the timeline's zoom and selection."""
    panels = timeline.measured_panels(run)
    cards = [(r, speedup.title_of(r), speedup.factors(run, r), speedup.samples_per_second(run, r)) for r in run.results]
    return render(
        "run",
        run=run,
        recorded=recorded,
        verdict=speedup.verdict(run),
        winner=speedup.clear_winner(run),
        cards=cards,
        samples=wording.samples(run),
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


def with_charts(sections: Iterable[Section]) -> list[tuple[Section, go.Figure | None]]:
    return [(section, section_figure(section.subject)) for section in sections]
