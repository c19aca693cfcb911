"""The graph of a network that has not been run, so it has no times and no lanes."""

from lanework.engine.analysis.layers import layer_calls
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.runs.outline import Outline
from lanework.engine.runs.run import ScheduleResult
from lanework.engine.workloads.caffe.net import Net

from . import wording
from .charts.network import caffe_payload
from .render import render


def caffe_html(net: Net, name: str) -> str:
    facts = {"layers": len(net.nodes), "parameters": net.parameter_count, "input_shapes": [net.shapes[0][1:]]}
    return render(
        "outline", **facts, name=name, notes=net.notes, warnings=net.warnings, graph=caffe_payload(net, "caffe")
    )


def outline_html(outline: Outline, name: str) -> str:
    unplanned = ScheduleResult.model_construct(operations=outline.operations)
    calls = layer_calls(unplanned, critical_path_of(outline.operations))
    graph = {
        "key": "python",
        "layers": {layer.name: [layer.kind, layer.parameters, None] for layer in outline.layers},
        "calls": [
            {name: getattr(call, name) for name in ("site", "layer", "operations", "after")}
            | {"shape": wording.shape(call.output_shape) if call.output_shape else None}
            for call in calls
        ],
    }
    facts = {"layers": len({call.layer for call in calls}), "input_shapes": outline.input_shapes}
    parameters = sum(one.parameters for one in outline.layers)
    return render("outline", **facts, name=name, parameters=parameters, notes=(), warnings=(), graph=graph)
