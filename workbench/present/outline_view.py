"""Renders the layer graph of a network that has not been timed."""

from lanework.engine.runs.outline import Outline
from lanework.engine.workloads.caffe.net import Net

from .charts.network import caffe_payload, outline_payload
from .render import render


def caffe_html(net: Net, name: str) -> str:
    """Return the summary and layer graph of a Caffe network."""
    return render(
        "outline",
        name=name,
        layers=len(net.nodes),
        parameters=net.parameter_count,
        input_shapes=[net.shapes[0][1:]],
        notes=net.notes,
        warnings=net.warnings,
        graph=caffe_payload(net, "caffe"),
    )


def outline_html(outline: Outline, name: str) -> str:
    """Return the summary and layer graph of a Python network."""
    graph = outline_payload(outline, "python")
    return render(
        "outline",
        name=name,
        layers=len({call["layer"] for call in graph["calls"]}),
        parameters=sum(layer.parameters for layer in outline.layers),
        input_shapes=outline.input_shapes,
        notes=(),
        warnings=(),
        graph=graph,
    )
