"""Keep Inductor's unrounded values away from the operations that choose among values.

Inductor does not round between the operations that it fuses, and may compute a value again where it is next needed.
A maximum's backward pass would then find no input that equals the result, and divide by that count of zero.

    recorded    x ─ sigmoid ─┬─ amax ─ ··· ─ eq         here    x ─ sigmoid ─ [clone] ─┬─ [amax] ─ ··· ─ eq
                             └───────────────┘                                         └─────────────────┘

The operations in brackets become opaque ops, whose results are always stored.
"""

import torch
from torch import Tensor, fx

from ...device.torch_private import Operator, operator_name, parameter_names
from ...kernels.flow import Flow, Position
from ...tape.selections import SCATTERED_REDUCTIONS, SELECTION_KINDS, selected_from
from ...tape.tape import Origin, leaves
from .graph_as_tape import GraphAsTape
from .graph_rewrites import insert_before

KEEP_UNFUSED = "lanework_keep_unfused"  # The key in a node's `meta` that asks for an opaque op.

_aten = torch.ops.aten
_OUT_OF_PLACE = {
    _aten.scatter_reduce_.two: _aten.scatter_reduce.two,
    _aten.index_reduce_.default: _aten.index_reduce.default,
}
_TIE_TESTS = ("eq", "abs")  # The backward pass of an infinity norm compares absolute values.


def protect_selections(graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
    """Edit and mark the graph as the module's docstring shows, and add the new nodes' origins to `origins`."""
    kinds = {operator_name(node.target) for node in graph.nodes if isinstance(node.target, Operator)}
    if kinds.isdisjoint(SELECTION_KINDS):
        return
    _scatter_out_of_place(graph, origins)
    described = GraphAsTape(graph, origins, device)
    flow = Flow(described.tape)
    for position in flow.positions():
        node = described.nodes[position[0]]
        inputs = leaves([source.meta.get("val") for source in node.all_input_nodes], Tensor)
        if _needs_stored_values(flow, position) and all(value.device.type == device.type for value in inputs):
            node.meta[KEEP_UNFUSED] = True
            _store_compared_inputs(graph, origins, described, flow, position)


def _scatter_out_of_place(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """Turn each scattered maximum or minimum in place into a new tensor and a copy, as an opaque op must return one."""
    for in_place, out_of_place in _OUT_OF_PLACE.items():
        for node in graph.find_nodes(op="call_function", target=in_place):
            if node.args[parameter_names(in_place).index("reduce")] in ("amax", "amin"):
                result = insert_before(graph, origins, node, out_of_place, *node.args, **node.kwargs)
                result.meta["val"] = torch.empty_like(node.meta["val"], memory_format=torch.contiguous_format)
                node.target, node.args, node.kwargs = _aten.copy_.default, (node.args[0], result), {}


def _needs_stored_values(flow: Flow, position: Position) -> bool:
    """Return whether this is a selection, other than a maximum with no gradient such as a softmax subtracts."""
    operation = flow[position]
    if not selected_from(operation) or operation.declared_writes:
        return False
    if operation.kind in SCATTERED_REDUCTIONS:  # Its result may be copied, and Inductor would not fuse it anyway.
        return True
    return any(
        not result.dtype.is_floating_point
        or flow.outlives_step(result)
        or any(flow[user].origin.phase == "backward" for user in flow.users(result))
        for result in filter(None, operation.results)
    )


def _store_compared_inputs(
    graph: fx.Graph, origins: dict[str, Origin], described: GraphAsTape, flow: Flow, position: Position
) -> None:
    """Make a selection and its backward pass read one copy of each input that the backward pass compares."""
    selection = described.nodes[position[0]]
    for source in selection.all_input_nodes:
        view = described.views.get(source)
        if view not in selected_from(flow[position]) or flow.is_persistent(view):
            continue
        tests = [
            described.nodes[reader[0]]
            for reader in flow.readers(view, position)
            if flow.kind(reader) in _TIE_TESTS and flow[reader].origin.phase == "backward"
        ]
        uses = [(test, node) for test in tests for node in test.all_input_nodes if described.views.get(node) == view]
        if uses:
            copy = insert_before(graph, origins, selection, _aten.clone.default, source)
            copy.meta.update({"val": torch.empty_like(source.meta["val"]), KEEP_UNFUSED: True})
            for reader, node in ((selection, source), *uses):
                reader.replace_input_with(node, copy)
