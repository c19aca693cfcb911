"""The autograd graph that one call of a module builds, and the single node that stands in for it.

Autograd adds up a tensor's gradients in the order in which they arrive, and another order rounds differently. So the
node does not sum the gradients of an argument or a parameter that the module uses twice. It has one edge for each use,
and returns those gradients in eager's order:

    eager      x ◀─ q, k, v, and a residual outside      ((residual + v) + k) + q
    one node   x ◀─ three edges, and the residual        the same
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from ...device.patches import intercept
from ...device.torch_private import (
    allowing_reentrant_checkpoints,
    autograd_number_of,
    backward_has_inputs,
    needed_edges,
    without_gradient_hooks,
)
from ...errors import GraphBreak

Gradients = Sequence[Tensor | None]
OutputUses = tuple[tuple[int, tuple[int, ...]], ...]  # An output's index, and another's for each use that it makes.

_NESTED_BACKWARD = "its backward pass starts another, whose gradients a replay would add up in another order"


class BackwardPass(Protocol):
    def backward(self, output_gradients: Gradients) -> Gradients:
        """Return a gradient, or None, for each edge."""


class _ModuleCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward_pass: BackwardPass, outputs: list[Tensor], *edges: Tensor) -> tuple[Tensor, ...]:
        ctx.backward_pass = backward_pass
        ctx.edge_count = len(edges)
        ctx.set_materialize_grads(False)
        # Two outputs may be one tensor, as copies of `y` and `y.detach()` are. Each needs a history of its own.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in output_gradients):
            return (None,) * (2 + ctx.edge_count)
        return None, None, *ctx.backward_pass.backward(output_gradients)


def behind_one_node(outputs: list[Tensor], edges: Sequence[Tensor], backward_pass: BackwardPass) -> Sequence[Tensor]:
    """Return the outputs with one node as their history, which leads to the tensors in `edges`."""
    # `Function.apply` would first look through all the edges in Python, for functorch, under which nothing is replayed.
    attached: Sequence[Tensor] = super(torch.autograd.Function, _ModuleCall).apply(backward_pass, outputs, *edges)
    return attached


def needed_sources(edges: Sequence[int]) -> set[int] | None:
    """Of the sources of the running node's last edges, return those that the backward pass needs, or None for all."""
    if not backward_has_inputs():
        return None
    return {source for source, is_needed in zip(edges[::-1], needed_edges()[::-1], strict=False) if is_needed}


def is_cast(node: Node) -> bool:
    return node.name() == "ToCopyBackward0"


