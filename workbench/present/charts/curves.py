"""Line charts of the loss over steps, and of NVML's readings over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import plotly.graph_objects as go

from lanework.engine.runs.run import NvmlSample, Run

from .style import figure, label, line_for

_MAX_POINTS = 2000


@dataclass(frozen=True)
class NvmlMetric:
    """A field of `NvmlSample`, and how its axis is labelled."""

    field: str
    title: str
    unit: str


UTILIZATION = NvmlMetric(field="utilization_percent", title="Utilization", unit="%")
SM_ACTIVITY = NvmlMetric(field="sm_activity_percent", title="SM activity", unit="%")
POWER = NvmlMetric(field="power_w", title="Power", unit="W")
MEMORY = NvmlMetric(field="memory_mib", title="Memory in use", unit="MiB")
NVML_METRICS = (UTILIZATION, SM_ACTIVITY, POWER, MEMORY)


def loss_figure(run: Run) -> go.Figure:
    """Plot the loss curves of a finished run."""
    return losses_figure({result.schedule: result.losses for result in run.results})


def losses_figure(by_schedule: Mapping[str, Sequence[float | None]], steps: int | None = None) -> go.Figure:
    """Plot a loss curve for each schedule. Pass the total `steps` to hold the axis still while the curves grow."""
    traces = []
    for schedule, losses in by_schedule.items():
        stride = len(losses) // _MAX_POINTS + 1
        traces.append(
            go.Scatter(
                x=list(range(1, len(losses) + 1, stride)),
                y=losses[::stride],
                name=label(schedule),
                mode="lines" if len(losses) > 1 else "markers",
                line=line_for(schedule, by_schedule),
            )
        )
    chart = figure(traces, "training step", "loss (batch mean)", hovermode="x unified")
    if steps:
        chart.update_layout(xaxis_range=[0, steps + 0.5], showlegend=True)
    return chart


def nvml_figure(run: Run, metric: NvmlMetric) -> go.Figure | None:
    """Plot one NVML metric of a finished run, or return None if it was not read."""
    return readings_figure({result.schedule: result.nvml.samples for result in run.results}, metric)


def readings_figure(by_schedule: Mapping[str, Sequence[NvmlSample]], metric: NvmlMetric) -> go.Figure | None:
    """Plot one NVML metric for each schedule, or return None if no schedule has a reading of it."""
    traces = []
    for schedule, samples in by_schedule.items():
        values = [getattr(sample, metric.field) for sample in samples]
        if all(value is None for value in values):
            continue
        traces.append(
            go.Scatter(
                x=[sample.time_s for sample in samples],
                y=values,
                name=label(schedule),
                mode="lines",
                line=line_for(schedule, by_schedule),
                hovertemplate=f"%{{y:,.0f}} {metric.unit}",
            )
        )
    if not traces:
        return None
    return figure(
        traces,
        "time in steady state (s)",
        f"{metric.title} ({metric.unit})",
        height=200,
        yaxis={"range": [0, 104]} if metric.unit == "%" else {"rangemode": "tozero"},
        showlegend=False,
        hovermode="x unified",
    )
