"""The charts of the Resources page: operations against the device's peak rates, and two kernels on one SM."""

import plotly.graph_objects as go

from lanework.engine.analysis.convolution_pairs import Pair
from lanework.engine.analysis.roofline import peak_shares
from lanework.engine.runs.run import Peaks, ScheduleResult

from ..wording import number
from .style import BLUE, GREY, ORANGE, figure, label

_BOUND_COLOURS = {"compute": BLUE, "memory": ORANGE, "latency": GREY}
_MAX_POINTS = 600


def utilisation_figure(result: ScheduleResult, peaks: Peaks) -> go.Figure:
    """Plot each operation's arithmetic rate against its memory rate, both as shares of the device's peak."""
    costliest = sorted(result.operations, key=lambda node: -node.cost_us)[:_MAX_POINTS]
    traces = []
    for bound, colour in _BOUND_COLOURS.items():
        nodes = [node for node in costliest if node.bound == bound]
        shares = [peak_shares(node.name, node.flops or 0, node.bytes_moved or 0, node.cost_us, peaks) for node in nodes]
        sizes = [4 + 18 * (node.cost_us / (costliest[0].cost_us or 1)) ** 0.5 for node in nodes]
        traces.append(
            go.Scatter(
                x=[round(100 * share.memory, 1) for share in shares],
                y=[round(100 * share.compute, 1) for share in shares],
                text=[label(f"{node.name} in {node.layer}: {number(node.cost_us, 'µs')}") for node in nodes],
                name=f"{bound}-bound",
                mode="markers",
                marker={"color": colour, "size": sizes, "opacity": 0.6, "line": {"width": 0}},
                hoverinfo="text",
                cliponaxis=False,
            )
        )
    axis_to_peak = {"autorangeoptions": {"include": 100}}
    x_title, y_title = "bytes moved (% of the peak rate)", "arithmetic (% of the peak rate)"
    return figure(traces, x_title, y_title, 320, showlegend=True, xaxis=axis_to_peak, yaxis=axis_to_peak)


def shared_sm_figure(pair: Pair) -> go.Figure:
    """Stack one block of the second kernel on top of what the first holds of each resource of one SM."""
    first_shares, second_shares = pair.first.footprint.resident_shares(), pair.second.footprint.shares
    resources = list(first_shares)

    def bar(name: str, shares: dict[str, float], colour: str) -> go.Bar:
        heights = [100 * shares.get(resource, 0) for resource in resources]
        return go.Bar(x=resources, y=heights, name=name, marker_color=colour, width=0.55, hovertemplate="%{y:.0f}%")

    bars = [bar("the first's blocks", first_shares, BLUE), bar("one block of the second", second_shares, ORANGE)]
    tallest = max(first_shares[resource] + second_shares.get(resource, 0) for resource in resources)
    full_line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 100, "y1": 100}
    layout = {
        "barmode": "stack",
        "shapes": [full_line | {"line": {"color": GREY, "dash": "dot"}}],
        "yaxis": {"range": [0, 110 * max(1, tallest)]},
        "legend_traceorder": "normal",
    }
    return figure(bars, "resource", "share of one SM (%)", 240, **layout)
