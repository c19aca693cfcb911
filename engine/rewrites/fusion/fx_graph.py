"""Traces a stage of a tape into an FX graph, and notes each node's layer and phase."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...capture.origins import OriginTracker
from ...device.torch_private import Operator, TorchDispatchMode, capture_fx_graph, fx_graph_so_far
from ...tape.tape import Origin

# There is no autograd in the graph, so these only hide which node reads which.
_IDENTITIES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclass(frozen=True)
class TracedGraph:
    module: fx.GraphModule
    inputs: list[Tensor]  # The weights, buffers and batch themselves, which the graph may change in place.
    origins: dict[str, Origin]  # By node name.


def trace_graph(function: Callable[[], Sequence[Tensor]], tracker: OriginTracker, device: torch.device) -> TracedGraph:
    """Run `function` and trace it. The tensors on `device` that it uses, but does not make, become the inputs."""
    labeller = _NodeLabeller(tracker)

    def labelled() -> Sequence[Tensor]:
        with labeller:
            return function()

    module = capture_fx_graph(labelled)
    graph = module.graph
    inputs = _turn_constants_into_inputs(module, device)
    for node in list(graph.nodes):
        if node.target in _IDENTITIES:
            node.replace_all_uses_with(node.args[0])
        if node.target in _IDENTITIES or (node.op == "get_attr" and not node.users):
            graph.erase_node(node)
    graph.set_codegen(fx.CodeGen())
    constants = {str(node.target): getattr(module, str(node.target)) for node in graph.find_nodes(op="get_attr")}
    return TracedGraph(fx.GraphModule(constants or nn.Module(), graph), inputs, labeller.origins)


def _turn_constants_into_inputs(module: fx.GraphModule, device: torch.device) -> list[Tensor]:
    graph = module.graph
    first_node = next(iter(graph.nodes))
    placeholders: dict[int, fx.Node] = {}
    inputs: list[Tensor] = []
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        if not (isinstance(tensor, Tensor) and tensor.device == device):
            continue
        if id(tensor) not in placeholders:
            with graph.inserting_before(first_node):
                placeholders[id(tensor)] = graph.placeholder(f"input_{len(inputs)}")
            placeholders[id(tensor)].meta["val"] = node.meta.get("val")
            inputs.append(tensor.detach())
        node.replace_all_uses_with(placeholders[id(tensor)])
    return inputs


class _NodeLabeller(TorchDispatchMode):
    def __init__(self, tracker: OriginTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.origins: dict[str, Origin] = {}

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origin = self._tracker.current()
        result = func(*args, **(kwargs or {}))
        for node in reversed(fx_graph_so_far().nodes):
            if node.name in self.origins:
                break
            self.origins[node.name] = origin
        return result
