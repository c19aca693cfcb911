"""Apply the kernel rules to an FX graph: describe it as a tape, let the rules edit that, and copy their edits back."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, fx

from ...kernels import registry
from ...kernels.channelwise.concatenation import can_be_written_in_place
from ...kernels.flow import Flow, Position
from ...kernels.layouts import are_channel_rows, is_upcast
from ...kernels.optimizers.casts import is_weight_cast, stacked_weight_casts
from ...kernels.rule import apply_rules
from ...tape.tape import Operation, Origin, View, leaves
from .graph_as_tape import GraphAsTape
from .graph_editor import GraphEditor
from .selections import KEEP_UNFUSED

_MAX_ROTARY_TABLE_ELEMENTS = 2**20
_MAX_STEPS_TO_BROADCAST = 4  # A table may first be scaled, cast and repeated.


def use_own_kernels(graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
    """Put Lanework's kernels into the graph, and add the new nodes' origins to `origins`."""
    described = GraphAsTape(graph, origins, device)
    flow = Flow(described.tape)
    apply_rules(registry.BEFORE_INDUCTOR, flow, correct_bugs=True)
    for position in _to_hide_from_inductor(flow):
        described.nodes[position[0]].meta[KEEP_UNFUSED] = True
    _copy_edits(graph, origins, described, flow)


def hide_marked_nodes(graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
    """Make opaque ops of the nodes that must stay unfused. `use_own_kernels` does that too."""
    if any(node.meta.get(KEEP_UNFUSED) for node in graph.nodes):
        described = GraphAsTape(graph, origins, device)
        _copy_edits(graph, origins, described, Flow(described.tape))


def _copy_edits(graph: fx.Graph, origins: dict[str, Origin], described: GraphAsTape, flow: Flow) -> None:
    """Edit the graph as `flow` was edited, and make opaque ops of the marked nodes."""
    unchanged: set[int] = set()
    replacements: dict[int, list[Operation]] = defaultdict(list)
    for position in flow.positions():
        index = position[0]
        node = described.nodes[index]
        must_hide = node.meta.get(KEEP_UNFUSED) and _is_on_device(node, flow.device)
        if flow[position] is described.tape.operations[index] and not must_hide:
            unchanged.add(index)
        else:
            replacements[index].append(flow[position])
    edits = {node: replacements[index] for index, node in enumerate(described.nodes) if index not in unchanged}
    GraphEditor(graph, described.views, origins, flow.device).apply(edits)


def _to_hide_from_inductor(flow: Flow) -> Iterator[Position]:
    """Yield the operations that Inductor must not fuse, mostly so that a later rule still finds them on the tape."""
    hidden_cats: set[View] = set()
    for position in flow.positions():
        operation = flow[position]
        if (
            is_weight_cast(flow, operation)
            or stacked_weight_casts(flow, position)
            or _is_cast_for_update(flow, position)
        ):
            yield position
        elif flow.kind(position) in ("sin", "cos") and _is_rotary_table(flow, position):
            yield position  # Inductor would recompute a table of rotary positions for each head of each layer.
        elif _joins_channel_rows(operation) and any(
            view in hidden_cats or can_be_written_in_place(flow, view, position) for view in operation.args[0]
        ):
            hidden_cats.add(flow.result(position))
            yield position


def _is_rotary_table(flow: Flow, position: Position) -> bool:
    """Return whether the operation's result is small, and is broadcast. That of a sine activation is not."""
    table = flow.result(position)
    if table.count > _MAX_ROTARY_TABLE_ELEMENTS or not table.laid_out_like(flow[position].args[0]):
        return False
    return _is_broadcast(flow, position, _MAX_STEPS_TO_BROADCAST)


def _is_broadcast(flow: Flow, position: Position, max_steps: int) -> bool:
    """Return whether elementwise operations take this operation's result into a larger tensor."""
    table = flow.result(position)
    for reader in flow.readers(table, position) if max_steps else ():
        is_elementwise = torch.Tag.pointwise in flow[reader].tags or flow.kind(reader) in ("_to_copy", "cat")
        if is_elementwise and (flow.result(reader).count > table.count or _is_broadcast(flow, reader, max_steps - 1)):
            return True
    return False


def _joins_channel_rows(operation: Operation) -> bool:
    """Return whether this is a concatenation that the rule can replace. Any other would stay PyTorch's kernel."""
    if operation.operator != torch.ops.aten.cat.default or not (result := operation.results[0]):
        return False
    are_rows = all(are_channel_rows(view) and view.dtype == result.dtype for view in (*operation.args[0], result))
    return are_rows and operation.argument("dim") % len(result.sizes) == 1


def _is_cast_for_update(flow: Flow, position: Position) -> bool:
    """Return whether the operation casts a stored 16-bit gradient to fp32, which the update kernels can do instead."""
    if not is_upcast(flow[position]):
        return False
    gradient = flow.result(position)
    # A bias gradient that Inductor sums is not stored in 16 bits, because Inductor fuses the cast into the sum.
    source = flow[position].args[0]
    writer = flow.last_writer(source, position)
    is_fused = len(gradient.sizes) == 1 and flow.fills_buffer(source) and (writer is None or flow.kind(writer))
    return not is_fused and flow.outlives_step(gradient) and flow.users(gradient) == [position]


def _is_on_device(node: fx.Node, device: torch.device) -> bool:
    return all(value.device.type == device.type for value in leaves(node.meta.get("val"), Tensor))
