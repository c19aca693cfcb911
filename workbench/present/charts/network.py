"""Builds the JSON from which the page's script draws a layer graph."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from lanework.engine.analysis.layer_shapes import OutputShapes, modules_around
from lanework.engine.analysis.layers import LayerCall, StepTask, calls_as_written, layer_calls, step_tasks
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.analysis.repeats import CallSignature, find_repeats
from lanework.engine.runs.outline import Outline
from lanework.engine.runs.run import TOP_LEVEL, Layer, Run, ScheduleResult, Shape
from lanework.engine.workloads.caffe.net import Net

from .. import wording
from .timeline import Payload


def network_payload(run: Run, result: ScheduleResult, key: str) -> Payload:
    """Return the layer graph of a measured schedule, with each call's time and lanes."""
    path = critical_path_of(result.operations)
    calls = calls_as_written(run, result, path)
    nodes = _nodes(calls, OutputShapes.of_run(run))
    for node, call in zip(nodes, calls, strict=True):
        node |= _times(call) | {"onPath": call.on_path, "fused": call.fused}
    tasks = [_task(task) | _times(task) for task in step_tasks(result, path)]
    return _graph(key, _layers(run.workload.layers), nodes, tasks) | {"laneNoun": wording.lane_noun(run, result)}


def outline_payload(outline: Outline, key: str) -> Payload:
    """Return the layer graph of a Python network that has not been timed."""
    unplanned = ScheduleResult.model_construct(operations=outline.operations)
    path = critical_path_of(outline.operations)
    nodes = _nodes(layer_calls(unplanned, path), OutputShapes(outline.layers, outline.operations))
    return _graph(key, _layers(outline.layers), nodes, [_task(task) for task in step_tasks(unplanned, path)])


def caffe_payload(net: Net, key: str) -> Payload:
    """Return the layer graph of a Caffe network that has not been run. Site 0 is its input."""
    site_of_blob = {0: 0}
    layers = {}
    calls: list[Payload] = [
        {"site": 0, "layer": "(input)", "operations": ["data"], "after": [], "shape": _text(net.shapes[0])}
    ]
    for site, node in enumerate(net.nodes, start=1):
        layers[node.name] = [node.kind, sum(math.prod(parameter.weight.shape) for parameter in node.parameters)]
        calls.append(
            {
                "site": site,
                "layer": node.name,
                "operations": [node.kind],
                "after": sorted({site_of_blob[blob] for blob in node.bottoms if blob in site_of_blob}),
                "shape": _text(net.shapes[node.tops[0]]) if node.tops else "",
            }
        )
        site_of_blob.update(dict.fromkeys(node.tops, site))
    return _graph(key, layers, calls, tasks=[])


def _graph(key: str, layers: Payload, calls: Sequence[Payload], tasks: Sequence[Payload]) -> Payload:
    positions = {call["site"]: position for position, call in enumerate(calls)}
    signatures = [
        CallSignature(
            layer=call["layer"],
            traits=(*layers.get(call["layer"], ()), call["shape"]),
            inputs=tuple(positions[site] for site in call["after"]),
        )
        for call in calls
    ]
    repeats = find_repeats(signatures, {name: kind for name, (kind, _) in layers.items()})
    return {"key": key, "layers": layers, "calls": calls, "tasks": tasks, "repeats": list(map(asdict, repeats))}


def _times(work: LayerCall | StepTask) -> Payload:
    return {"cost": round(work.cost_us, 1), "critical": round(work.critical_us, 1), "lanes": work.lanes_us}


def _task(task: StepTask) -> Payload:
    return {"layer": task.layer, "operations": task.operations, "isInput": task.phase == "input"}


def _layers(layers: Iterable[Layer]) -> Payload:
    return {layer.name: [layer.kind, layer.parameters] for layer in layers}


def _nodes(calls: Sequence[LayerCall], shapes: OutputShapes) -> list[Payload]:
    """Return a graph node for each call.

    A box that stands for a collapsed module shows the `shape` of its last call, unless that call's `returns` gives
    another for the module.
    """
    nodes = []
    for call, following in zip(calls, [*calls[1:], None], strict=False):
        shape = _text(shapes.at_site(call.site, call.layer))
        continuing = [TOP_LEVEL]  # The graph never collapses it.
        if following:
            continuing += [*modules_around(following.layer), following.layer]
        returns = {}
        for module in [*modules_around(call.layer), call.layer]:
            returned = _text(shapes.returned_by(module, call.site))
            if module not in continuing and returned != shape:
                returns[module] = returned
        nodes.append(
            {
                "site": call.site,
                "layer": call.layer,
                "operations": call.operations,
                "after": call.after,
                "shape": shape,
                "returns": returns,
            }
        )
    return nodes


def _text(shape: Shape | None) -> str:
    return wording.shape(shape) if shape else ""
