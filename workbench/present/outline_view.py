"""Renders the layer graph of a network in the editor, and its predicted timeline."""

from dataclasses import replace

from lanework.engine.runs.outline import Outline
from lanework.engine.runs.run import Run
from lanework.engine.workloads.caffe.net import Net

from .charts.network import caffe_payload, outline_payload
from .charts.timeline import result_panel, timeline_payload
from .render import render
from .wording import step_time


def caffe_html(net: Net, name: str) -> str:
    """Return the summary and layer graph of a Caffe network."""
    return render(
        "outline",
        name=name,
        layers=len(net.nodes),
        parameters=net.parameter_count,
        input_shapes=[net.shapes[0][1:]],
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
        warnings=(),
        graph=graph,
    )


def outline_of(run: Run) -> Outline:
    """Return the structure of a predicted network."""
    assert run.baseline
    workload = run.workload
    return Outline(input_shapes=workload.input_shapes, layers=workload.layers, operations=run.baseline.operations)


def sandbox_html(run: Run) -> str:
    """Return the speedup and the timelines of one predicted schedule, small enough to sit beside the editor."""
    panels = [
        replace(result_panel(run, result), detail=f"{step_time(run, result.step_ms)} per step")
        for result in reversed(run.results)
    ]
    timeline = timeline_payload(panels, "sandbox", colour="lane")
    return render("sandbox", run=run, result=run.results[-1], timeline=timeline)
