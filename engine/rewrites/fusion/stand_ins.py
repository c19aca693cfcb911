"""Operations and values that stand in for a part of the step while another part is compiled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...tape.passes import BOUNDARY
from ...tape.tape import ExternKernel, Operation, Origin, View

_VALUE_RANGE = (0.01, 0.02)


def fill_with_placeholder_values(tensor: Tensor, view: View) -> Tensor:
    """Give a tensor values on which any stage can really run.

    Zero is a valid index. But normalising zeros gives NaN, on which a GPU's binary_cross_entropy ends the process.
    """
    if view.dtype.is_floating_point and view.dtype.itemsize > 1 and view.is_dense:
        return tensor.uniform_(*_VALUE_RANGE, generator=torch.Generator(tensor.device).manual_seed(view.buffer))
    return tensor.zero_()


def _fill_results(number: int, reads: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for result in results:
        fill_with_placeholder_values(result, View.of(result))


_PARAMETERS = ("number", "reads", "results")
_STAND_IN = ExternKernel("stand-in", _fill_results, _PARAMETERS, frozenset({"results"}))
_RANDOM_STAND_IN = ExternKernel("stand-in", _fill_results, _PARAMETERS, frozenset({"results"}), draws_random=True)


def stand_in(number: int, reads: list[View], results: list[View], origin: Origin, *, draws: bool = False) -> Operation:
    """Return an operation that depends on `reads` and allocates `results`. With `draws`, it counts as a random one."""
    kernel = _RANDOM_STAND_IN if draws else _STAND_IN
    allocates = tuple(view.buffer for view in results)
    return Operation(kernel, (number, reads, results), {}, tuple(results), allocates, origin, creates=tuple(results))


def is_stand_in(operation: Operation) -> bool:
    return operation.operator is _STAND_IN or operation.operator is _RANDOM_STAND_IN


def is_compiled_as_opaque(operation: Operation) -> bool:
    """Return whether this is one of the extern kernels that go through Inductor, and so do not end a stage."""
    return operation.operator is BOUNDARY or is_stand_in(operation)
