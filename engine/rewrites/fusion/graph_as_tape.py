"""Describe an FX graph as a tape, for the kernel rules to match."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ...device.torch_private import Operator, StorageWeakRef, declared_writes, parameter_names
from ...runs.run import TOP_LEVEL
from ...tape.tape import Key, Operation, Origin, Tape, View, flatten_results, map_leaves

_UNKNOWN_ORIGIN = Origin(TOP_LEVEL, "forward")


class GraphAsTape:
    """A graph's tape. It is found by running the graph's view operators on meta tensors, to learn what aliases what."""

    def __init__(self, graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
        self.views: dict[fx.Node, View] = {}  # For each node whose value is a tensor.
        self.nodes: list[fx.Node] = []  # For each operation of the tape.
        self._values: dict[fx.Node, Any] = {}
        self._buffers: dict[StorageWeakRef, int] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

        operations = []
        persistent: dict[int, torch.UntypedStorage] = {}
        outputs: dict[Key, View] = {}
        for node in graph.nodes:
            first_new_buffer = len(self._storages)
            value = self._meta_value(node)
            self._values[node] = value
            results = tuple(None if tensor is None else self._view(tensor) for tensor in flatten_results(value))
            allocates = tuple(range(first_new_buffer, len(self._storages)))
            if isinstance(value, Tensor):
                self.views[node] = self._view(value)
            if node.op == "output":
                outputs = {Key("result", output.name): self.views[output] for output in node.all_input_nodes}
            elif node.op != "call_function":
                persistent |= {buffer: self._storages[buffer] for buffer in allocates}
            elif isinstance(node.target, Operator) and not is_view(node):
                args = self._with_views(node.args)
                kwargs = {name: self._with_views(argument) for name, argument in node.kwargs.items()}
                origin = origins.get(node.name, _UNKNOWN_ORIGIN)
                operations.append(Operation(node.target, args, kwargs, results, allocates, origin))
                self.nodes.append(node)
        buffer_bytes = {buffer: storage.nbytes() for buffer, storage in self._storages.items()}
        self.tape = Tape(device, tuple(operations), buffer_bytes, persistent, constants={}, outputs=outputs)

    def _meta_value(self, node: fx.Node) -> Any:
        """Return the node's value as meta tensors, which share a storage wherever the real ones would."""
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.target == operator.getitem:
            return args[0][args[1]]  # type: ignore[index]
        value = node.meta.get("val")
        if isinstance(node.target, Operator):
            # The conjugate of a Python number is a view of no tensor.
            if (is_view(node) or is_inplace_view(node)) and isinstance(args[0], Tensor):
                return node.target(args[0].detach(), *args[1:], **kwargs)
            written = declared_writes(node.target) & {"self", "out"}
            if written and isinstance(value, Tensor):
                named = dict(zip(parameter_names(node.target), args, strict=False)) | kwargs
                return named["out" if "out" in written else "self"]
        return map_leaves(value, Tensor, _empty_meta_like)

    def _view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(StorageWeakRef(storage), len(self._buffers))
        self._storages[buffer] = storage
        return View.of(tensor, buffer)

    def _with_views(self, argument: Any) -> Any:
        """Return the argument with views in place of nodes, and plain lists in place of FX's immutable ones."""
        if isinstance(argument, tuple):
            return tuple(map(self._with_views, argument))
        if isinstance(argument, list):
            return list(map(self._with_views, argument))
        return self.views.get(argument) if isinstance(argument, fx.Node) else argument


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and node.target.is_view and not declared_writes(node.target)


def is_inplace_view(node: fx.Node) -> bool:
    """Return whether the node changes a tensor's shape in place, as `t_` does. That must run exactly once."""
    return isinstance(node.target, Operator) and torch.Tag.inplace_view in node.target.tags


def _empty_meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
