"""Renders one run in full: the answer, then the reason, then the evidence. This is Compare, and the HTML report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from lanework.engine.analysis import speedup
from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.analysis.finding import Finding
from lanework.engine.analysis.script_gain import train_command, train_prediction
from lanework.engine.analysis.script_parts import step_parts
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import BASELINE, EAGER

from . import tables, wording
from .actions import Action, FillForm
from .charts import bars, curves, timeline
from .charts.techniques import section_figure
from .controls import CONTROL_LABELS
from .notices import notices_of
from .render import render
from .report_section import ReportSection
from .schedule_cards import schedule_cards
from .script_lines import script_changes
from .sections import technique_sections
from .snippet import snippet_for
from .summary import summarize


@dataclass(frozen=True)
class RunPage:
    """A run's HTML for the workbench, and what each of its buttons does, by the button's `data-action`."""

    html: str
    actions: Mapping[str, Action]


def run_html(run: Run, recorded: bool, key: str, *, with_summary: bool = True) -> str:
    """Return the HTML for a run, without buttons. The timeline keeps its zoom and selection in the URL under `key`."""
    return render(
        "run", **_contents(run, recorded, key), with_summary=with_summary, notices=notices_of(run), actions={}
    )


def run_page(run: Run, recorded: bool, key: str, *, has_gpu: bool = False) -> RunPage:
    """Return the HTML for a run, with a button for each piece of advice that the workbench can follow."""
    contents = _contents(run, recorded, key, has_gpu)
    actions: dict[str, Action] = {}
    if next_action := contents["summary"].next_step.action:
        actions["next"] = next_action
    for position, finding in enumerate(contents["findings"]):
        if finding.changes and not run.wrapped:
            actions[f"finding-{position}"] = _action_for(finding)
    notices = notices_of(run)
    if not run.wrapped:  # The sidebar has no say in a user's own loop, and a script's flags are its own.
        notices = notices.naming_controls()
    return RunPage(render("run", **contents, with_summary=True, notices=notices, actions=actions), actions)


def with_charts(sections: Iterable[ReportSection]) -> list[tuple[ReportSection, go.Figure | None]]:
    """Pair each section with its chart, or with None if it has no chart."""
    return [(section, section_figure(section.chart_data, section.swept_name)) for section in sections]


def _contents(run: Run, recorded: bool, key: str, has_gpu: bool = False) -> dict[str, Any]:
    summary = summarize(run, recorded=recorded, has_gpu=has_gpu)
    panels = _panels(run)
    has_speedups = bool(summary.stages) and not run.training
    return {
        "run": run,
        "recorded": recorded,
        "summary": summary,
        "gain_chart": bars.gain_bars(run, summary.stages) if len(summary.stages) > 1 else None,
        "step_parts": step_parts(run),
        "script_changes": script_changes(run),
        "winner": speedup.clear_winner(run),
        "train_prediction": train_prediction(run),
        "train_command": train_command(run) if run.script else "lanework train train.py",
        "replayed_parts": tables.replayed_parts(run.training) if run.training else None,
        "cards": [] if run.training else schedule_cards(run),
        "samples": wording.samples_noun(run),
        "timeline": timeline.timeline_payload(panels, key) if panels else None,
        "layers": timeline.layer_table_payload(run),
        "findings": diagnose(run),
        "sections": with_charts(technique_sections(run)),
        "factors": tables.factors(run) if has_speedups else None,
        "utilization": wording.utilization_line(run),
        "nvml_charts": {metric.field: curves.nvml_figure(run, metric) for metric in curves.NVML_METRICS},
        "nvml": tables.nvml(run),
        "nvml_gaps": [] if run.training else tables.nvml_gaps(run),
        "loss_chart": curves.loss_figure(run) if any(result.losses for result in run.results) else None,
        "training": tables.training(run),
        "snippet": snippet_for(run) if has_speedups else None,
        "method": wording.method(run),
        "environment": tables.environment(run),
        "command": wording.command(run),
    }


def _panels(run: Run) -> list[timeline.Panel]:
    """Return the timelines: the fastest parallel schedule, then serial to compare it with, the others, and eager."""
    fastest = speedup.best(run)
    traced = [result for result in run.results if result.timeline]
    traced.sort(key=lambda result: (result is not fastest, result.schedule != BASELINE, result.schedule == EAGER))
    title = "the script under train" if run.training else None
    return [timeline.result_panel(run, result, title) for result in traced]


def _action_for(finding: Finding) -> FillForm:
    steps = []
    for setting, value in finding.changes.items():
        label = CONTROL_LABELS[setting]
        steps.append(f"Turn on {label}" if value is True else f"Set {label} to {value}")
    return FillForm(", ".join(steps), finding.changes)
