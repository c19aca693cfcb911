"""Changes to the traced graph that let Inductor generate less traffic. They leave the maths as it was."""

import operator
from functools import partial
from typing import Any

import torch
from torch import fx

from ...device.torch_private import Operator, declared_writes, parameter_names
from ...tape.tape import Origin, leaves

_aten = torch.ops.aten
_FEW_ROWS = 4


def read_back_from_concatenations(graph: fx.Graph) -> None:
    """Whoever needs a branch's result after the concatenation reads it from there.

    The concatenation is then its only reader, so Inductor writes it straight into its slice.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    last_write = _last_writes(graph)
    for joined in graph.find_nodes(op="call_function", target=_aten.cat.default):
        pieces, dimension = _named(joined)["tensors"], _named(joined).get("dim", 0)
        whole, start = joined.meta["val"], 0
        if any(piece.meta["val"].dim() != whole.dim() or piece.meta["val"].dtype != whole.dtype for piece in pieces):
            continue
        for piece in pieces:
            length = piece.meta["val"].shape[dimension]
            later = [user for user in piece.users if position.get(user, 0) > position[joined]]
            unchanged = all(last_write.get(_base(node), 0) < position[joined] for node in (piece, joined))
            if later and unchanged and all(user.target == _aten.threshold_backward.default for user in later):
                with graph.inserting_after(joined):
                    own = graph.call_function(_aten.slice.Tensor, (joined, dimension, start, start + length))
                for user in later:
                    user.replace_input_with(piece, own)
            start += length


def sum_into_small_tables(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """An embedding's gradient is scattered by atomic adds, which queue up if the table has only a few rows."""
    for node in graph.find_nodes(op="call_function", target=_aten.embedding_dense_backward.default):
        gradient, indices, rows, padding, by_frequency = node.args
        if rows > _FEW_ROWS or padding >= 0 or by_frequency:
            continue

        add, table = partial(_insert, graph, origins, node), node.meta["val"]
        values, chosen = (
            add(_aten.reshape.default, gradient, [-1, 1, table.shape[1]]),
            add(_aten.reshape.default, indices, [-1, 1, 1]),
        )
        numbers = add(_aten.view.default, add(_aten.arange.default, rows, device=table.device), [1, rows, 1])
        masked = add(_aten.where.ScalarOther, add(_aten.eq.Tensor, chosen, numbers), values, 0)
        node.target, node.args = _aten.sum.dim_IntList, (masked, [0])


def scatter_into_sums(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """A tied embedding's rows are added straight into its other gradient, not into zeros that are then added to it.

    That pass over the whole table would come at the very end of the backward pass, with nothing beside it.
    """
    changed = _last_writes(graph).keys()
    for node in graph.find_nodes(op="call_function", target=_aten.embedding_dense_backward.default):
        (gradient, indices, _, padding, by_frequency), table = node.args, node.meta["val"]
        total = next(iter(node.users), None)
        if not total or len(node.users) > 1 or total.target != _aten.add.Tensor or total.kwargs or by_frequency:
            continue
        other = next((one for one in total.all_input_nodes if one is not node), None)
        if not other or (value := other.meta.get("val")) is None or {_base(gradient), _base(indices)} & changed:
            continue
        if (value.shape, value.dtype, table.dtype) != (table.shape, torch.float32, torch.float32):
            continue
        origins[total.name], add = origins[node.name], partial(_insert, graph, origins, total)
        if padding >= 0:
            counted = add(_aten.unsqueeze.default, add(_aten.ne.Scalar, indices, padding), -1)
            gradient = add(_aten.where.ScalarOther, counted, gradient, 0)
        total.target, total.args = _aten.index_put.default, (other, [indices], gradient, True)
        graph.erase_node(node)


def cast_once(graph: fx.Graph) -> None:
    """Autocast casts one input anew for each layer that reads it, such as attention's query, key and value."""
    changed, first = _last_writes(graph), dict[tuple[fx.Node, str], fx.Node]()
    outputs = {_base(node) for output in graph.find_nodes(op="output") for node in output.all_input_nodes}
    for node in graph.find_nodes(op="call_function", target=_aten._to_copy.default):
        if _base(node.args[0]) in changed or node in changed or node in outputs:
            continue
        if (earlier := first.setdefault((node.args[0], repr(node.kwargs)), node)) is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _insert(
    graph: fx.Graph, origins: dict[str, Origin], before: fx.Node, operator: Operator, *args: Any, **kwargs: Any
) -> fx.Node:
    with graph.inserting_before(before):
        new = graph.call_function(operator, args, kwargs)
    origins[new.name] = origins[before.name]
    return new


def _last_writes(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each node whose memory is changed in place, the position of the last that does so."""
    return {
        _base(written): position
        for position, node in enumerate(graph.nodes)
        for name in (declared_writes(node.target) if isinstance(node.target, Operator) else ())
        for written in leaves(_named(node).get(name), fx.Node)
    }


def _named(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, Operator)
    return {**dict(zip(parameter_names(node.target), node.args, strict=False)), **node.kwargs}


def _base(node: Any) -> Any:
    """The node that made the memory which `node` is a view of."""
    while isinstance(node, fx.Node) and node.args:
        aliases = isinstance(node.target, Operator) and (node.target.is_view or declared_writes(node.target))
        if not (aliases or node.target == operator.getitem):
            break
        node = node.args[0]
    return node
