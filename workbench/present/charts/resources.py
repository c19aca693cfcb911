"""What operations ask of the device: rates against its peaks, and room on one SM."""

import plotly.graph_objects as go

from lanework.engine.analysis.convolution_pairs import Pair
from lanework.engine.analysis.roofline import strain_of
from lanework.engine.runs.run import Peaks, ScheduleResult

from ..wording import number
from .style import BLUE, GREY, ORANGE, figure, label

_COLOURS = {"compute": BLUE, "memory": ORANGE, "latency": GREY}
_MOST_POINTS = 600


def strain_figure(result: ScheduleResult, peaks: Peaks) -> go.Figure:
    costliest = sorted(result.operations, key=lambda node: -node.cost_us)[:_MOST_POINTS]
    traces = []
    for bound, colour in _COLOURS.items():
        nodes = [node for node in costliest if node.bound == bound]
        strains = [strain_of(n.name, n.flops or 0, n.bytes_moved or 0, n.cost_us, peaks) for n in nodes]
        sizes = [4 + 18 * (node.cost_us / (costliest[0].cost_us or 1)) ** 0.5 for node in nodes]
        traces.append(
            go.Scatter(
                x=[round(100 * strain.memory, 1) for strain in strains],
                y=[round(100 * strain.compute, 1) for strain in strains],
                text=[label(f"{node.name} in {node.layer}: {number(node.cost_us, 'µs')}") for node in nodes],
                name=f"{bound}-bound",
                mode="markers",
                marker={"color": colour, "size": sizes, "opacity": 0.6, "line": {"width": 0}},
                hoverinfo="text",
                cliponaxis=False,
            )
        )
    to_the_peak = {"autorangeoptions": {"include": 100}}
    titles = "bytes moved (% of the peak rate)", "arithmetic (% of the peak rate)"
    return figure(traces, *titles, 320, showlegend=True, xaxis=to_the_peak, yaxis=to_the_peak)


def room_figure(pair: Pair) -> go.Figure:
    held = pair.first.footprint.held()
    stacked = {"the first's blocks": (held, BLUE), "one block of the second": (pair.second.footprint.shares, ORANGE)}
    bars = [
        go.Bar(
            x=list(held),
            y=[100 * shares.get(resource, 0) for resource in held],
            name=name,
            marker_color=colour,
            width=0.55,
            hovertemplate="%{y:.0f}%",
        )
        for name, (shares, colour) in stacked.items()
    ]
    full = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 100, "y1": 100}
    line = {"line": {"color": GREY, "dash": "dot"}}
    top = {"range": [0, 1.1 * max(100, *map(sum, zip(*(bar.y for bar in bars), strict=True)))]}
    layout = {"barmode": "stack", "shapes": [full | line], "yaxis": top, "legend_traceorder": "normal"}
    return figure(bars, "resource", "share of one SM (%)", 240, **layout)
