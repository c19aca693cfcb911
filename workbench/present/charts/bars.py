"""A few results set against each other."""

from collections.abc import Mapping, Sequence

import plotly.graph_objects as go

from lanework.engine.runs.run import ScheduleResult

from ..wording import number, times
from .style import BLUE, GREY, PINK, figure, label, schedule_colour


def speedup_bars(results: Mapping[str, ScheduleResult], x_title: str) -> go.Figure:
    colour = schedule_colour(next(iter(results.values())).schedule)
    bars = _gains({name: result.speedup or 0 for name, result in results.items()}, marker_color=colour, width=0.5)
    return _over_a_baseline([bars], x_title, "speedup over serial (×)")


def accumulation_bars(results: Mapping[str, ScheduleResult]) -> go.Figure:
    """A pipeline against two baselines: the batch whole, and its own fragments added up on one lane."""
    whole = {name: result.speedup or 0 for name, result in results.items()}
    cut = {name: (result.one_lane_step_ms or 0) / result.step_ms for name, result in results.items()}
    bars = [
        _gains(whole, name="over the whole batch", marker_color=PINK),
        _gains(cut, name="over accumulating", marker_color=BLUE),
    ]
    return _over_a_baseline(bars, "fragments", "speedup (×)")


def _gains(gains: Mapping[str, float], **style: object) -> go.Bar:
    text = [times(gain) for gain in gains.values()]
    return go.Bar(x=list(gains), y=list(gains.values()), text=text, textposition="outside", hoverinfo="skip", **style)


def _over_a_baseline(bars: list[go.Bar], x_title: str, y_title: str) -> go.Figure:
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
    y_axis = {"range": [0, 1.2 * max(1, *(gain for bar in bars for gain in bar.y))]}
    return figure(bars, x_title, y_title, 250, xaxis={"type": "category"}, yaxis=y_axis, shapes=[serial])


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
