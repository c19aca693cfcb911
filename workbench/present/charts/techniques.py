"""The charts that go beside the sections on sweeps, ablations and CPU scaling."""

from collections.abc import Sequence

import plotly.graph_objects as go

from lanework.engine.analysis.ablation import AblationGain
from lanework.engine.analysis.scaling import Scaling
from lanework.engine.analysis.sweep_estimates import EstimatedSweep
from lanework.engine.runs.run import ErrorRange, Sweep
from lanework.engine.spec.sweeps import SWEPT_SETTINGS

from ..report_section import ChartData
from ..wording import times
from .style import BLUE, GREEN, GREY, ORANGE, SKY, figure, label, schedule_colour


def section_figure(data: ChartData | None, swept_name: str = "") -> go.Figure | None:
    """Return the chart for a report section's `chart_data`."""
    if data is None:
        return None
    if isinstance(data, EstimatedSweep):
        over = data.sweep.over
        x_title = "batch (samples)" if over == "batch" else f"{label(swept_name or over)} (count)"
        return _step_time_figure(data, x_title) if over in SWEPT_SETTINGS else _speedup_figure(data, x_title)
    if isinstance(data, Scaling):
        return _scaling_figure(data)
    return _ablation_figure(data)


def _step_time_figure(estimated: EstimatedSweep, x_title: str) -> go.Figure:
    """Plot step times and their estimates against a setting. A sweep over the batch shows time per sample."""
    sweep = estimated.sweep
    values = [point.value for point in sweep.points]
    per_sample = sweep.over == "batch"

    def line(name: str, times_ms: Sequence[float | None], **style: object) -> go.Scatter:
        if per_sample:
            y = [None if ms is None else ms * 1e3 / batch for ms, batch in zip(times_ms, values, strict=True)]
        else:
            y = list(times_ms)
        return go.Scatter(x=values, y=y, name=name, hovertemplate="%{y:,.3r}", **style)

    step_ms = [point.step_ms for point in sweep.points]
    serial_ms = [point.serial_ms for point in sweep.points]

    colour = schedule_colour(sweep.schedule)
    if estimated.predicted:
        lines = [
            line("predicted", step_ms, **_predicted_style(colour, estimated.predicted.step_time_error)),
            line("serial, predicted", serial_ms, mode="lines", line={"color": SKY, "dash": "dash"}),
        ]
    else:
        lines = [
            line("measured", step_ms, **_measured_style(colour)),
            line("serial, measured", serial_ms, mode="lines", line={"color": SKY}),
        ]
    if estimated.simulated_ms:
        lines.append(line("predicted", list(map(estimated.simulated_ms.get, values)), **_predicted_style(colour)))
    if estimated.formula_ms:
        dotted = {"color": GREY, "dash": "dot"}
        lines.append(line("formula", list(map(estimated.formula_ms.get, values)), mode="lines", line=dotted))
    return _sweep_figure(lines, sweep, x_title, "time per sample (µs)" if per_sample else "step (ms)")


def _speedup_figure(estimated: EstimatedSweep, x_title: str) -> go.Figure:
    """Plot the speedup against an option of the network, such as its depth."""
    sweep, predicted = estimated.sweep, estimated.predicted
    colour = schedule_colour(sweep.schedule)
    name = "predicted" if predicted else "measured"
    line = go.Scatter(
        x=[point.value for point in sweep.points],
        y=[point.speedup for point in sweep.points],
        name=name,
        hovertemplate="%{y:.2f}×",
        **(_predicted_style(colour, predicted.speedup_error) if predicted else _measured_style(colour)),
    )
    return _sweep_figure([line], sweep, x_title, f"{name} speedup over serial (×)")


def _measured_style(colour: str) -> dict[str, object]:
    return {"mode": "lines+markers", "line": {"color": colour}, "marker": {"size": 8}}


def _predicted_style(colour: str, error: ErrorRange | None = None) -> dict[str, object]:
    """Return the style of a dashed line with hollow markers. Error bars show the median of `error`."""
    return {
        "mode": "lines+markers",
        "line": {"color": colour, "dash": "dash"},
        "marker": {"symbol": "circle-open", "size": 8},
        "error_y": {"type": "percent", "value": 100 * error.median, "thickness": 1} if error else None,
    }


def _sweep_figure(lines: list[go.Scatter], sweep: Sweep, x_title: str, y_title: str) -> go.Figure:
    """Put lines on a logarithmic axis with a tick at each swept value."""
    x_axis = {"type": "log", "tickvals": [point.value for point in sweep.points]}
    return figure(lines, x_title, y_title, xaxis=x_axis, yaxis={"rangemode": "tozero"}, hovermode="x unified")


def _ablation_figure(gains: list[AblationGain]) -> go.Figure:
    """Plot each part's speedup as a bar that starts at 1×."""
    speedups = [gain.gain for gain in gains]
    bars = go.Bar(
        y=list(range(len(gains))),
        x=[speedup - 1 for speedup in speedups],
        base=1,
        text=[times(speedup) for speedup in speedups],
        marker_color=GREEN,
    )
    highest = max(1.01, *speedups)
    lowest = min(1, *speedups)
    label_margin = 0.2 * (highest - lowest)
    x_range = [lowest - label_margin if lowest < 1 else 1, highest + label_margin]
    return _horizontal_bars(bars, [gain.of for gain in gains], "speedup from this part (×)", x_range)


def _scaling_figure(scaling: Scaling) -> go.Figure:
    """Plot the parts of a worker's step. The first is useful work, and the rest are overheads."""
    costs_ms = [cost_us / 1e3 for cost_us in scaling.shares_us.values()]
    colours = [BLUE] + [ORANGE] * (len(costs_ms) - 1)
    bars = go.Bar(y=list(range(len(costs_ms))), x=costs_ms, texttemplate="%{x:,.3r}", marker_color=colours)
    return _horizontal_bars(bars, list(scaling.shares_us), "time per step (ms)", [0, 1.2 * max(costs_ms)])


def _horizontal_bars(bars: go.Bar, names: list[str], x_title: str, x_range: list[float]) -> go.Figure:
    bars.update(orientation="h", textposition="outside", hoverinfo="skip", width=0.6)
    y_axis = {
        "tickvals": list(range(len(names))),
        "ticktext": [f"{label(name)} " for name in names],
        "autorange": "reversed",
        "showgrid": False,
        "zeroline": False,
    }
    return figure([bars], x_title, "", height=80 + 34 * len(names), xaxis={"range": x_range}, yaxis=y_axis)
