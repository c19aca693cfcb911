"""Watches one real forward pass, and describes what it returned, what it stored and what it is differentiable by."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from ...device.torch_private import cached_cast_of, next_autograd_number, storage_identity, tensor_hooks, tensor_version
from ...errors import GraphBreak
from ...tape.tape import Key, Tensors, View
from ..arguments import Arguments
from ..guards.guard_set import Guard
from ..results import as_pytree, objects_in
from ..side_effects import SideEffects, SideEffectTracker
from ..specialization import Specialization
from ..state_tensors import has_plain_memory
from .autocast_region import AutocastRegion
from .autograd_graph import InnerGraph
from .linked_outputs import views_among
from .module_arguments import PACKED_SEQUENCES

_MAX_PADDING_BYTES = 2**26
_SHARED_AND_DIRECT = (
    "other code in its autocast region shares the cast of a weight that it also uses in another way. "
    "Give each call a region of its own"
)


@dataclass(frozen=True)
class ForwardOutcome:
    side_effects: SideEffects
    made: Tensors  # The tensors in the side effects.
    differentiable: tuple[Key, ...]  # Those of them that have a history. They are the outputs of `graph`.
    graph: InnerGraph
    graph_breaks: list[GraphBreak]  # With any of these, one autograd node cannot stand in for the graph.


class WatchedForward:
    """Make one just before the call, and `finish` it right after."""

    def __init__(self, specialization: Specialization, passed: Arguments, original: Arguments) -> None:
        """`passed` is what the call gets: the `original` arguments, or copies of them."""
        self._specialization = specialization
        self._passed = passed
        self._state = [tensor for tensor, _ in specialization.guards.tensors]
        self._tracker = _ModuleEffectTracker(passed, original, self._state)
        self._arguments_before = self._describe_arguments()
        self._first_number = next_autograd_number()

    def finish(self, result: Any, advanced_iterators: Iterable[Guard] | None) -> ForwardOutcome:
        """Without `advanced_iterators`, the call is known to change no Python state."""
        specialization = self._specialization
        graph_breaks = [] if advanced_iterators is None else specialization.review_changes(advanced_iterators)
        result = as_pytree(result, self._existing_objects(), self._passed.containers)
        side_effects, made = self._tracker.finish(result, specialization.stored)
        differentiable = tuple(key for key, tensor in made.items() if tensor.requires_grad)
        graph = InnerGraph(
            [made[key] for key in differentiable],
            sources_of(specialization, self._passed.tensors),
            self._first_number,
            cast_weights=specialization.shared_casts,
            sums_uses=not specialization.step.exact_updates,
        )
        causes = dict.fromkeys(self._causes(made.values(), graph))
        graph_breaks += [*self._tracker.graph_breaks, *map(GraphBreak, causes)]
        return ForwardOutcome(side_effects, made, differentiable, graph, graph_breaks)

    def find_shared_casts(self, result: Any, region: AutocastRegion) -> list[GraphBreak]:
        """After a call with autocast's cache on, and before `finish`, note which weights it used through that."""
        specialization = self._specialization
        weights = [
            item for item in specialization.parameters.values() if item.requires_grad and item.dtype == torch.float32
        ]
        outputs = [value for value in objects_in(result) if isinstance(value, Tensor) and value.grad_fn]
        # The arguments count as sources, so that the walk stops there.
        sources = [*weights, *map(cached_cast_of, weights), *self._passed.tensors]
        used = set(InnerGraph(outputs, sources, self._first_number).edges)
        shared = [index for index in range(len(weights)) if index + len(weights) in used]
        specialization.shared_casts = [weights[index] for index in shared]
        region.casts_of(specialization.shared_casts)
        return [] if used.isdisjoint(shared) else [GraphBreak(_SHARED_AND_DIRECT)]

    def _existing_objects(self) -> set[int]:
        """Return the ids of the objects that the call could reach without making them."""
        guards = self._specialization.guards
        values = (guard.value for guard in (*guards.entries, *guards.lookups))
        return set(map(id, (*values, *(instance for instance, _ in guards.classes), *self._state)))

    def _describe_arguments(self) -> list[tuple[object, ...]]:
        return [
            (tensor_version(tensor), tensor.requires_grad, tensor.retains_grad, tensor_hooks(tensor))
            for tensor in self._passed.tensors
        ]

    def _causes(self, made: Collection[Tensor], graph: InnerGraph) -> Iterator[str]:
        device = self._specialization.device
        if pack_padded_sequence.__code__ in self._specialization.tracer.scopes:
            yield PACKED_SEQUENCES
        elif any(tensor.device != device for tensor in self._passed.tensors):
            yield "an argument is on another device than its parameters"
        if self._describe_arguments() != self._arguments_before:
            yield "it changes an argument in place, or puts a hook on it"
        existing_memory = set(map(storage_identity, (*self._state, *self._passed.tensors)))
        for tensor in made:
            if type(tensor) is not Tensor or not has_plain_memory(tensor) or tensor.device != device:
                yield "it returns a tensor that is sparse, of a subclass, or on another device"
            elif storage_identity(tensor) in existing_memory:
                yield "it returns or stores a view of an argument, a parameter or a buffer. Return a clone"
            elif tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad or any(tensor_hooks(tensor))):
                yield "it returns or stores a tensor that keeps its gradient or has a hook"
        outputs = [tensor for tensor in made if tensor.requires_grad and has_plain_memory(tensor)]
        views = views_among(outputs)
        if _any_overlap(tensor for index, tensor in enumerate(outputs) if index not in views):
            # The script may change one in place at any step, and autograd would then need their base.
            yield "two tensors that it returns or stores are views of the same elements. Return a clone"
        sources = sources_of(self._specialization, self._passed.tensors)
        shared = self._specialization.shared_casts
        used_directly = {id(sources[index]) for index in graph.edges if index < len(sources)}
        if not used_directly.isdisjoint(map(id, shared)):
            yield _SHARED_AND_DIRECT
        sources += shared
        hooked = {index for index in graph.edges if tensor_hooks(sources[index])[0]}
        # Autograd would call such a hook with None, if only the other outputs got a gradient.
        if hooked and not all(hooked <= graph.sources_of([index]) for index in range(graph.output_count)):
            yield "a tensor that has a hook is used for only some of its outputs"
        if graph.earlier_nodes or not set(map(id, self._state)).isdisjoint(map(id, graph.other_leaves)):
            yield "it uses a tensor with a gradient that is neither a parameter nor an argument. Pass it as an argument"


class _ModuleEffectTracker(SideEffectTracker):
    def _argument_gradients(self) -> dict[int, tuple[bool, Tensor | None]]:
        return {}  # Autograd delivers them.


def _any_overlap(tensors: Iterable[Tensor]) -> bool:
    """Return whether two of the tensors have an element in common. The halves from `chunk` have none."""
    by_storage: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_storage[storage_identity(tensor)].append(tensor)
    for first, *others in by_storage.values():
        if not others:
            continue
        if any(other.itemsize != first.itemsize for other in others):
            return True
        is_taken = torch.zeros(first.untyped_storage().nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
        for tensor in (first, *others):
            elements = is_taken.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if elements.any():
                return True
            elements.fill_(True)
    return False


def sources_of(specialization: Specialization, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that a call's gradients can flow to, in the order that edges refer to."""
    return [*arguments, *specialization.parameters.values()]


def empty_with_strides(tensor: Tensor) -> Tensor:
    """Return a new tensor of this layout, since kernels are chosen by strides. A vast or broadcast one is compacted."""
    start, stop = View.of(tensor).byte_range
    if 0 in tensor.stride() or stop - start > tensor.nbytes + _MAX_PADDING_BYTES:
        return torch.empty_like(tensor)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
