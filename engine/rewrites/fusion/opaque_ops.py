"""Opaque ops, which carry any operation of a tape through Inductor untouched.

So a kernel needs no custom operator of its own. On the tape of the compiled step, the opaque ops are turned back into
the operations that they stand for.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import Operator
from ...tape.effects import written_parameters
from ...tape.tape import ExternKernel, Operation, Tape, View, flatten_results, leaves, map_leaves

_TAGS = [torch.Tag.needs_exact_strides]


@dataclass(frozen=True)
class OpaqueCall:
    """An operation, and its views in the order that the opaque op takes and returns them."""

    operation: Operation
    read: tuple[View, ...]
    mutated: tuple[View, ...]
    results: tuple[View, ...]

    @property
    def operator(self) -> Operator:
        if self.mutated:
            return torch.ops.lanework.opaque_mutating.default
        if isinstance(self.operation.operator, ExternKernel) and self.operation.operator.draws_random:
            return RANDOM_OPAQUE_OP
        return torch.ops.lanework.opaque.default


# Inductor caches its code by the graph's text, which holds these names. So a name is a hash of all about its call.
_CALLS: dict[str, tuple[OpaqueCall, torch.device]] = {}


def make_opaque(operation: Operation, device: torch.device) -> tuple[str, OpaqueCall]:
    """Register the operation, and return the name to pass to its opaque op, with the call's description."""
    results = tuple(filter(None, operation.results))
    writes = written_parameters(operation)
    written = leaves([value for name, value in operation.named_arguments().items() if name in writes], View)
    mutated = tuple(view for view in dict.fromkeys(written) if view not in results)
    read = tuple(view for view in dict.fromkeys(operation.views()) if view not in (*results, *mutated))
    identity = operation.kind, operation.args, operation.kwargs, results, operation.origin, device
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    call = OpaqueCall(operation, read, mutated, results)
    _CALLS[name] = call, device
    return name, call


def _empty_results(name: str, *_: Any) -> list[Tensor]:
    call, device = _CALLS[name]
    return [torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device=device) for view in call.results]


def _run(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """Run the named operation. One of Lanework's kernels fills the results that it is given; others return theirs."""
    call, _ = _CALLS[name]
    operation = call.operation
    created = _empty_results(name) if operation.creates else []
    tensors = dict(zip((*call.read, *call.mutated, *operation.creates), (*inputs, *created), strict=True))
    returned = operation.operator(*map_leaves(operation.args, View, tensors.get), **operation.kwargs)
    return created or [tensor for tensor in flatten_results(returned) if tensor is not None]


@torch.library.custom_op("lanework::opaque", mutates_args=(), tags=_TAGS)
def _opaque_op(name: str, read: list[Tensor]) -> list[Tensor]:
    return _run(name, read)


@torch.library.custom_op("lanework::opaque_mutating", mutates_args=("mutated",), tags=_TAGS)
def _mutating_opaque_op(name: str, read: list[Tensor], mutated: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """An operator that mutates its arguments may not return a list. The only such kernel, BatchNorm, has 3 results."""
    first, second, third = _run(name, [*read, *mutated])
    return first, second, third


@torch.library.custom_op("lanework::opaque_random", mutates_args=(), tags=[*_TAGS, torch.Tag.nondeterministic_seeded])
def _random_opaque_op(name: str, read: list[Tensor], after: Tensor | None = None) -> list[Tensor]:
    """`pin_draws` passes the previous draw as `after`."""
    return _run(name, read)


RANDOM_OPAQUE_OP: Operator = torch.ops.lanework.opaque_random.default

_random_opaque_op.register_fake(_empty_results)
_opaque_op.register_fake(_empty_results)
_mutating_opaque_op.register_fake(lambda name, read, mutated: tuple(_empty_results(name)))


def unwrap_opaque_ops(tape: Tape) -> Tape:
    """Return the tape with each opaque op replaced by the operation that it stands for."""
    return replace(tape, operations=tuple(map(_unwrap, tape.operations)))


def _unwrap(recorded: Operation) -> Operation:
    if recorded.kind not in ("opaque", "opaque_mutating", "opaque_random"):
        return recorded
    call, _ = _CALLS[recorded.argument("name")]
    recorded_views = (*recorded.argument("read"), *(recorded.argument("mutated") or ()), *recorded.results)
    views = dict(zip((*call.read, *call.mutated, *call.results), recorded_views, strict=True))
    original = call.operation
    args, results, creates = map_leaves((original.args, original.results, original.creates), View, views.__getitem__)
    return replace(original, args=args, results=results, creates=creates, allocates=recorded.allocates)
