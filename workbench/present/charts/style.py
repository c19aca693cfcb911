"""Colours and the common layout. The palette is Okabe and Ito's, which is colour-blind safe."""

import html
from typing import Any

import plotly.graph_objects as go

BLUE, ORANGE, GREEN, PINK, SKY, RED = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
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
_SPARE_COLOURS = ("#C9BC2B", "#7B68C8", "#8C5A3C", "#2B8C8C", "#A6344F", "#6B8E23", "#4A5A8C")  # For compositions.
_DASHES = ("dot", "solid", "dash", "dashdot")


def schedule_colour(schedule: str) -> str:
    return _SCHEDULE_COLOURS.get(schedule) or _SPARE_COLOURS[sum(schedule.encode()) % len(_SPARE_COLOURS)]


def line_for(schedule: str, position: int) -> dict[str, Any]:
    """Equal curves lie on top of each other, so they differ in dash as well as in colour."""
    return {"color": schedule_colour(schedule), "width": 2, "dash": _DASHES[position % len(_DASHES)]}


def label(text: str) -> str:
    """Plotly reads HTML tags in labels."""
    return html.escape(text, quote=False)


def figure(traces: list[Any], x_title: str, y_title: str, height: int = 260, **layout: Any) -> go.Figure:
    """Transparent, so that it suits either theme."""
    axis = {"gridcolor": GRID, "zerolinecolor": GRID, "automargin": True, "ticklabelstandoff": 3}
    base = {
        "template": None,
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": axis | {"title": {"text": x_title, "standoff": 6}} | layout.pop("xaxis", {}),
        "yaxis": axis | {"title": {"text": y_title, "standoff": 6}} | layout.pop("yaxis", {}),
    }
    return go.Figure(traces, base | layout)
