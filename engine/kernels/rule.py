"""What a kernel rule is, and how the rules are matched. Tapes and FX graphs both come here as Operations."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..device.torch_private import Operator
from ..tape.tape import Operation, View


@dataclass(frozen=True)
class Fault:
    """PyTorch computes some calls wrongly, and Lanework's kernel for them is right."""

    strikes: Callable[[Operation, torch.device], bool]
    corrected: Callable[[], AbstractContextManager[Any]]  # Within it, eager PyTorch is right too.
    note: str  # For a run that has such a call.
    maths_note: str  # For a schedule that corrects it.


@dataclass(frozen=True)
class KernelRule:
    kernel: Operator
    arguments: Callable[[Operation], tuple[Any, ...] | None]  # The kernel's, or None if it does not cover this call.
    saves: torch.dtype | None = None  # Its second result is for its own backward kernel alone, and has this type.
    takes_saved: str | None = None  # The parameter of PyTorch's operator that such a result arrives in.
    fault: Fault | None = None


def match(
    rules: Mapping[Operator, KernelRule], operations: Sequence[Operation], kept: Collection[int]
) -> dict[int, Operation]:
    """The operations that a rule covers, by position, as calls of its kernel.

    A forward kernel that saves something in a form of its own goes in only together with all that read it.
    """
    covered = {
        at: (rule, arguments)
        for at, operation in enumerate(operations)
        if isinstance(operation.operator, Operator) and (rule := rules.get(operation.operator))
        if (arguments := rule.arguments(operation)) is not None
    }
    readers: dict[int, set[int]] = defaultdict(set)
    for at, operation in enumerate(operations):
        for view in operation.views():
            readers[view.buffer].add(at)
    saved: dict[View, View] = {}  # PyTorch's form, and the kernel's.
    found = {}
    for at, (rule, arguments) in covered.items():
        results = operations[at].results
        if rule.saves:
            result, theirs = results
            if not (result and theirs) or theirs.buffer in kept:
                continue
            if not all(reader in covered and covered[reader][0].takes_saved for reader in readers[theirs.buffer]):
                continue
            saved[theirs] = replace(result, buffer=theirs.buffer, dtype=rule.saves)
            results = result, saved[theirs]
        if rule.takes_saved:
            if (theirs := operations[at].argument(rule.takes_saved)) not in saved:
                continue
            arguments = tuple(saved[theirs] if argument == theirs else argument for argument in arguments)
        found[at] = replace(operations[at], operator=rule.kernel, args=arguments, kwargs={}, results=results)
    return found
