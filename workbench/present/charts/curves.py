"""Losses over steps, and NVML's readings over time."""

from typing import NamedTuple

import plotly.graph_objects as go

from lanework.engine.runs.run import Run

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
    traces = []
    for position, result in enumerate(run.results):
        stride = len(result.losses) // _MOST_POINTS + 1
        traces.append(
            go.Scatter(
                x=list(range(1, len(result.losses) + 1, stride)),
                y=result.losses[::stride],
                name=label(result.schedule),
                mode="lines" if len(result.losses) > 1 else "markers",
                line=line_for(result.schedule, position),
            )
        )
    return figure(traces, "training step", "loss (batch mean)", hovermode="x unified")


def nvml_figure(run: Run, metric: Metric) -> go.Figure | None:
    traces = [
        go.Scatter(
            x=[sample.time_s for sample in result.nvml.samples],
            y=[getattr(sample, metric.field) for sample in result.nvml.samples],
            name=label(result.schedule),
            mode="lines",
            line=line_for(result.schedule, position),
            hovertemplate=f"%{{y:,.0f}} {metric.unit}",
        )
        for position, result in enumerate(run.results)
        if getattr(result.nvml, metric.field) is not None
    ]
    if not traces:
        return None
    scale = {"range": [0, 104]} if metric.unit == "%" else {"rangemode": "tozero"}
    y_title = f"{metric.title} ({metric.unit})"
    return figure(traces, "steady replay (s)", y_title, 200, yaxis=scale, showlegend=False, hovermode="x unified")
