"""Replace nodes of an FX graph with operations of a tape."""

import operator

import torch
from torch import fx

from ...device.torch_private import Operator, declared_writes
from ...kernels.layouts import is_channel_slice
from ...tape.tape import Operation, Origin, View, map_leaves
from .graph_as_tape import is_inplace_view, is_view
from .opaque_ops import make_opaque


class GraphEditor:
    """Edits a graph whose nodes have these views, and adds each new node's origin to `origins`."""

    def __init__(
        self, graph: fx.Graph, views: dict[fx.Node, View], origins: dict[str, Origin], device: torch.device
    ) -> None:
        self._graph = graph
        self._views = views
        self._origins = origins
        self._device = device
        self._old_nodes = {view: node for node, view in reversed(views.items())}  # The first node of each view.
        self._new_nodes: dict[View, fx.Node] = {}
        self._removed: dict[fx.Node, None] = {}  # An ordered set.

    def apply(self, edits: dict[fx.Node, list[Operation]]) -> None:
        """Replace each of these nodes with its operations. A view of a removed node is taken again where it is used."""
        for node in list(self._graph.nodes):
            is_alias = is_view(node) or node.target == operator.getitem
            with self._graph.inserting_before(node):
                for operation in edits.get(node, ()):
                    self._insert(operation)
                if node in edits or (is_alias and node.args[0] in self._removed):
                    self._removed[node] = None
                elif any(source in self._removed for source in node.all_input_nodes):
                    node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), self._current)
                    if is_inplace_view(node):  # Views that are taken again later must find the original shape.
                        node.update_arg(0, self._graph.call_function(torch.ops.aten.alias.default, node.args[:1]))
        for node in reversed(self._removed):
            self._graph.erase_node(node)

    def _current(self, node: fx.Node) -> fx.Node:
        """Return the node that now has this node's value."""
        if node not in self._removed:
            return node
        if node in self._views and self._views[node] in self._new_nodes:
            return self._new_nodes[self._views[node]]
        if isinstance(node.target, Operator) and "self" in declared_writes(node.target):
            return self._current(node.all_input_nodes[0])  # A kernel has made this change already.
        return self._graph.node_copy(node, self._current)

    def _node_of(self, view: View) -> fx.Node:
        """Return a node whose value is this view. One that no node had is a channel slice, which a rule took."""
        if view in self._new_nodes:
            return self._new_nodes[view]
        if view in self._old_nodes:
            return self._current(self._old_nodes[view])
        whole = next(old for old in self._old_nodes if old.buffer == view.buffer and is_channel_slice(view, old))
        start = view.offset - whole.offset
        args = (self._node_of(whole), 1, start, start + view.sizes[1])
        return self._graph.call_function(torch.ops.aten.slice.Tensor, args)

    def _insert(self, operation: Operation) -> None:
        """Add a node for the operation: its own custom operator if it has one, and an opaque op otherwise."""
        results = [view for view in operation.results if view]
        if isinstance(operation.operator, Operator) and operation.operator.namespace == "lanework":
            node = self._graph.call_function(operation.operator, map_leaves(operation.args, View, self._node_of))
            returns_several = len(results) > 1
        else:
            name, call = make_opaque(operation, self._device)
            tensor_lists = [[self._node_of(view) for view in call.read]]
            if call.mutated:
                tensor_lists.append([self._node_of(view) for view in call.mutated])
            node = self._graph.call_function(call.operator, (name, *tensor_lists))
            returns_several = True
        self._origins[node.name] = operation.origin
        for index, view in enumerate(results):
            result = self._graph.call_function(operator.getitem, (node, index)) if returns_several else node
            self._new_nodes[view] = result
            if view in self._old_nodes:
                result.meta["val"] = self._old_nodes[view].meta.get("val")
