"""The charts beside the sections on sweeps, ablations and scaling."""

import plotly.graph_objects as go

from lanework.engine.analysis.ablation import Gain
from lanework.engine.analysis.scaling import Scaling
from lanework.engine.runs.run import Sweep
from lanework.engine.spec.sweeps import SWEPT_SETTINGS

from ..wording import times
from .style import BLUE, GREEN, GREY, ORANGE, SKY, figure, label, schedule_colour


def section_figure(subject: object) -> go.Figure | None:
    if isinstance(subject, Sweep):
        return _step_times(subject) if subject.over in SWEPT_SETTINGS else _gains(subject)
    if isinstance(subject, Scaling):
        return _scaling(subject)
    return _ablation(subject) if isinstance(subject, list) else None


def _step_times(sweep: Sweep) -> go.Figure:
    values = [point.value for point in sweep.points]
    per = [value / 1e3 if sweep.over == "batch" else 1 for value in values]

    def line(name: str, field: str, **style: object) -> go.Scatter:
        times_ms = (getattr(point, field) for point in sweep.points)
        y = [time_ms and time_ms / divisor for time_ms, divisor in zip(times_ms, per, strict=True)]
        return go.Scatter(x=values, y=y, name=name, hovertemplate="%{y:,.3r}", **style)

    colour = schedule_colour(sweep.schedule)
    lines = [
        line("measured", "step_ms", mode="lines+markers", line={"color": colour}, marker={"size": 8}),
        line("serial, measured", "serial_ms", mode="lines", line={"color": SKY}),
    ]
    if any(point.predicted_ms for point in sweep.points):
        style = {"line": {"color": GREY, "dash": "dash"}, "marker": {"symbol": "circle-open", "size": 8}}
        lines.insert(1, line("predicted", "predicted_ms", mode="lines+markers", **style))
    y_title = "time a sample (µs)" if sweep.over == "batch" else "step (ms)"
    return _over_values(lines, sweep, y_title)


def _gains(sweep: Sweep) -> go.Figure:
    line = go.Scatter(x=[point.value for point in sweep.points], y=[point.speedup for point in sweep.points])
    line.update(name="measured", mode="lines+markers", hovertemplate="%{y:.2f}×")
    line.update(line_color=schedule_colour(sweep.schedule), marker_size=8)
    return _over_values([line], sweep, "speedup over serial (×)")


def _over_values(lines: list[go.Scatter], sweep: Sweep, y_title: str) -> go.Figure:
    x_axis = {"type": "log", "tickvals": [point.value for point in sweep.points]}
    x_title = "batch (samples)" if sweep.over == "batch" else f"{label(sweep.over)} (count)"
    return figure(lines, x_title, y_title, xaxis=x_axis, yaxis={"rangemode": "tozero"}, hovermode="x unified")


def _ablation(gains: list[Gain]) -> go.Figure:
    bars = go.Bar(
        y=list(range(len(gains))),
        x=[gain.gain - 1 for gain in gains],
        base=1,
        text=[times(gain.gain) for gain in gains],
        marker_color=GREEN,
    )
    most, least = max(1.01, *(gain.gain for gain in gains)), min(1, *(gain.gain for gain in gains))
    room = 0.2 * (most - least)
    x_range = [least - room if least < 1 else 1, most + room]
    return _horizontal(bars, [gain.of for gain in gains], "speedup that it adds (×)", x_range)


def _scaling(scaling: Scaling) -> go.Figure:
    costs_ms = [cost_us / 1e3 for cost_us in scaling.shares_us.values()]
    colours = [BLUE, *[ORANGE] * (len(costs_ms) - 1)]
    bars = go.Bar(y=list(range(len(costs_ms))), x=costs_ms, texttemplate="%{x:,.3r}", marker_color=colours)
    return _horizontal(bars, list(scaling.shares_us), "time in a step (ms)", [0, 1.2 * max(costs_ms)])


def _horizontal(bars: go.Bar, names: list[str], x_title: str, x_range: list[float]) -> go.Figure:
    bars.update(orientation="h", textposition="outside", hoverinfo="skip", width=0.6)
    ticks = {"tickvals": list(range(len(names))), "ticktext": [f"{label(name)} " for name in names]}
    y_axis = ticks | {"autorange": "reversed", "showgrid": False, "zeroline": False}
    return figure([bars], x_title, "", 80 + 34 * len(names), xaxis={"range": x_range}, yaxis=y_axis)
