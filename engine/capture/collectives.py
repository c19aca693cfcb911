"""A call of torch.distributed as one operation that has ended when it returns."""

from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..device.torch_private import Operator, operator_name, parameter_names
from ..tape.tape import ExternKernel

_NAMES = {"allreduce_": "all_reduce", "broadcast_": "broadcast"}


@dataclass(frozen=True)
class Collective:
    operator: Operator
    description: tuple[object, ...]  # Two recordings get other objects for the same group and reduction.
    arguments: dict[str, Any] = field(compare=False, repr=False)

    def __call__(self, tensors: list[Tensor]) -> Any:
        result = self.operator(tensors, **self.arguments)
        result[-1].wait()  # On a GPU, it is the current stream that waits.
        return result


def collective_kernel(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExternKernel | None:
    """None for one that cannot be replayed: any but these two, and on a GPU any but NCCL's."""
    arguments: dict[str, Any] = dict(zip(parameter_names(operator), args, strict=False)) | kwargs | {"async_op": True}
    if not (name := _NAMES.get(operator_name(operator))):
        return None
    group, tensors = dist.ProcessGroup.unbox(arguments["process_group"]), arguments.pop("tensors")
    if "nccl" not in dist.get_backend(group) and tensors[0].is_cuda:
        return None
    reduction = arguments["reduce_op"].op() if "reduce_op" in arguments else None
    description = group.group_name, reduction, arguments.get("root_rank")
    return ExternKernel(name, Collective(operator, description, arguments), ("tensors",), frozenset({"tensors"}))


def is_collective(operator: object) -> bool:
    return isinstance(operator, ExternKernel) and isinstance(operator.run, Collective)
