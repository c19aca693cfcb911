"""Bar charts that compare a few schedule results."""

from collections.abc import Mapping, Sequence

import plotly.graph_objects as go

from lanework.engine.runs.run import ScheduleResult

from ..wording import number, times
from .style import GREY, figure, label, schedule_colour


def speedup_bars(results: Mapping[str, ScheduleResult], x_title: str) -> go.Figure:
    """Plot one schedule's speedup under several settings. The keys of `results` label the bars."""
    speedups = [result.speedup or 0 for result in results.values()]
    bars = go.Bar(
        x=list(results),
        y=speedups,
        text=[times(speedup) for speedup in speedups],
        # Above a short bar, the label would cross the dotted line at 1×.
        textposition=["outside" if speedup >= 1 else "inside" for speedup in speedups],
        hoverinfo="skip",
        marker_color=schedule_colour(next(iter(results.values())).schedule),
        width=0.55,
    )
    serial_line = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": 1,
        "y1": 1,
        "line": {"color": GREY, "dash": "dot", "width": 1},
        "layer": "below",
    }
    return figure(
        [bars],
        x_title,
        "speedup over serial (×)",
        height=250,
        shapes=[serial_line],
        xaxis={"type": "category"},
        yaxis={"range": [0, 1.2 * max(1, *speedups)]},
    )


def utilization_bars(results: Sequence[ScheduleResult]) -> go.Figure:
    """Plot each schedule's GPU utilization, SM activity and occupancy."""
    bars = []
    for result in results:
        nvml = result.nvml
        readings = (nvml.utilization_percent, nvml.sm_activity_percent, nvml.sm_occupancy_percent)
        bars.append(
            go.Bar(
                x=["utilization", "SM activity", "occupancy"],
                y=readings,
                name=label(result.schedule),
                text=[f"{number(reading)}%" for reading in readings],
                textposition="outside",
                marker_color=schedule_colour(result.schedule),
                hoverinfo="skip",
            )
        )
    return figure(bars, "NVML metric", "reading (%)", height=230, yaxis={"range": [0, 120]})
