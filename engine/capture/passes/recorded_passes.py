"""The recording of a module's two passes, and what a later backward pass must be like for that to hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...device.torch_private import is_batched
from ...errors import GraphBreak
from ...tape.effects import accesses, draws_random
from ...tape.passes import split_passes
from ...tape.tape import Key
from ..data_dependent_reads import DataDependentRead
from ..random_draws import is_rewind
from ..recorded_call import RecordedCall, recordings_differ
from .autograd_graph import Gradients, InnerGraph, OutputUses
from .forward_modes import ForwardModes
from .linked_outputs import OutputView
from .script_edits import Edits, ModuleState

DOUBLE_BACKWARD = GraphBreak("its gradients are differentiated again, with create_graph=True")
REPEATED_BACKWARD = GraphBreak("several backward passes go through one forward pass")
BATCHED_BACKWARD = GraphBreak("its backward pass is vectorized, as with is_grads_batched=True")
OTHER_BACKWARD = GraphBreak("which of its outputs get a gradient, or in what layout, changes from one call to the next")
CHANGED_STATE = GraphBreak("its backward pass runs Python, and what that may read changes after the forward pass")
EDITED_WEIGHTS = GraphBreak("the script changes a weight or a buffer between its forward and its backward pass")
REPLACED_DATA = GraphBreak("the script replaces the .data of a weight, an argument or an output between its passes")
NEW_CODE = GraphBreak("it runs other code than before")

FREED_GRAPH = (
    "Trying to backward through the graph a second time. Saved intermediate values of the graph are freed when you "
    "call .backward() or autograd.grad(). Specify retain_graph=True if you need to backward through the graph a second "
    "time."
)

_MAX_EXTRA_GRADIENT_BYTES = 2**28


@dataclass(frozen=True)
class BackwardSignature:
    """What a backward pass must be like for its recording to hold."""

    strides: tuple[tuple[int, ...] | None, ...]  # Of each output's gradient, or None for an output that has none.
    device_type: str
    is_under_autocast: bool

    @classmethod
    def of(cls, output_gradients: Gradients, device: torch.device) -> "BackwardSignature":
        strides = tuple(None if gradient is None else gradient.stride() for gradient in output_gradients)
        return cls(strides, device.type, torch.is_autocast_enabled(device.type))

    def covers(self, output_gradients: Gradients, *, exact: bool) -> bool:
        """Return whether a replay can take these gradients now. In another layout, they may round differently."""
        for own, given in zip(self.strides, output_gradients, strict=True):
            if own is None or given is None:
                if own is not given:
                    return False
            elif own != given.stride() and (exact or 0 in own) and not _has_layout(given, own):
                return False
        return self.is_under_autocast == torch.is_autocast_enabled(self.device_type)


@dataclass(frozen=True, kw_only=True)
class RecordedPasses(RecordedCall):
    differentiable: tuple[Key, ...]  # The outputs of the node.
    output_uses: OutputUses
    output_views: Mapping[int, OutputView]
    has_separate_outputs: bool
    edges: tuple[int, ...]  # For each edge of the node, its index in `sources_of`.
    gradient_keys: tuple[Key | None, ...]  # For each edge, the tape's output, or None if no gradient flows along it.
    backward_signature: BackwardSignature
    reseedings: int | None  # `count_cuda_reseedings()`, if a cuDNN RNN's dropout makes the tape depend on that.
    backward_runs_python: bool  # As a checkpoint, a hook or a custom Function does. The guards then apply to it too.
    keeps_graph: bool  # Whether the backward pass had `retain_graph`.
    state: ModuleState
    forward_modes: ForwardModes
    harmless_edits: Edits  # What the script changed in place between the passes, without an error from autograd.
    mask_counts: tuple[DataDependentRead, ...]
    hook_order: tuple[int, ...]  # See `HookOrder`.
    arrival_order: Sequence[int]  # See `InnerGraph`.


def are_batched(gradients: Gradients) -> bool:
    return any(gradient is not None and is_batched(gradient) for gradient in gradients)


def backward_causes(call: RecordedPasses, graph: InnerGraph, output_gradients: Gradients) -> Iterator[str]:
    """Yield the graph breaks that show once the backward pass is on the tape."""
    tape = call.tape
    _, backward = split_passes(tape)
    written = {access.buffer for operation in backward for access in accesses(operation, tape) if access.writes}
    if not backward or not any(call.gradient_keys):
        yield "its backward pass computes nothing"
    if not written.isdisjoint(view.buffer for view in call.reads.speculations):
        yield "its backward pass reads a tensor's value in Python"
    if call.hook_order and any(map(draws_random, backward)) and not any(map(is_rewind, backward)):
        yield "its backward pass draws random numbers, and hooks on its parameters may draw others in between"
    if call.changed_inputs:
        yield "it changes an argument in place"
    if not tape.kept.isdisjoint(tape.persistent):
        yield "an output or a gradient is a view of a tensor that it did not make"
    has_gradient = {source for source, key in zip(call.edges, call.gradient_keys, strict=True) if key}
    for index, gradient in enumerate(output_gradients):
        if gradient is None and (sources := graph.sources_of([index])) and sources.isdisjoint(has_gradient):
            yield "it has independent outputs, and one backward pass goes through only some of them"
    sizes_bytes = [
        (source, tape.outputs[key].count * tape.outputs[key].dtype.itemsize) for source, key in flowing_edges(call)
    ]
    extra_bytes = sum(size for _, size in sizes_bytes) - sum(dict(sizes_bytes).values())
    if extra_bytes > max(_MAX_EXTRA_GRADIENT_BYTES, sum(dict(sizes_bytes).values())):
        yield (
            "it uses its parameters so many times that their gradients would need too much memory to be added up "
            "in eager's order. Allow another order, with fusion"
        )


def passes_differ(first: RecordedPasses, second: RecordedPasses) -> Iterator[GraphBreak]:
    if (first.edges, first.backward_signature) == (second.edges, second.backward_signature):
        yield from recordings_differ(first, second)
    else:
        yield OTHER_BACKWARD


def flowing_edges(call: RecordedPasses) -> list[tuple[int, Key]]:
    """Return the source and the output of each edge along which a gradient flows."""
    return [(source, key) for source, key in zip(call.edges, call.gradient_keys, strict=True) if key]


def _has_layout(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    """Return whether the tensor has these strides, but for dimensions of size 1."""
    return all(
        size == 1 or own == other for size, own, other in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )
