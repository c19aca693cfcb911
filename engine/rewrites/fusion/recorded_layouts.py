"""Keep the recorded strides where a graph depends on them.

Inductor first traces the graph again with its decompositions, whose results may have other strides than eager's:
LayerNorm's backward then follows its gradient's layout, where eager's is contiguous. A `view` of such a result fails,
one of Lanework's kernels gets a layout that its rule did not match, and dropout draws its mask in another order.

A `reshape` in place of each `view` would not do. Where it copies, it loses writes to the view and misses later ones to
the base. So the layout is restored where the tensor is made, before any alias of it exists.
"""

import operator

import torch
from torch import Tensor, fx

from ...device.torch_private import Operator, declared_writes
from ...tape.tape import Origin

_aten = torch.ops.aten
_READERS = (_aten.view.default, _aten.convolution.default, _aten.convolution_backward.default)

torch.library.define("lanework::with_strides", "(Tensor(a) tensor, int[] strides) -> Tensor(a)")


@torch.library.impl("lanework::with_strides", "CompositeImplicitAutograd")
def _with_strides(tensor: Tensor, strides: list[int]) -> Tensor:
    """Return the tensor, or a copy if it lacks these dense strides.

    Like `contiguous`, this is resolved during tracing. Inductor sees nothing, or a copy that it can fuse.
    """
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or actual == wanted for size, actual, wanted in dimensions):
        return tensor
    order = sorted(range(len(strides)), key=lambda dimension: -strides[dimension])
    if order == [0, 2, 3, 1]:  # Inductor stores a permuted copy in any layout, and then copies that.
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.permute(order).contiguous().permute([order.index(dimension) for dimension in range(len(order))])


def pin_layouts(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """Restore the strides of each tensor that is an output, or that a `view`, a convolution or Lanework reads."""
    readers = [node for node in graph.nodes if node.op == "output" or node.target in _READERS or _is_own(node)]
    for node in dict.fromkeys(_allocating_node(source) for reader in readers for source in reader.all_input_nodes):
        value = node.meta.get("val")
        if node.op != "call_function" or not isinstance(value, Tensor) or value.dim() < 2:
            continue
        with graph.inserting_after(node):
            pinned = graph.call_function(torch.ops.lanework.with_strides.default, (node, list(value.stride())))
        for user in list(node.users):
            if user is not pinned:
                user.replace_input_with(node, pinned)
        if node.name in origins:
            origins[pinned.name] = origins[node.name]


def _is_own(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and node.target.namespace == "lanework"


def _allocating_node(node: fx.Node) -> fx.Node:
    """Follow views and in-place operators back to the node whose value owns the memory."""
    producer = node.all_input_nodes[0] if node.target == operator.getitem else node
    if isinstance(producer.target, Operator) and (
        producer.target.is_view or "self" in declared_writes(producer.target)
    ):
        return _allocating_node(producer.all_input_nodes[0])
    return node
