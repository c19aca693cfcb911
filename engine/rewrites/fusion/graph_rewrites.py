"""Edits of the traced graph that let Inductor generate less memory traffic. They change at most the rounding."""

import operator
from functools import partial
from typing import Any

import torch
from torch import fx

from ...device.torch_private import Operator, declared_writes, operator_name, parameter_names
from ...kernels.layouts import ALIGNMENT, DTYPES_16_BIT
from ...tape.tape import Origin, leaves
from .graph_as_tape import GraphAsTape

_aten = torch.ops.aten
_MAX_SMALL_TABLE_ROWS = 4
_SCATTERED_SUMS = {  # Each with its out-of-place form.
    _aten.index_add.default: _aten.index_add.default,
    _aten.index_add_.default: _aten.index_add.default,
    _aten.scatter_add.default: _aten.scatter_add.default,
    _aten.scatter_add_.default: _aten.scatter_add.default,
}
_MAX_MEAN_TERMS = 64  # A longer sum in 16 bits drifts so far from the one in fp32 that the check would reject that.


def read_back_from_concatenations(graph: fx.Graph) -> None:
    """Make a ReLU's backward read its branch's output from the concatenation that the output went into.

    The concatenation is then that output's only reader, so Inductor writes the output straight into its slice.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    last_write = _last_writes(graph)
    for cat in graph.find_nodes(op="call_function", target=_aten.cat.default):
        branches = named_arguments(cat)["tensors"]
        dim = named_arguments(cat).get("dim", 0)
        whole = cat.meta["val"]
        values = [branch.meta["val"] for branch in branches]
        if any(value.dim() != whole.dim() or value.dtype != whole.dtype for value in values):
            continue
        start = 0
        for branch, value in zip(branches, values, strict=True):
            stop = start + value.shape[dim]
            later_users = [user for user in branch.users if position.get(user, 0) > position[cat]]
            unchanged = all(last_write.get(_base(node), 0) < position[cat] for node in (branch, cat))
            only_relus = all(user.target == _aten.threshold_backward.default for user in later_users)
            if later_users and unchanged and only_relus:
                with graph.inserting_after(cat):
                    branch_slice = graph.call_function(_aten.slice.Tensor, (cat, dim, start, stop))
                for user in later_users:
                    user.replace_input_with(branch, branch_slice)
            start = stop


def sum_into_small_tables(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """Compute the gradient of an embedding with few rows as a masked sum. Atomic adds would contend for those rows."""
    for node in graph.find_nodes(op="call_function", target=_aten.embedding_dense_backward.default):
        gradient, indices, rows, padding_index, scale_by_frequency = node.args
        if rows > _MAX_SMALL_TABLE_ROWS or padding_index >= 0 or scale_by_frequency:
            continue
        insert = partial(insert_before, graph, origins, node)
        table = node.meta["val"]
        values = insert(_aten.reshape.default, gradient, [-1, 1, table.shape[1]])
        chosen_rows = insert(_aten.reshape.default, indices, [-1, 1, 1])
        all_rows = insert(_aten.view.default, insert(_aten.arange.default, rows, device=table.device), [1, rows, 1])
        masked = insert(_aten.where.ScalarOther, insert(_aten.eq.Tensor, chosen_rows, all_rows), values, 0)
        node.target = _aten.sum.dim_IntList
        node.args = (masked, [0])


def scatter_into_sums(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """Scatter a tied embedding's gradient straight into its other gradient, and not into zeros that are then added.

    That add would go over the whole table at the very end of the backward pass, with nothing to overlap it.
    """
    mutated = _last_writes(graph).keys()
    for node in graph.find_nodes(op="call_function", target=_aten.embedding_dense_backward.default):
        gradient, indices, _, padding_index, scale_by_frequency = node.args
        if len(node.users) != 1 or scale_by_frequency or {_base(gradient), _base(indices)} & mutated:
            continue
        (add,) = node.users
        if add.target != _aten.add.Tensor or add.kwargs:
            continue
        other = next((addend for addend in add.all_input_nodes if addend is not node), None)
        other_value = other.meta.get("val") if other else None
        table = node.meta["val"]
        if (
            other_value is None
            or other_value.shape != table.shape
            or {other_value.dtype, table.dtype} != {torch.float32}
        ):
            continue
        origins[add.name] = origins[node.name]
        insert = partial(insert_before, graph, origins, add)
        if padding_index >= 0:
            is_counted = insert(_aten.unsqueeze.default, insert(_aten.ne.Scalar, indices, padding_index), -1)
            gradient = insert(_aten.where.ScalarOther, is_counted, gradient, 0)
        accumulate = True
        add.target = _aten.index_put.default
        add.args = (other, [indices], gradient, accumulate)
        graph.erase_node(node)


def scatter_in_fp32(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """Add up a 16-bit `index_add` or `scatter_add` in fp32. Inductor leaves it to a slow kernel of PyTorch's otherwise.

    That is not worth casting a table that is larger than what is added to it.
    """
    for target, out_of_place in _SCATTERED_SUMS.items():
        for node in graph.find_nodes(op="call_function", target=target):
            table, dim, index, terms = node.args
            value, term_count = table.meta["val"], terms.meta["val"].numel()
            if (
                value.dtype not in DTYPES_16_BIT
                or not 0 < value.numel() <= term_count <= _MAX_MEAN_TERMS * value.numel()
            ):
                continue
            insert = partial(insert_before, graph, origins, node)
            table_fp32, terms_fp32 = (
                insert(_aten._to_copy.default, item, dtype=torch.float32) for item in (table, terms)
            )
            total = insert(out_of_place, table_fp32, dim, index, terms_fp32, **node.kwargs)
            if target == out_of_place:
                node.target, node.args, node.kwargs = _aten._to_copy.default, (total,), {"dtype": value.dtype}
            else:
                node.target, node.args, node.kwargs = _aten.copy_.default, (table, total), {}


def attend_without_copies(graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
    """Remove the `contiguous` calls before attention, whose kernels take any order of batch, heads and positions.

    Attention's results follow its inputs' layout, so the copies that turn them back vanish too.
    """
    mutated = _last_writes(graph)
    copies = [
        node
        for node in graph.find_nodes(op="call_function", target=_aten.clone.default)
        if node.users and all(_is_attention_input(node, user) for user in node.users)
        if node not in mutated and _base(node.args[0]) not in mutated
    ]
    views = GraphAsTape(graph, origins, device).views if copies else {}
    for node in copies:
        source = node.all_input_nodes[0]
        *outer_strides, inner_stride = views[source].strides
        is_aligned = all(number % ALIGNMENT == 0 for number in (*outer_strides, views[source].offset))
        if is_aligned and inner_stride == 1 and all(outer_strides):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _is_attention_input(node: fx.Node, user: fx.Node) -> bool:
    if not isinstance(user.target, Operator) or "scaled_dot_product" not in operator_name(user.target):
        return False
    return {name for name, value in named_arguments(user).items() if value is node} <= {"query", "key", "value"}


def cast_once(graph: fx.Graph) -> None:
    """Merge identical casts. Autocast repeats one for each reader, such as attention's query, key and value layers."""
    mutated = _last_writes(graph)
    outputs = {_base(node) for output in graph.find_nodes(op="output") for node in output.all_input_nodes}
    first_casts: dict[tuple[fx.Node, str], fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=_aten._to_copy.default):
        if _base(node.args[0]) in mutated or node in mutated or node in outputs:
            continue
        first = first_casts.setdefault((node.args[0], repr(node.kwargs)), node)
        if first is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def insert_before(
    graph: fx.Graph, origins: dict[str, Origin], before: fx.Node, target: Operator, *args: Any, **kwargs: Any
) -> fx.Node:
    """Insert a call before a node, with that node's origin."""
    with graph.inserting_before(before):
        node = graph.call_function(target, args, kwargs)
    origins[node.name] = origins[before.name]
    return node


def _last_writes(graph: fx.Graph) -> dict[fx.Node, int]:
    """Return, for each node whose memory is changed in place, the position of the last node that changes it."""
    last_writes = {}
    for position, node in enumerate(graph.nodes):
        if isinstance(node.target, Operator):
            for name in declared_writes(node.target):
                for written in leaves(named_arguments(node).get(name), fx.Node):
                    last_writes[_base(written)] = position
    return last_writes


def named_arguments(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, Operator)
    return {**dict(zip(parameter_names(node.target), node.args, strict=False)), **node.kwargs}


def _base(node: Any) -> Any:
    """Return the node that allocated the memory which this node's value lies in."""
    while isinstance(node, fx.Node) and node.args:
        is_alias = isinstance(node.target, Operator) and (node.target.is_view or declared_writes(node.target))
        if not is_alias and node.target != operator.getitem:
            break
        node = node.args[0]
    return node
