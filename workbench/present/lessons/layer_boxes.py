"""A recorded network's graph, reduced to the few named boxes that a slide has room for."""

import re
from dataclasses import dataclass
from itertools import groupby

import networkx as nx

from lanework.engine.analysis.layers import LayerCall, layer_calls
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.runs.run import LOSS, TOP_LEVEL, Run, ScheduleResult

# The part of a layer's name that names its box. By default, that is its outermost module.
_BOX_PATTERNS = {
    "branchy:depth=1,branches=3": r"block1\.\d",
    "mini-transformer": r"blocks\.\d(\.\w+)?",
    "timm:hrnet_w18": r"stage\d\.\d(\.branches\.\d)?|(\w+_modules|transition\d)\.\d",
    "torchvision:googlenet": r"inception\w+\.branch\d",
    "torchvision:resnet50": r"layer\d\.\d(\.downsample)?",
    "torchvision:squeezenet1_1": r"features\.\d+",
}


@dataclass(frozen=True, kw_only=True)
class SlideBox:
    """Consecutive layer calls."""

    name: str
    sites: tuple[int, int]  # Of the first and the last call.
    inputs: list[int]  # Indices of earlier boxes, except those that a longer path already implies.


def layer_boxes(run: Run, result: ScheduleResult) -> list[SlideBox]:
    """Return the boxes in the order of the forward pass."""
    calls = layer_calls(result, critical_path_of(result.operations))
    pattern = _BOX_PATTERNS.get(run.network)

    def module_of(call: LayerCall) -> str:
        match = re.match(pattern, call.layer) if pattern else None
        return match[0] if match else call.layer.partition(".")[0]

    groups = [list(group) for _, group in groupby(calls, key=module_of)]
    box_at_site = {call.site: index for index, group in enumerate(groups) for call in group}
    edges = {(box_at_site[source], box_at_site[call.site]) for call in calls for source in call.after}
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(groups)))
    graph.add_edges_from((source, target) for source, target in edges if source != target)
    reduced = nx.transitive_reduction(graph)

    def name_of(first: LayerCall) -> str:
        if first.layer == LOSS:
            return "loss"
        is_inline_code = first.layer == TOP_LEVEL or any(call.layer.startswith(f"{first.layer}.") for call in calls)
        return first.operations[0].rstrip("_") if is_inline_code else module_of(first)

    return [
        SlideBox(name=name_of(group[0]), sites=(group[0].site, group[-1].site), inputs=sorted(reduced.pred[index]))
        for index, group in enumerate(groups)
    ]
