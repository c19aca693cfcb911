"""Make a compiled graph draw the same random numbers as eager PyTorch.

They depend on the order of the operators and on their results' memory layout, and Inductor may change both. So each
draw becomes a custom operator that Inductor cannot look into, and whose `after` argument is the previous draw.
"""

import operator
import pickle
from typing import Any

import torch
from torch import Tensor, fx

from ...device.torch_private import Operator, declared_writes
from .opaque_ops import RANDOM_OPAQUE_OP

_TAGS = [torch.Tag.nondeterministic_seeded, torch.Tag.needs_exact_strides]
_aten = torch.ops.aten
_lanework = torch.ops.lanework


@torch.library.custom_op("lanework::dropout", mutates_args=(), tags=_TAGS)
def _dropout(values: Tensor, rate: float, after: Tensor | None) -> tuple[Tensor, Tensor]:
    return _aten.native_dropout(values, rate, True)


@torch.library.custom_op("lanework::draw", mutates_args=(), tags=_TAGS)
def _draw(call: str, tensors: list[Tensor], after: Tensor | None, device: torch.device) -> Tensor:
    """Run any random operator.

    `call` is a pickle in hex, so that Inductor's cache can keep it. It holds the operator's name, its arguments with
    the class Tensor in place of each of `tensors`, and the result's layout.
    """
    name, arguments, _ = pickle.loads(bytes.fromhex(call))
    target = operator.attrgetter(name)(torch.ops)
    remaining = iter(tensors)
    args, kwargs = fx.node.map_aggregate(arguments, lambda value: next(remaining) if value is Tensor else value)
    if declared_writes(target):
        args = (_empty_result(call, device), *args)
    result: Tensor = target(*args, **kwargs)
    return result


def _empty_result(call: str, device: torch.device) -> Tensor:
    sizes, strides, dtype = pickle.loads(bytes.fromhex(call))[-1]
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


_dropout.register_fake(
    lambda values, rate, after: (torch.empty_like(values), torch.empty_like(values, dtype=torch.bool))
)
_draw.register_fake(lambda call, tensors, after, device: _empty_result(call, device))


def pin_draws(graph: fx.Graph) -> None:
    """Replace each random operator in the graph with a custom one that depends on the previous."""
    previous = None
    for node in list(graph.nodes):
        if node.target == _aten.native_dropout.default and node.args[2] is not False:
            node.target = _lanework.dropout.default
            node.args = (*node.args[:2], previous)
            with graph.inserting_after(node):
                previous = graph.call_function(operator.getitem, (node, 1))
        elif node.target == RANDOM_OPAQUE_OP:
            node.args = (*node.args[:2], previous)
            with graph.inserting_after(node):
                previous = graph.call_function(operator.getitem, (node, 0))
        elif _draws_one_tensor(node):
            previous = _pin(node, previous)


def _draws_one_tensor(node: fx.Node) -> bool:
    """Attention, which returns several tensors, is left out. Its inputs already fix its place among the draws."""
    if not isinstance(node.target, Operator) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    return isinstance(node.meta.get("val"), Tensor) and set(declared_writes(node.target)) <= {"self"}


def _pin(node: fx.Node, previous: fx.Node | None) -> fx.Node:
    """Replace the node with a call of `draw`, and return that. An in-place draw fills a new tensor, and copies it."""
    value = node.meta["val"]
    is_in_place = bool(declared_writes(node.target))
    tensors: list[fx.Node] = []

    def extract(tensor: fx.Node) -> Any:
        tensors.append(tensor)
        return Tensor

    args, kwargs = fx.node.map_arg((node.args[1:] if is_in_place else node.args, node.kwargs), extract)
    layout = tuple(value.shape), value.stride(), value.dtype
    call = pickle.dumps((str(node.target), (args, dict(kwargs)), layout)).hex()
    draw_args = (call, tensors, previous, value.device)
    node.kwargs = {}
    if not is_in_place:
        node.target = _lanework.draw.default
        node.args = draw_args
        return node
    with node.graph.inserting_before(node):
        drawn = node.graph.call_function(_lanework.draw.default, draw_args)
    node.target = _aten.copy_.default
    node.args = (node.args[0], drawn)
    return drawn
