"""Any operation of a tape can pass through Inductor untouched, as the call of one opaque operator.

So a kernel needs no custom operator of its own. In the recording of the compiled step, the calls become
those operations again.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import Operator
from ...tape.effects import written_parameters
from ...tape.tape import Operation, Tape, View, flatten_results, leaves, map_leaves

_TAGS = [torch.Tag.needs_exact_strides]


@dataclass(frozen=True)
class Withheld:
    operation: Operation
    read: tuple[View, ...]
    changed: tuple[View, ...]
    results: tuple[View, ...]

    @property
    def operator(self) -> Operator:
        return (torch.ops.lanework.withheld_changing if self.changed else torch.ops.lanework.withheld).default


# Inductor caches its code by the graph's text, which holds these names. So a name says all about its call.
_CALLS: dict[str, tuple[Withheld, torch.device]] = {}


def withhold(operation: Operation, device: torch.device) -> tuple[str, Withheld]:
    """The name to call it by, and what to pass."""
    results, named = tuple(filter(None, operation.results)), operation.named_arguments()
    written = leaves([value for name, value in named.items() if name in written_parameters(operation)], View)
    changed = tuple(view for view in dict.fromkeys(written) if view not in results)
    read = tuple(view for view in dict.fromkeys(operation.views()) if view not in (*results, *changed))
    facts = operation.kind, operation.args, operation.kwargs, results, operation.origin, device
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
    _CALLS[name] = Withheld(operation, read, changed, results), device
    return name, _CALLS[name][0]


def _empty_results(name: str, *_: Any) -> list[Tensor]:
    call, device = _CALLS[name]
    return [torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device=device) for view in call.results]


def _run(name: str, given: list[Tensor]) -> list[Tensor]:
    call, _ = _CALLS[name]
    created = _empty_results(name) if call.operation.creates else []
    tensors = dict(zip((*call.read, *call.changed, *call.operation.creates), (*given, *created), strict=True))
    returned = call.operation.operator(*map_leaves(call.operation.args, View, tensors.get), **call.operation.kwargs)
    return created or [tensor for tensor in flatten_results(returned) if tensor is not None]


@torch.library.custom_op("lanework::withheld", mutates_args=(), tags=_TAGS)
def _withheld(name: str, read: list[Tensor]) -> list[Tensor]:
    return _run(name, read)


@torch.library.custom_op("lanework::withheld_changing", mutates_args=("changed",), tags=_TAGS)
def _withheld_changing(name: str, read: list[Tensor], changed: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """An operator that changes its arguments may not return a list. The one such kernel, BatchNorm, gives three."""
    first, second, third = _run(name, [*read, *changed])
    return first, second, third


_withheld.register_fake(_empty_results)
_withheld_changing.register_fake(lambda name, read, changed: tuple(_empty_results(name)))


def with_withheld_operations(tape: Tape) -> Tape:
    return replace(tape, operations=tuple(map(_released, tape.operations)))


def _released(recorded: Operation) -> Operation:
    if recorded.kind not in ("withheld", "withheld_changing"):
        return recorded
    call, _ = _CALLS[recorded.argument("name")]
    given = (*recorded.argument("read"), *(recorded.argument("changed") or ()), *recorded.results)
    views = dict(zip((*call.read, *call.changed, *call.results), given, strict=True))
    own = call.operation
    args, results, creates = map_leaves((own.args, own.results, own.creates), View, views.__getitem__)
    return replace(own, args=args, results=results, creates=creates, allocates=recorded.allocates)
