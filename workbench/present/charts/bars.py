"""Bar charts that compare a few schedule results."""

from collections.abc import Sequence

import plotly.graph_objects as go

from lanework.engine.analysis.gains import GainStage
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import BASELINE, EAGER

from ..wording import number, step_time
from .style import figure, label, schedule_colour

_STAGE_HEIGHT_PX = 44
_STAGE_DESCRIPTIONS = {EAGER: "plain PyTorch", BASELINE: "Lanework's replay, no overlap"}
_SHORT_BAR_SHARE = 0.25  # The gain is written after a bar that is shorter than this, and on any other.
_NO_CHANGE = 0.02  # A gain this close to 1× is not worth a figure.


def gain_bars(run: Run, stages: Sequence[GainStage]) -> go.Figure:
    """Plot the training speed from eager to serial to the fastest schedule, and name each gain.

    The bars show speed, because beside eager's time the other times would be too short to compare.
    """
    schedules = [result.schedule for result in run.results]
    colours = [schedule_colour(stage.schedule, schedules) for stage in stages]
    unit = "predicted steps" if run.predicted else "training steps"
    rows = list(range(len(stages)))
    speeds = [1e3 / stage.step_ms for stage in stages]
    bars = go.Bar(
        y=rows,
        x=speeds,
        orientation="h",
        width=0.46,
        marker={"color": colours, "opacity": 0.6},
        hovertemplate=f"%{{x:,.3r}} {unit} per second<extra></extra>",
    )
    if run.predicted:
        bars.marker.update(color="rgba(0,0,0,0)", opacity=1, line={"color": colours, "width": 2})  # Hollow.
    # The gains are annotations, which may run past the end of their bar. A bar's own text would shrink or be cut off.
    annotations = []
    for row, (stage, speed) in enumerate(zip(stages, speeds, strict=True)):
        text_style = {"xanchor": "left", "borderpad": 0, "showarrow": False}
        annotations.append(text_style | {"text": _stage_title(run, stage), "x": 0, "y": row - 0.2, "yanchor": "bottom"})
        if stage.gain is not None:
            start = speed if speed < _SHORT_BAR_SHARE * max(speeds) else 0
            text = _gain_text(stage, stage.gain, stages[row - 1].gain)
            if row == len(stages) - 1 and row > 1:
                text += f", so <b>{number(speed / speeds[0])}×</b> over {label(stages[0].title)}"
            annotations.append(text_style | {"text": text, "x": start, "y": row, "xshift": 5})
    return figure(
        [bars],
        f"{unit} per second (longer is faster)",
        "",
        height=42 + _STAGE_HEIGHT_PX * len(stages),
        margin={"l": 6, "r": 14, "t": 0, "b": 0},
        annotations=annotations,
        showlegend=False,
        xaxis={"range": [0, max(speeds)], "showgrid": False, "fixedrange": True, "nticks": 5, "tickformat": ",~r"},
        yaxis={"range": [len(stages) - 0.7, -0.7], "visible": False, "fixedrange": True},
    )


def _stage_title(run: Run, stage: GainStage) -> str:
    description = _STAGE_DESCRIPTIONS.get(stage.schedule)
    name = f"<b>{label(stage.title)}</b>" + (f" ({description})" if description else "")
    return f"{name}  {step_time(run, stage.step_ms)}"


def _gain_text(stage: GainStage, gain: float, previous_gain: float | None) -> str:
    if abs(gain - 1) < _NO_CHANGE:
        return f"no gain from {stage.source}"
    if gain < 1:
        source = "replay" if stage.schedule == BASELINE else stage.source
        return f"<b>−{1 - gain:.0%}</b> from {source}"
    another = "another " if previous_gain and previous_gain >= 1 + _NO_CHANGE else ""
    return f"{another}<b>{number(gain)}×</b> from {stage.source}"
