"""Lets a GPU operator take a drawn CPU scalar, such as mixup's weight, from the GPU's memory.

PyTorch passes such a scalar to the kernel as an argument, and a CUDA graph would freeze that. Only a few operators
compute the same bits from a scalar that is on the GPU. Division, for one, multiplies by a CPU scalar's reciprocal.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ...tape.tape import Operation, View, map_leaves
from ..operator_reads import COPY_OPERATORS

UNSUPPORTED_SCALAR = (
    "it gives {} a scalar that it drew on the CPU, and a CUDA graph would freeze that. Move it to the GPU, with .to()"
)

_ARITHMETIC = {"mul", "mul_", "add", "add_", "sub", "sub_", "rsub"}
_16_BIT = (torch.float16, torch.bfloat16)


def with_device_scalars(
    operation: Operation, scalars: Sequence[View], new_buffer: Callable[[int], int]
) -> list[Operation] | None:
    """Return operations that give this one's result now that its `scalars` are on the GPU, or None if there are none.

    `new_buffer` returns the number of a new buffer of so many bytes.
    """
    if not scalars or operation.kind in COPY_OPERATORS:
        return [operation]
    if operation.kind not in _ARITHMETIC or operation.kwargs.get("alpha", 1) != 1:
        return None
    (result,) = operation.results
    assert result
    if result.dtype not in _16_BIT or all(view.dtype == result.dtype for view in scalars):
        return [operation]
    if not operation.allocates or any(view.dtype != torch.float32 for view in scalars):
        return None
    # A CPU scalar keeps its 32 bits in a 16-bit kernel. One on the GPU does only if it has a dimension.
    exact = replace(result, buffer=new_buffer(4 * result.count), dtype=torch.float32)
    args = map_leaves(
        operation.args, View, lambda view: replace(view, sizes=(1,), strides=(1,)) if view in scalars else view
    )
    return [
        replace(operation, args=args, results=(exact,), allocates=(exact.buffer,)),
        replace(operation, operator=torch.ops.aten._to_copy.default, args=(exact,), kwargs={"dtype": result.dtype}),
    ]
