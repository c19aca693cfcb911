"""Watches a step's calls of its outermost modules, and works out the batch from them."""

import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence

from ...capture.source_lines import Owner, owner_of
from ...device.patches import only_on_this_thread
from ...device.torch_private import after_every_module
from ...errors import SourceLine
from ...runs.run import Shape
from ..script.hooks import ScriptHooks
from ..script.tensors import tensors_in

CallStack = tuple[SourceLine, ...]


@dataclass(eq=False)
class ScriptNetworkCall:
    """A call of a module that has weights, and that no other module called."""

    module: nn.Module
    stack: CallStack
    shapes: tuple[Shape, ...]  # Of its tensor arguments, other than scalars.
    batch_dimension: int | None  # None if it was given one vector of features.
    backward_passes_before: int
    updates_before: int
    got_gradient: bool = False  # A backward pass reached its output, as none does in an evaluation or a rollout.


@dataclass(frozen=True)
class Batch:
    samples: int  # In all the micro-batches of one update. 0 if no module was given a tensor.
    sample_shapes: tuple[Shape, ...]


@contextmanager
def watching_networks(
    hooks: ScriptHooks, on_enter: Callable[[], None] = lambda: None, on_leave: Callable[[], None] = lambda: None
) -> Iterator[list[ScriptNetworkCall]]:
    """Yield a list that collects the block's calls. The callbacks run around every call of an outermost module."""
    calls: list[ScriptNetworkCall] = []
    depth = 0
    sequence_first_sizes: set[int] = set()  # The batch sizes seen by layers that take (time, batch, features).

    def enter(module: nn.Module, args: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1 and not hooks.in_backward:  # Activation checkpointing calls layers again there.
            sequence_first_sizes.clear()
            on_enter()

    def leave(module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        nonlocal depth
        if depth == 0:  # The block began inside this call.
            return
        depth -= 1
        if size := _sequence_first_batch(module, args):
            sequence_first_sizes.add(size)
        if depth > 0 or hooks.in_backward:
            return
        if next(module.parameters(), None) is not None:
            tensors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.dim() and not tensor.is_nested]
            call = ScriptNetworkCall(
                module,
                user_call_stack(),
                shapes=tuple(tuple(tensor.shape) for tensor in tensors),
                batch_dimension=_batch_dimension(tensors[0], sequence_first_sizes) if tensors else None,
                backward_passes_before=hooks.backward_count,
                updates_before=hooks.update_count,
            )
            calls.append(call)
            _watch_for_gradient(call, output)
        on_leave()

    with (
        warnings.catch_warnings(),
        register_module_forward_pre_hook(only_on_this_thread(enter)),
        after_every_module(only_on_this_thread(leave)),
    ):
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        yield calls


def user_call_stack() -> CallStack:
    """Return the lines of the user's code that are running, innermost first."""
    lines = (SourceLine(frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(sys._getframe()))
    return tuple(line for line in lines if owner_of(line.path) is Owner.USER)


def input_shapes_of(calls: Sequence[ScriptNetworkCall]) -> tuple[Shape, ...]:
    first = _first_training_call(calls)
    return first.shapes if first else ()


def _first_training_call(calls: Sequence[ScriptNetworkCall]) -> ScriptNetworkCall | None:
    with_inputs = [call for call in calls if call.shapes]
    return next((call for call in with_inputs if call.got_gradient), next(iter(with_inputs), None))


def batch_of(calls: Sequence[ScriptNetworkCall]) -> Batch:
    """Return the batch of a step's first update.

    Accumulating calls every network again for each backward pass. A GAN's discriminator has two passes too, but its
    generator is called for only one of them.
    """
    first = _first_training_call(calls)
    if first is None:
        return Batch(samples=0, sample_shapes=())
    passes: dict[nn.Module, set[int]] = defaultdict(set)
    for call in calls:
        if call.updates_before == first.updates_before:
            passes[call.module].add(call.backward_passes_before)
    micro_batches = min(map(len, passes.values()))
    dimension = first.batch_dimension
    if dimension is None:
        return Batch(micro_batches, first.shapes)
    size = first.shapes[0][dimension]
    batched = [shape for shape in first.shapes if len(shape) > 1 and shape[dimension] == size]
    return Batch(size * micro_batches, tuple(shape[:dimension] + shape[dimension + 1 :] for shape in batched))


def _watch_for_gradient(call: ScriptNetworkCall, output: Any) -> None:
    def note_gradient(_: object) -> None:
        call.got_gradient = True

    for tensor in tensors_in(output):
        if tensor.grad_fn:
            tensor.grad_fn.register_prehook(note_gradient)


def _batch_dimension(first_input: Tensor, sequence_first_sizes: set[int]) -> int | None:
    if first_input.dim() == 1:
        return None if first_input.is_floating_point() else 0
    is_sequence_first = first_input.shape[1] in sequence_first_sizes and len(first_input) not in sequence_first_sizes
    return 1 if is_sequence_first else 0


def _sequence_first_batch(module: nn.Module, args: Any) -> int | None:
    """Return the batch size of a recurrent or attention layer's input, if the layer has time as its first dimension."""
    if not (args and isinstance(module, nn.RNNBase | nn.MultiheadAttention)) or module.batch_first:
        return None
    if isinstance(args[0], PackedSequence):
        return None if args[0].sorted_indices is None else len(args[0].sorted_indices)
    return args[0].shape[1] if args[0].dim() == 3 else None
