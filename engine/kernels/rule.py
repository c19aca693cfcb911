"""Kernel rules: each finds a pattern of PyTorch operations in a Flow, and replaces it with Lanework's kernels."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ..device.torch_private import Operator
from ..tape.tape import ExternKernel, Operation, Origin, View
from .flow import Flow, Position
from .loading import load_kernels

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PyTorchBug:
    """A bug that makes PyTorch compute some calls wrongly, where Lanework's kernel is right."""

    affects: Callable[[Operation, torch.device], bool]
    corrected: Callable[[], AbstractContextManager[Any]]  # Returns a context in which eager PyTorch is right too.
    note: str  # Shown for a run that has an affected call.
    maths_note: str  # Shown for a schedule that corrects the bug.


@dataclass(frozen=True)
class KernelRule:
    """A pattern, and the edit that replaces it."""

    kinds: Collection[str]  # The kinds of operation at which the pattern is looked for.
    apply: Callable[[Flow, Position], None]  # Edits the flow if the pattern is there and the kernel supports it.
    reverse: bool = False  # Visit the operations from last to first.
    fixes: PyTorchBug | None = None


@dataclass(frozen=True)
class OwnKernel(ExternKernel):
    """One of Lanework's kernels, as an operator of a tape."""

    sums_first_argument: bool = False  # Its first argument is a list of tensors to add up, so it can absorb an add.


_Match = tuple[int, Position]  # A rule's index, and the position that it was applied at.


def apply_rules(rules: Iterable[KernelRule], flow: Flow, *, correct_bugs: bool) -> None:
    """Apply the rules in order, each to what the earlier ones left, and compile the kernels that they put in.

    If a kernel needs more shared memory or registers than the GPU has, the rules start again without the match that
    put it in, so PyTorch's operations stay there. Without `correct_bugs`, so do those that a PyTorch bug affects.
    """
    rules = tuple(rules)
    original = flow.as_tape()
    excluded: set[_Match] = set()
    while True:
        matches = _apply_once(rules, flow, excluded, correct_bugs=correct_bugs)
        added = [operation for operation in flow.as_tape().operations if id(operation) in matches and is_own(operation)]
        too_large = load_kernels(added, flow.device)
        if not too_large:
            return
        for operation in too_large:
            _log.info("%s needs more resources than this GPU has, so it is left out.", operation.label)
            excluded.add(matches[id(operation)])
        flow.reset(original)


def _apply_once(
    rules: Sequence[KernelRule], flow: Flow, excluded: Collection[_Match], *, correct_bugs: bool
) -> dict[int, _Match]:
    """Apply the rules, and return the match that put each new operation in, by the operation's id."""
    matches: dict[int, _Match] = {}
    for index, rule in enumerate(rules):
        for position in sorted(flow.positions(), reverse=rule.reverse):
            if position not in flow or flow.kind(position) not in rule.kinds or (index, position) in excluded:
                continue
            if not correct_bugs and rule.fixes and rule.fixes.affects(flow[position], flow.device):
                continue
            known = len(flow.added)
            rule.apply(flow, position)
            for operation in flow.added[known:]:
                matches.setdefault(id(operation), (index, position))
    return matches


def is_own(operation: Operation) -> bool:
    """Return whether the operation is one of Lanework's kernels or custom operators."""
    if isinstance(operation.operator, ExternKernel):
        return isinstance(operation.operator, OwnKernel)
    return operation.operator.namespace == "lanework"


def kernel(*writes: str, sums_first_argument: bool = False) -> Callable[[Callable[..., None]], OwnKernel]:
    """Return a decorator that makes an OwnKernel of a launch function. `writes` names the parameters that it fills."""

    def decorate(launch: Callable[..., None]) -> OwnKernel:
        parameters = tuple(inspect.signature(launch).parameters)
        return OwnKernel(
            launch.__name__, launch, parameters, frozenset(writes), sums_first_argument=sums_first_argument
        )

    return decorate


def call(operator: OwnKernel, origin: Origin, creates: Sequence[View | None], **arguments: Any) -> Operation:
    """Return an operation that allocates `creates` and calls the kernel. Parameters that are left out get None."""
    assert arguments.keys() <= set(operator.parameters)
    results = tuple(filter(None, creates))
    args = tuple(arguments.get(name) for name in operator.parameters)
    return Operation(operator, args, {}, results, tuple(view.buffer for view in results), origin, creates=results)


def aten_call(operator: Operator, args: Sequence[Any], result: View, origin: Origin, **kwargs: Any) -> Operation:
    """Return a call of an ATen operator that allocates its one result."""
    return Operation(operator, tuple(args), kwargs, (result,), (result.buffer,), origin)
