"""What a kernel rule is. Tapes and FX graphs both come to the rules as a Flow of operations."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ..tape.tape import ExternKernel, Operation, Origin, View
from .flow import Flow, Position


@dataclass(frozen=True)
class Fault:
    """PyTorch computes some calls wrongly, and Lanework's kernel for them is right."""

    strikes: Callable[[Operation, torch.device], bool]
    corrected: Callable[[], AbstractContextManager[Any]]  # Within it, eager PyTorch is right too.
    note: str  # For a run that has such a call.
    maths_note: str  # For a schedule that corrects it.


@dataclass(frozen=True)
class KernelRule:
    kinds: Collection[str]  # Of the operation that its pattern is found from.
    apply: Callable[[Flow, Position], None]  # It edits the flow if the pattern is there and its kernel covers it.
    last_first: bool = False
    fault: Fault | None = None


def apply_rules(rules: Iterable[KernelRule], flow: Flow, *, correct_faults: bool) -> None:
    """Each rule sees what those before it left."""
    for rule in rules:
        for at in flow.positions()[:: -1 if rule.last_first else 1]:
            if at not in flow or flow.kind(at) not in rule.kinds:
                continue
            if correct_faults or not (rule.fault and rule.fault.strikes(flow[at], flow.device)):
                rule.apply(flow, at)


@dataclass(frozen=True)
class Kernel(ExternKernel):
    adds_first: bool = False  # Its first parameter is a list of tensors that it adds up, so it can take in an add.


def kernel(*writes: str, adds_first: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    """Make an operator of a function that launches Triton. It is handed its results to fill, and names them here."""

    def made_of(run: Callable[..., None]) -> Kernel:
        parameters = tuple(inspect.signature(run).parameters)
        return Kernel(run.__name__, run, parameters, frozenset(writes), adds_first=adds_first)

    return made_of


def call(routine: Kernel, origin: Origin, creates: Sequence[View | None], **arguments: Any) -> Operation:
    """A kernel as an operation. Those of its parameters that are not named get None."""
    assert arguments.keys() <= set(routine.parameters)
    made = tuple(filter(None, creates))
    args = tuple(map(arguments.get, routine.parameters))
    return Operation(routine, args, {}, made, tuple(view.buffer for view in made), origin, creates=made)
