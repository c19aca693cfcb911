"""DistributedDataParallel in a user's step.

A replay makes the very collectives that the real call does, in the same order. So each rank may replay, record or run
plainly as it likes, provided that planning and checking never communicate. They use a muted tape.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..capture.collectives import is_collective
from ..capture.guards.builder import StoredTensor
from ..capture.watchers import Watcher
from ..checks.distances import minus
from ..device.torch_private import has_communication_hook, has_final_buckets
from ..errors import GraphBreak
from ..tape.tape import ExternKernel, Operation, Tape

_SWITCHES = ("require_backward_grad_sync", "require_forward_param_sync")  # `no_sync` sets one, and each call the other.


def switches_of(modules: Iterable[DistributedDataParallel]) -> list[tuple[bool, ...]]:
    return [(has_final_buckets(module), *(getattr(module, name) for name in _SWITCHES)) for module in modules]


def stashes_of(modules: Iterable[DistributedDataParallel]) -> list[StoredTensor]:
    """A replay sets it as the call did. What it was before is among the call's modes."""
    return [StoredTensor(vars(module), _SWITCHES[1], guarded=False) for module in modules]


def blockers_of(modules: Iterable[DistributedDataParallel]) -> Iterator[GraphBreak]:
    for module in modules:
        if module.find_unused_parameters or module.static_graph or has_communication_hook(module):
            options = "find_unused_parameters, static_graph or a communication hook"
            yield GraphBreak(
                f"its DistributedDataParallel has {options}, whose work cannot be recorded. Leave them out"
            )


@dataclass(eq=False)
class _Muted:
    """In place of a collective. It gives what a real call got, plus any error in what this rank put in."""

    real: ExternKernel
    sent: list[Tensor] = field(default_factory=list)
    received: list[Tensor] = field(default_factory=list)

    def __call__(self, tensors: list[Tensor]) -> None:
        for tensor, sent, received in zip(tensors, self.sent, self.received, strict=False):
            tensor.copy_(received + minus(tensor, sent))


class Muting(Watcher):
    """Gives the muted `tape`, and watches a real call for what its collectives send and receive."""

    def __init__(self, tape: Tape) -> None:
        self._muted: list[_Muted] = []
        self._seen = 0
        self.tape = replace(tape, operations=tuple(map(self._mute, tape.operations)))

    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if is_collective(operation.operator) and self._seen < len(self._muted):
            self._muted[self._seen].sent = [tensor.clone() for tensor in written]

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if is_collective(operation.operator) and self._seen < len(self._muted):
            self._muted[self._seen].received = [tensor.clone() for tensor in written]
            self._seen += 1

    def forget(self) -> None:
        """From now on, the muted collectives do nothing."""
        for muted in self._muted:
            muted.sent, muted.received = [], []

    def _mute(self, operation: Operation) -> Operation:
        if not (isinstance(operation.operator, ExternKernel) and is_collective(operation.operator)):
            return operation
        self._muted.append(_Muted(operation.operator))
        return replace(operation, operator=replace(operation.operator, run=self._muted[-1]))


def unmuted(tape: Tape) -> Tape:
    def real(operation: Operation) -> Operation:
        run = getattr(operation.operator, "run", None)
        return replace(operation, operator=run.real) if isinstance(run, _Muted) else operation

    return replace(tape, operations=tuple(map(real, tape.operations)))