class InnerGraph:
    """The nodes between a call's outputs and its *sources*, which are its arguments and its parameters."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        sources: Sequence[Tensor],
        first_number: int,
        *,
        cast_weights: Sequence[Tensor] = (),
        sums_uses: bool = False,
    ) -> None:
        """The call's nodes have numbers from `first_number` on. With `sums_uses`, each source has only one edge.

        All casts of each of the `cast_weights` count as one further source.
        """
        self.edges: list[int] = []  # The index of each edge's source.
        self.other_leaves: list[Tensor] = []  # Leaves that are no sources, such as those that the call made.
        self.earlier_nodes: list[Node] = []  # Those from before the call that it leads to, other than sources.
        self.graph_breaks: list[GraphBreak] = []  # Those that a backward pass has shown.
        self.arrival_order: list[int] = []  # Each gradient's source, in the order that the latest pass computed them.
        self._roots = list(map(get_gradient_edge, outputs))
        self.output_count = len(outputs)
        self._first_number = first_number
        self._sums_uses = sums_uses
        self._parameters = [source for source in sources if source.is_leaf]
        self._source_edges = {
            index: get_gradient_edge(source) for index, source in enumerate(sources) if source.requires_grad
        }
        self._source_of = {(edge.node, edge.output_nr): index for index, edge in self._source_edges.items()}
        self._cast_of = {get_gradient_edge(item).node: index for index, item in enumerate(cast_weights, len(sources))}
        self._casts: dict[GradientEdge, int] = {}  # With their sources.
        self._leaf_sources = [index for index in self._source_edges if sources[index].is_leaf]
        self._find_edges()

    def cut_at_outputs(self) -> "InnerGraph":
        """Return a copy in which an output is a source for the nodes that use it. Output `i` is source `-1 - i`."""
        cut = copy.copy(self)
        outputs = {-1 - index: root for index, root in enumerate(self._roots)}
        cut._source_edges = self._source_edges | outputs
        cut._source_of = self._source_of | {(root.node, root.output_nr): source for source, root in outputs.items()}
        cut.other_leaves, cut.earlier_nodes = [], []
        cut._find_edges()
        return cut

    def has_separate_outputs(self) -> bool:
        """Return whether two outputs share no node, so that each may have a backward pass of its own."""
        if self.output_count < 2:
            return False
        histories = [set(self._walk([root], {}, [])) for root in self._roots]
        return any(first.isdisjoint(second) for first, second in combinations(histories, 2))

    def output_uses(self) -> OutputUses:
        """Return the outputs that are computed from others, the earliest first."""
        if not self.feeding_outputs():
            return ()
        cut = self.cut_at_outputs()
        order = sorted(range(self.output_count), key=lambda index: autograd_number_of(self._roots[index].node))
        used = ((index, tuple(-1 - source for source in cut._uses_by([index]) if source < 0)) for index in order)
        return tuple((index, others) for index, others in used if others)

    def _find_edges(self) -> None:
        self._uses: dict[Node, list[tuple[int, int]]] = {}  # The numbers of a node's edges, with their sources.
        self.nodes = self._walk(self._roots, self._uses, self.other_leaves)
        used = [source for uses in self._uses.values() for _, source in uses]
        self.edges = sorted(set(used) if self._sums_uses else used)
        self.certain_edge_count = len(self.edges)
        # What a reentrant checkpoint uses shows only in the backward pass, so each parameter gets an edge for that.
        if any(isinstance(node, BackwardCFunction) and "Checkpoint" in node.name() for node in self.nodes):
            self.edges += self._leaf_sources

    def sources_of(self, outputs: Iterable[int]) -> set[int]:
        """Return the sources that the outputs with these indices depend on."""
        return set(self._uses_by(outputs))

    def _uses_by(self, outputs: Iterable[int]) -> list[int]:
        uses: dict[Node, list[tuple[int, int]]] = {}
        self._walk([self._roots[index] for index in outputs], uses, [])
        return [source for node_uses in uses.values() for _, source in node_uses]

    def feeding_outputs(self) -> list[int]:
        """Return the indices of the outputs from which another output is computed."""
        if len(self._roots) < 2:
            return []
        inner_edges = {edge for node in self.nodes for edge in node.next_functions}
        return [index for index, root in enumerate(self._roots) if (root.node, root.output_nr) in inner_edges]

    def differentiate(
        self, output_gradients: Gradients, *, retain_graph: bool, needed: Container[int] | None = None
    ) -> list[Tensor | None]:
        """Run the backward pass, and return the gradient along each edge. No `.grad` and no hook of a source is used.

        In gradient mode, the gradients are differentiable themselves. If only some sources are `needed`, only the nodes
        that lead to those run.
        """
        gradients: list[Tensor | None] = [None] * len(self.edges)
        self.arrival_order = []
        positions: dict[int, deque[int]] = defaultdict(deque)
        for position, source in enumerate(self.edges[: self.certain_edge_count]):
            positions[source].append(position)
        nested_positions = {self.edges[n]: n for n in range(self.certain_edge_count, len(self.edges))}

        def add(position: int, gradient: Tensor) -> None:
            earlier = gradients[position]
            gradients[position] = gradient if earlier is None else earlier + gradient

        def collect(source: int, gradient: Tensor) -> None:
            self.arrival_order.append(source)
            add(positions[source][0] if self._sums_uses else positions[source].popleft(), gradient)

        def run_nested(backward: Callable[..., None], tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
            if not nested_positions or options:
                self.graph_breaks.append(GraphBreak(_NESTED_BACKWARD))
                backward(tensors, grad_tensors, **options)
                return
            sums: dict[int, Tensor] = {}
            self._run_nested(tensors, grad_tensors, sums)
            for source, gradient in sums.items():
                is_shared = source in positions or gradients[nested_positions[source]] is not None
                if is_shared and not self._sums_uses:
                    self.graph_breaks.append(GraphBreak(_NESTED_BACKWARD))
                self.arrival_order.append(source)
                add(nested_positions[source], gradient)

        def intercepted(backward: Callable[..., None], tensors: Any, *args: Any, **options: Any) -> None:
            options |= zip(("grad_tensors", "retain_graph", "create_graph"), args, strict=False)
            run_nested(backward, tensors, **options)

        pairs = [(root, given) for root, given in zip(self._roots, output_gradients, strict=True) if given is not None]
        with (
            torch.autograd.set_multithreading_enabled(False),
            without_gradient_hooks(self._parameters),
            allowing_reentrant_checkpoints(),
            intercept(torch.autograd, "backward", intercepted),
        ):
            roots, given = zip(*pairs, strict=True)
            leaves = self.other_leaves if needed is None else []
            self._run(roots, given, self._uses, leaves, collect, retain_graph=retain_graph, needed=needed)
        return gradients

    def _run_nested(self, tensors: Any, given: Any, sums: dict[int, Tensor]) -> None:
        """Stand in for a checkpoint's `backward()`. The sources' gradients go into `sums`, and not into `.grad`."""

        def collect(source: int, gradient: Tensor) -> None:
            sums[source] = sums[source] + gradient if source in sums else gradient

        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        uses: dict[Node, list[tuple[int, int]]] = {}
        leaves: list[Tensor] = []
        self._walk(list(map(get_gradient_edge, roots)), uses, leaves, is_nested=True)
        gradients = self._run(roots, given, uses, leaves, collect, retain_graph=False)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient

    def _run(
        self,
        roots: Sequence[Any],
        given: Any,
        uses: dict[Node, list[tuple[int, int]]],
        leaves: list[Tensor],
        collect: Callable[[int, Tensor], None],
        *,
        retain_graph: bool,
        needed: Container[int] | None = None,
    ) -> Gradients:
        """Differentiate, pass each source's gradients to `collect`, and return those of `leaves`."""

        def take(node_uses: list[tuple[int, int]], computed: Gradients, _: Gradients) -> tuple[Tensor | None, ...]:
            remaining = list(computed)
            for number, source in node_uses:
                if (gradient := remaining[number]) is not None:
                    collect(source, gradient)
                    remaining[number] = None
            return tuple(remaining)

        used = dict.fromkeys(source for node_uses in uses.values() for _, source in node_uses)
        targets = {self._source_edges[source]: source for source in used if source in self._source_edges} | self._casts
        inputs = list(map(get_gradient_edge, leaves))
        inputs += [edge for edge, source in targets.items() if needed is None or source in needed]
        if not inputs:
            return ()
        create_graph = torch.is_grad_enabled()
        with ExitStack() as stack:
            for node, node_uses in uses.items():
                stack.enter_context(node.register_hook(partial(take, node_uses)))
            gradients = torch.autograd.grad(
                roots, inputs, given, retain_graph or create_graph, create_graph, allow_unused=True
            )
        return gradients[: len(leaves)]

    def _walk(
        self,
        roots: Sequence[GradientEdge],
        uses: dict[Node, list[tuple[int, int]]],
        leaves: list[Tensor],
        *,
        is_nested: bool = False,
    ) -> list[Node]:
        """Return the nodes below the roots, and fill `uses` and `leaves`."""
        nodes = []
        seen: set[Node] = set()
        waiting = [root.node for root in roots]
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable") and not isinstance(node, BackwardCFunction):
                leaves.append(node.variable)
            elif not is_nested and autograd_number_of(node) < self._first_number:
                self.earlier_nodes.append(node)
            else:
                nodes.append(node)
                waiting += self._follow(node, uses)
        return nodes

    def _follow(self, node: Node, uses: dict[Node, list[tuple[int, int]]]) -> Iterator[Node]:
        for number, (target, output_number) in enumerate(node.next_functions):
            if target is None:
                continue
            source = self._source_of.get((target, output_number))
            if source is None and self._cast_of and is_cast(target):
                source = self._cast_of.get(target.next_functions[0][0])  # type: ignore[arg-type]
                if source is not None:
                    self._casts[GradientEdge(target, 0)] = source
            if source is None:
                yield target
            else:
                uses.setdefault(node, []).append((number, source))
