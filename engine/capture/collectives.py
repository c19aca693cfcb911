"""Calls of torch.distributed as operations of a tape.

A replay makes the same collectives as the real call, in the same order. So each rank may replay, record or run eagerly
as it likes, provided that a rank which compiles or checks by itself mutes its collectives.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..device import ranks
from ..device.torch_private import Operator, operator_name, parameter_names
from ..tape.tape import ExternKernel, Tape

_RECORDABLE = {"allreduce_": "all_reduce", "broadcast_": "broadcast"}


@dataclass
class Collective:
    """An all-reduce or a broadcast that has finished when the call returns."""

    operator: Operator
    description: tuple[object, ...]  # What to compare, as two recordings get different objects for the same group.
    arguments: dict[str, Any] = field(compare=False, repr=False)
    muted: bool = field(default=False, compare=False, repr=False)

    def __call__(self, tensors: list[Tensor]) -> Any:
        if self.muted:
            return None
        result = self.operator(tensors, **self.arguments)
        result[-1].wait()  # On a GPU, the current stream waits, and not the host.
        return result

    def __hash__(self) -> int:
        return hash(self.operator)


def collective_kernel(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExternKernel | None:
    """Wrap a c10d call for a tape. Return None unless it is an all-reduce or a broadcast, and on a GPU uses NCCL."""
    name = _RECORDABLE.get(operator_name(operator))
    if name is None:
        return None
    arguments: dict[str, Any] = dict(zip(parameter_names(operator), args, strict=False)) | kwargs | {"async_op": True}
    tensors = arguments.pop("tensors")
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    if tensors[0].is_cuda and "nccl" not in dist.get_backend(group):
        return None
    reduction = arguments["reduce_op"].op() if "reduce_op" in arguments else None
    collective = Collective(operator, (group.group_name, reduction, arguments.get("root_rank")), arguments)
    return ExternKernel(name, collective, parameters=("tensors",), writes=frozenset({"tensors"}))


def is_collective(operator: object) -> bool:
    return isinstance(operator, ExternKernel) and isinstance(operator.run, Collective)


def collectives_on(tape: Tape) -> list[Collective]:
    functions = (getattr(operation.operator, "run", None) for operation in tape.operations)
    return [function for function in functions if isinstance(function, Collective)]


@contextmanager
def muting(tape: Tape) -> Iterator[None]:
    """Act as the only rank in the block: the tape's collectives do nothing, in any rewrite of the tape too.

    A CUDA graph that is captured in the block has no collectives.
    """
    collectives = [collective for collective in collectives_on(tape) if not collective.muted]
    for collective in collectives:
        collective.muted = True
    try:
        with ranks.alone():
            yield
    finally:
        for collective in collectives:
            collective.muted = False
