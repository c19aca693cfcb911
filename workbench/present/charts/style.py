"""The colours and layout that all charts share. The palette is Okabe and Ito's, which is colour-blind safe."""

import html
from collections.abc import Iterable
from typing import Any

import plotly.graph_objects as go

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PINK = "#CC79A7"
SKY = "#56B4E9"
RED = "#D55E00"
BROWN = "#8C5A3C"
GREY = "#8A8F98"
GRID = "rgba(128,128,128,0.2)"

_SCHEDULE_COLOURS = {
    "eager": GREY,
    "serial": SKY,
    "branch-parallel": GREEN,
    "pipelined": PINK,
    "intra-layer": ORANGE,
    "batch-parallel": BLUE,
    "resource-aware": RED,
}
_SPARE_COLOURS = ("#C9BC2B", "#7B68C8", "#8C5A3C", "#2B8C8C", "#A6344F", "#6B8E23", "#4A5A8C")
_DASHES = ("solid", "dash", "dot", "dashdot")  # Solid comes first, because it would hide a line drawn before it.


def schedule_colour(schedule: str, among: Iterable[str] = ()) -> str:
    """Return a schedule's colour.

    Each basic schedule has a fixed colour. The rest, such as `auto+fused`, take spare colours in the order in which
    they appear in `among`, the schedules of the same run.
    """
    if schedule in _SCHEDULE_COLOURS:
        return _SCHEDULE_COLOURS[schedule]
    needing_spares = [name for name in (*among, schedule) if name not in _SCHEDULE_COLOURS]
    return _SPARE_COLOURS[needing_spares.index(schedule) % len(_SPARE_COLOURS)]


def line_for(schedule: str, among: Iterable[str]) -> dict[str, Any]:
    """Return a schedule's line style. Equal curves overlap exactly, so the dash varies as well as the colour."""
    names = list(among)
    dash = _DASHES[names.index(schedule) % len(_DASHES)]
    return {"color": schedule_colour(schedule, names), "width": 2, "dash": dash}


def label(text: str) -> str:
    """Escape text for use in a chart, because Plotly interprets HTML tags in labels."""
    return html.escape(text, quote=False)


def figure(traces: list[Any], x_title: str, y_title: str, height: int = 260, **layout: Any) -> go.Figure:
    """Return a figure in the shared style, with a transparent background that suits light and dark themes."""
    axis = {"gridcolor": GRID, "zerolinecolor": GRID, "automargin": True, "ticklabelstandoff": 3}
    defaults = {
        "template": None,
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": axis | {"title": {"text": x_title, "standoff": 6}} | layout.pop("xaxis", {}),
        "yaxis": axis | {"title": {"text": y_title, "standoff": 6}} | layout.pop("yaxis", {}),
    }
    return go.Figure(traces, defaults | layout)
