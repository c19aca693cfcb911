"""A forward and backward pass as an FX graph, with each node's layer and phase."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...capture.origins import OriginTracker
from ...device.torch_private import Operator, TorchDispatchMode, capture_fx_graph, fx_graph_so_far, outside_fx_graph
from ...tape.tape import Origin

# Autograd is over, so these only hide who reads what.
_IDENTITIES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclass(frozen=True)
class PassGraph:
    module: fx.GraphModule
    inputs: list[Tensor]  # The weights, buffers and batch themselves, which the graph changes in place.
    origins: dict[str, Origin]  # By node name.


def graph_of(work: Callable[[], Sequence[Tensor | None]], tracker: OriginTracker, device: torch.device) -> PassGraph:
    """`work` really runs. Whatever tensors it finds by itself become the graph's inputs.

    A value that its Python reads becomes a constant, as on a tape. So only a step that was recorded may come here.
    """
    labeller = _Labeller(tracker)

    def followed() -> Sequence[Tensor | None]:
        with labeller:
            return work()

    module = capture_fx_graph(followed)
    graph, inputs = module.graph, dict[int, tuple[fx.Node, Tensor]]()
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        if isinstance(tensor, Tensor) and tensor.device == device:
            if id(tensor) not in inputs:
                with graph.inserting_before(first):
                    inputs[id(tensor)] = graph.placeholder(f"input_{len(inputs)}"), tensor.detach()
                inputs[id(tensor)][0].meta["val"] = node.meta.get("val")
            node.replace_all_uses_with(inputs[id(tensor)][0])
    for node in list(graph.nodes):
        if node.target in _IDENTITIES:
            node.replace_all_uses_with(node.args[0])
        if node.target in _IDENTITIES or (node.op == "get_attr" and not node.users):
            graph.erase_node(node)
    graph.set_codegen(fx.CodeGen())
    root = {str(node.target): getattr(module, str(node.target)) for node in graph.find_nodes(op="get_attr")}
    return PassGraph(
        fx.GraphModule(root or nn.Module(), graph), [tensor for _, tensor in inputs.values()], labeller.origins
    )


class _Labeller(TorchDispatchMode):
    def __init__(self, tracker: OriginTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.origins: dict[str, Origin] = {}

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            with outside_fx_graph():
                return func(*args, **(kwargs or {}))
        origin = self._tracker.current()
        result = func(*args, **(kwargs or {}))
        for node in reversed(fx_graph_so_far().nodes):
            if node.name in self.origins:
                break
            self.origins[node.name] = origin
        return result
