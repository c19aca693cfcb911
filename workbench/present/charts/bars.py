"""A few results set against each other."""

from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from lanework.engine.runs.run import ScheduleResult

from ..wording import number, times
from .style import GREY, figure, label, schedule_colour


def speedup_bars(results: Mapping[str, ScheduleResult], x_title: str) -> go.Figure:
    gains = [result.speedup or 0 for result in results.values()]
    bars = go.Bar(
        x=list(results),
        y=gains,
        text=list(map(times, gains)),
        textposition=["outside" if gain >= 1 else "inside" for gain in gains],  # Clear of serial's line.
        hoverinfo="skip",
        marker_color=schedule_colour(next(iter(results.values())).schedule),
        width=0.55,
    )
    serial = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": 1,
        "y1": 1,
        "line": {"color": GREY, "dash": "dot", "width": 1},
        "layer": "below",
    }
    axes: dict[str, Any] = {"xaxis": {"type": "category"}, "yaxis": {"range": [0, 1.2 * max(1, *gains)]}}
    return figure([bars], x_title, "speedup over serial (×)", 250, shapes=[serial], **axes)


def utilization_bars(results: Sequence[ScheduleResult]) -> go.Figure:
    bars = [
        go.Bar(
            x=["utilization", "SM activity", "occupancy"],
            y=readings,
            name=label(result.schedule),
            text=[f"{number(reading)}%" for reading in readings],
            textposition="outside",
            marker_color=schedule_colour(result.schedule),
            hoverinfo="skip",
        )
        for result in results
        for readings in [
            (result.nvml.utilization_percent, result.nvml.sm_activity_percent, result.nvml.sm_occupancy_percent)
        ]
    ]
    return figure(bars, "NVML metric", "reading (%)", 230, yaxis={"range": [0, 120]})
