"""Keeps a graph's random numbers eager's. They are drawn in the order of memory, and one operator after another.

Inductor may change both, so each draw becomes an operator that it cannot see into, and that needs the one before.
"""

import operator
import pickle
from typing import Any

import torch
from torch import Tensor, fx

from ...device.torch_private import Operator, declared_writes

_TAGS = [torch.Tag.nondeterministic_seeded, torch.Tag.needs_exact_strides]
_aten, _own = torch.ops.aten, torch.ops.lanework


@torch.library.custom_op("lanework::dropout", mutates_args=(), tags=_TAGS)
def _dropout(values: Tensor, rate: float, after: Tensor | None) -> tuple[Tensor, Tensor]:
    return _aten.native_dropout(values, rate, True)


@torch.library.custom_op("lanework::draw", mutates_args=(), tags=_TAGS)
def _draw(call: str, tensors: list[Tensor], after: Tensor | None, device: torch.device) -> Tensor:
    """`call` holds the operator and its other arguments, in a form that Inductor's cache can keep."""
    name, arguments, _ = pickle.loads(bytes.fromhex(call))
    target, given = operator.attrgetter(name)(torch.ops), iter(tensors)
    args, kwargs = fx.node.map_aggregate(arguments, lambda value: next(given) if value is Tensor else value)
    result: Tensor = target(*([_result(call, device)] if declared_writes(target) else []), *args, **kwargs)
    return result


def _result(call: str, device: torch.device) -> Tensor:
    sizes, strides, dtype = pickle.loads(bytes.fromhex(call))[-1]
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


_dropout.register_fake(
    lambda values, rate, after: (torch.empty_like(values), torch.empty_like(values, dtype=torch.bool))
)
_draw.register_fake(lambda call, tensors, after, device: _result(call, device))


def pin_draws(graph: fx.Graph) -> None:
    last = None
    for node in list(graph.nodes):
        if node.target == _aten.native_dropout.default and node.args[2] is not False:
            node.target, node.args = _own.dropout.default, (*node.args[:2], last)
            with graph.inserting_after(node):
                last = graph.call_function(operator.getitem, (node, 1))
        elif _is_plain_draw(node):
            last = _pin(node, last)


def _is_plain_draw(node: fx.Node) -> bool:
    """Attention gives several tensors, and its place among the draws follows from the data."""
    seeded = isinstance(node.target, Operator) and torch.Tag.nondeterministic_seeded in node.target.tags
    return seeded and isinstance(node.meta.get("val"), Tensor) and set(declared_writes(node.target)) <= {"self"}


def _pin(node: fx.Node, after: fx.Node | None) -> fx.Node:
    """One that fills a tensor in place fills a new one, which is then copied."""
    value, in_place, tensors = node.meta["val"], bool(declared_writes(node.target)), list[fx.Node]()

    def taken_out(tensor: fx.Node) -> Any:
        tensors.append(tensor)
        return Tensor

    args, kwargs = fx.node.map_arg((node.args[in_place:], node.kwargs), taken_out)
    layout = tuple(value.shape), value.stride(), value.dtype
    call = pickle.dumps((str(node.target), (args, dict(kwargs)), layout)).hex()
    node.kwargs = {}
    if not in_place:
        node.target, node.args = _own.draw.default, (call, tensors, after, value.device)
        return node
    with node.graph.inserting_before(node):
        drawn = node.graph.call_function(_own.draw.default, (call, tensors, after, value.device))
    node.target, node.args = _aten.copy_.default, (node.args[0], drawn)
    return drawn
