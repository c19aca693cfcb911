"""Colours and the common layout. The palette is Okabe and Ito's, which is colour-blind safe."""

import html
from collections.abc import Iterable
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
_DASHES = ("solid", "dash", "dot", "dashdot")  # A solid line would hide any that was drawn before it.


def schedule_colour(schedule: str, among: Iterable[str] = ()) -> str:
    """A plain schedule has a colour of its own. The others `among` a run's take the spare ones in turn."""
    others = [name for name in (*among, schedule) if name not in _SCHEDULE_COLOURS]
    return _SCHEDULE_COLOURS.get(schedule) or _SPARE_COLOURS[others.index(schedule) % len(_SPARE_COLOURS)]


def line_for(schedule: str, among: Iterable[str]) -> dict[str, Any]:
    """Equal curves lie on top of each other, so they differ in dash as well as in colour."""
    names = list(among)
    dash = _DASHES[names.index(schedule) % len(_DASHES)]
    return {"color": schedule_colour(schedule, names), "width": 2, "dash": dash}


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
