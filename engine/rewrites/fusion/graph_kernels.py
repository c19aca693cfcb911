"""The kernel rules on an FX graph: describe it as a tape, let the rules edit that, and carry their edits back."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ...device.torch_private import Operator, StorageWeakRef, declared_writes, parameter_names
from ...kernels import registry
from ...kernels.channels import is_slice_of
from ...kernels.concatenation import can_be_written_in_place
from ...kernels.flow import Flow, Position
from ...kernels.rule import apply_rules
from ...kernels.updates import is_plain_cast
from ...runs.run import TOP_LEVEL
from ...tape.tape import Key, Operation, Origin, Tape, View, flatten_results, leaves, map_leaves
from .withheld import withhold

_NOWHERE = Origin(TOP_LEVEL, "forward")
_SMALL_TABLE = 2**20


def use_own_kernels(graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
    """`origins` gets those of the new nodes."""
    description = _Description(graph, origins, device)
    flow = Flow(description.tape)
    apply_rules(registry.BESIDE_INDUCTOR, flow, correct_faults=True)
    on_host = {at for at, node in enumerate(description.operation_nodes) if not _is_on(node, device)}
    later = {at for at in _kept_from_inductor(flow) if at[0] not in on_host}
    kept: set[int] = set()
    new: dict[int, list[Operation]] = defaultdict(list)
    for at in flow.positions():
        if flow[at] is description.tape.operations[at[0]] and at not in later:
            kept.add(at[0])
        else:
            new[at[0]].append(flow[at])
    edits = {node: new[index] for index, node in enumerate(description.operation_nodes) if index not in kept}
    _Editor(graph, description.views, origins, device).apply(edits)


def _kept_from_inductor(flow: Flow) -> Iterator[Position]:
    """What Inductor must leave as it is, such as casts that the update takes in, or a concatenation with no copy."""
    joined: set[View | None] = set()
    for at in flow.positions():
        operation = flow[at]
        if is_plain_cast(operation, narrowing=True) and flow.is_persistent(operation.args[0]):
            yield at
        elif is_plain_cast(operation, narrowing=False) and (gradient := operation.results[0]):
            maker = flow.last_writer(operation.args[0], at)  # If it is Inductor's sum for a bias, it fuses the cast.
            stored = len(gradient.sizes) > 1 or (maker and flow.kind(maker) is None)
            if stored and flow.outlives_step(gradient) and flow.users(gradient) == [at]:
                yield at
        elif flow.kind(at) in ("sin", "cos") and operation.args[0].count <= _SMALL_TABLE:
            yield at  # A table of rotary positions, which Inductor would work out anew for each head of each layer.
        elif operation.operator == torch.ops.aten.cat.default and any(
            piece in joined or can_be_written_in_place(flow, piece, at) for piece in operation.args[0]
        ):
            joined.add(operation.results[0])
            yield at


class _Description:
    """The graph as a tape. It runs on tensors with no data, to learn which nodes are views of which."""

    def __init__(self, graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
        self._values: dict[fx.Node, Any] = {}
        self._buffers: dict[StorageWeakRef, int] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        self.views: dict[fx.Node, View] = {}
        self.operation_nodes: list[fx.Node] = []
        operations, persistent, outputs = [], dict[int, torch.UntypedStorage](), {}
        for node in graph.nodes:
            known = len(self._storages)
            value = self._values[node] = self._value(node)
            results = tuple(None if one is None else self._view(one) for one in flatten_results(value))
            allocates = tuple(range(known, len(self._storages)))
            if isinstance(value, Tensor):
                self.views[node] = self._view(value)
            if node.op == "output":
                outputs = {Key("result", one.name): self.views[one] for one in node.all_input_nodes}
            elif node.op != "call_function":
                persistent |= {buffer: self._storages[buffer] for buffer in allocates}
            elif isinstance(node.target, Operator) and not _is_view(node):
                args, kwargs = self._described(node.args), {k: self._described(v) for k, v in node.kwargs.items()}
                operations.append(
                    Operation(node.target, args, kwargs, results, allocates, origins.get(node.name, _NOWHERE))
                )
                self.operation_nodes.append(node)
        sizes = {buffer: storage.nbytes() for buffer, storage in self._storages.items()}
        self.tape = Tape(device, tuple(operations), sizes, persistent, {}, outputs)

    def _value(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.target == operator.getitem:
            return args[0][args[1]]  # type: ignore[index]
        value = node.meta.get("val")
        if isinstance(node.target, Operator) and (_is_view(node) or _reshapes_in_place(node)):
            return node.target(args[0].detach(), *args[1:], **kwargs)  # type: ignore[union-attr]
        if isinstance(node.target, Operator) and isinstance(value, Tensor) and (writes := declared_writes(node.target)):
            named = dict(zip(parameter_names(node.target), args, strict=False)) | kwargs
            if written := writes & {"self", "out"}:
                return named[min(written)]
        return map_leaves(
            value, Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
        )

    def _view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(StorageWeakRef(storage), len(self._buffers))
        self._storages[buffer] = storage
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _described(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return (tuple if isinstance(argument, tuple) else list)(map(self._described, argument))
        return self.views.get(argument) if isinstance(argument, fx.Node) else argument


def _is_on(node: fx.Node, device: torch.device) -> bool:
    return all(value.device.type == device.type for value in leaves(node.meta.get("val"), Tensor))


def _is_view(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and node.target.is_view and not declared_writes(node.target)


def _reshapes_in_place(node: fx.Node) -> bool:
    """Such as `t_`. It counts as an operation, since it must run just once."""
    return isinstance(node.target, Operator) and torch.Tag.inplace_view in node.target.tags


class _Editor:
    def __init__(
        self, graph: fx.Graph, views: dict[fx.Node, View], origins: dict[str, Origin], device: torch.device
    ) -> None:
        self._graph, self._views, self._origins, self._device = graph, views, origins, device
        self._old = {view: node for node, view in reversed(views.items())}  # The first node of each view.
        self._made: dict[View, fx.Node] = {}
        self._gone: dict[fx.Node, None] = {}

    def apply(self, edits: dict[fx.Node, list[Operation]]) -> None:
        """Each of these nodes gives way to its operations. A view of what is gone is taken again where it is used."""
        for node in list(self._graph.nodes):
            orphan = (_is_view(node) or node.target == operator.getitem) and node.args[0] in self._gone
            with self._graph.inserting_before(node):
                for operation in edits.get(node, ()):
                    self._insert(operation)
                if orphan or node in edits:
                    self._gone[node] = None
                elif any(one in self._gone for one in node.all_input_nodes):
                    node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), self._current)
                    if _reshapes_in_place(node):  # Views that are taken again must find the shape as it was.
                        node.update_arg(0, self._graph.call_function(torch.ops.aten.alias.default, node.args[:1]))
        for node in reversed(self._gone):
            self._graph.erase_node(node)

    def _current(self, node: fx.Node) -> fx.Node:
        if node not in self._gone:
            return node
        return self._made.get(self._views.get(node)) or self._graph.node_copy(node, self._current)  # type: ignore[arg-type]

    def _node_of(self, view: View) -> fx.Node:
        if view in self._made or view in self._old:
            return self._made.get(view) or self._current(self._old[view])
        whole = next(one for one in self._old if one.buffer == view.buffer and is_slice_of(view, one))
        start = view.offset - whole.offset
        return self._graph.call_function(
            torch.ops.aten.slice.Tensor, (self._node_of(whole), 1, start, start + view.sizes[1])
        )

    def _insert(self, operation: Operation) -> None:
        results = [view for view in operation.results if view]
        if isinstance(operation.operator, Operator) and operation.operator.namespace == "lanework":
            node = self._graph.call_function(operation.operator, map_leaves(operation.args, View, self._node_of))
            several = len(results) > 1
        else:
            name, call = withhold(operation, self._device)
            lists = [list(map(self._node_of, views)) for views in (call.read, *filter(None, [call.changed]))]
            node, several = self._graph.call_function(call.operator, (name, *lists)), True
        self._origins[node.name] = operation.origin
        for index, view in enumerate(results):
            self._made[view] = self._graph.call_function(operator.getitem, (node, index)) if several else node
            if view in self._old:
                self._made[view].meta["val"] = self._old[view].meta.get("val")
