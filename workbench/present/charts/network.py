"""Layer graphs in the form that web/network.js draws."""

import math

from lanework.engine.analysis.layers import layer_calls
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.workloads.caffe.net import Net

from .. import wording
from .timeline import Payload


def _shape(sizes: tuple[int, ...] | None) -> str | None:
    return wording.shape(sizes) if sizes else None


def network_payload(run: Run, result: ScheduleResult, key: str) -> Payload:
    return {
        "key": key,
        "layers": {
            layer.name: [layer.kind, layer.parameters, _shape(layer.output_shape)] for layer in run.workload.layers
        },
        "calls": [
            {
                "site": call.site,
                "layer": call.layer,
                "operations": call.operations,
                "after": call.after,
                "shape": _shape(call.output_shape),
                "cost": round(call.cost_us, 1),
                "critical": round(call.critical_us, 1),
                "onPath": call.on_path,
                "lanes": call.lanes_us,
            }
            for call in layer_calls(result, critical_path_of(result.operations))
        ],
    }


def caffe_payload(net: Net, key: str) -> Payload:
    """A network that has not run, so it has no times and no lanes."""
    sites = {0: 0} | {top: site for site, node in enumerate(net.nodes, 1) for top in node.tops}
    image = {"site": 0, "layer": "(input)", "operations": ["data"], "after": [], "shape": _shape(net.shapes[0])}
    return {
        "key": key,
        "layers": {n.name: [n.kind, sum(math.prod(p.weight.shape) for p in n.parameters), None] for n in net.nodes},
        "calls": [
            image,
            *(
                {
                    "site": site,
                    "layer": node.name,
                    "operations": [node.kind],
                    "after": sorted({sites[blob] for blob in node.bottoms if blob in sites}),
                    "shape": _shape(net.shapes[node.tops[0]]) if node.tops else None,
                }
                for site, node in enumerate(net.nodes, 1)
            ),
        ],
    }
