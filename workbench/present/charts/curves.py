"""Losses over steps, and NVML's readings over time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import plotly.graph_objects as go

from lanework.engine.runs.run import NvmlSample, Run

from .style import figure, label, line_for

_MOST_POINTS = 2000


class Metric(NamedTuple):
    field: str
    title: str
    unit: str


NVML_METRICS = (
    Metric("utilization_percent", "Utilization", "%"),
    Metric("sm_activity_percent", "SM activity", "%"),
    Metric("power_w", "Power", "W"),
    Metric("memory_mib", "Memory in use", "MiB"),
)


def loss_figure(run: Run) -> go.Figure:
    return losses_figure({result.schedule: result.losses for result in run.results})


def losses_figure(by_schedule: Mapping[str, Sequence[float | None]], steps: int | None = None) -> go.Figure:
    """`steps` fixes the axis, for curves that are still growing."""
    traces = []
    for schedule, losses in by_schedule.items():
        stride = len(losses) // _MOST_POINTS + 1
        traces.append(
            go.Scatter(
                x=list(range(1, len(losses) + 1, stride)),
                y=losses[::stride],
                name=label(schedule),
                mode="lines" if len(losses) > 1 else "markers",
                line=line_for(schedule, by_schedule),
            )
        )
    growing: dict[str, Any] = {"xaxis": {"range": [0, steps + 0.5]}, "showlegend": True} if steps else {}
    return figure(traces, "training step", "loss (batch mean)", hovermode="x unified", **growing)


def nvml_figure(run: Run, metric: Metric) -> go.Figure | None:
    return readings_figure({result.schedule: result.nvml.samples for result in run.results}, metric)


def readings_figure(by_schedule: Mapping[str, Sequence[NvmlSample]], metric: Metric) -> go.Figure | None:
    traces = [
        go.Scatter(
            x=[sample.time_s for sample in samples],
            y=[getattr(sample, metric.field) for sample in samples],
            name=label(schedule),
            mode="lines",
            line=line_for(schedule, by_schedule),
            hovertemplate=f"%{{y:,.0f}} {metric.unit}",
        )
        for schedule, samples in by_schedule.items()
        if any(getattr(sample, metric.field) is not None for sample in samples)
    ]
    if not traces:
        return None
    scale = {"range": [0, 104]} if metric.unit == "%" else {"rangemode": "tozero"}
    y_title = f"{metric.title} ({metric.unit})"
    return figure(traces, "steady replay (s)", y_title, 200, yaxis=scale, showlegend=False, hovermode="x unified")
