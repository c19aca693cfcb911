"""An operation's signature: all that its cost depends on, as plain and hashable data."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..device.torch_private import parameter_default, parameter_names
from ..tape.tape import ExternKernel, Operation, View, leaves
from ..tape.work import bytes_moved, flops

Scalar = bool | int | float | str | tuple[bool | int, ...]

_WIDEST_ACCESS_BYTES = 16


class TensorLayout(NamedTuple):
    """A tensor's shape, strides and data type."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # Such as "bfloat16".
    itemsize: int
    is_aligned: bool  # Whether its first element allows the widest loads and stores.

    @classmethod
    def of(cls, view: View) -> "TensorLayout":
        itemsize = view.dtype.itemsize
        is_aligned = view.offset * itemsize % _WIDEST_ACCESS_BYTES == 0
        return cls(view.sizes, view.strides, str(view.dtype).removeprefix("torch."), itemsize, is_aligned)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def extents(self) -> list[tuple[int, int]]:
        """The stride and size of each dimension that has more than one element."""
        return [(stride, size) for stride, size in zip(self.strides, self.sizes, strict=True) if size > 1]

    @property
    def contiguous_run(self) -> int:
        """How many of the elements lie side by side before the first gap."""
        run = 1
        for stride, size in sorted(self.extents):
            if stride != run:
                break
            run *= size
        return run

    @property
    def is_dense(self) -> bool:
        return self.contiguous_run >= self.numel

    @property
    def innermost_dimension(self) -> int:
        varying = [at for at, size in enumerate(self.sizes) if size > 1 and self.strides[at]]
        return min(varying, key=self.strides.__getitem__, default=len(self.sizes) - 1)

    @property
    def is_channels_last(self) -> bool:
        return len(self.sizes) >= 4 and self.innermost_dimension == 1 and math.prod(self.sizes[2:]) > 1

    def contiguous(self, *, channels_last: bool) -> "TensorLayout":
        """Return the layout of a dense copy in one of PyTorch's memory formats."""
        rank = len(self.sizes)
        innermost_first = [1, *range(rank - 1, 1, -1), 0] if channels_last else range(rank - 1, -1, -1)
        strides = [0] * rank
        stride = 1
        for dimension in innermost_first:
            strides[dimension] = stride
            stride *= self.sizes[dimension]
        return self._replace(strides=tuple(strides), is_aligned=True)


@dataclass(frozen=True)
class OperationSignature:
    """Operations with equal signatures launch the same kernels."""

    kind: str
    tensors: tuple[tuple[str, TensorLayout], ...]  # By parameter name. A list of tensors repeats its name.
    scalars: tuple[tuple[str, Scalar], ...]  # Likewise, with the defaults of those that were not passed.
    results: tuple[TensorLayout, ...]
    flops: int
    bytes_moved: int
    is_pointwise: bool

    @classmethod
    def of(cls, operation: Operation) -> "OperationSignature":
        # A custom operator may share a name or a parameter with one of PyTorch's, and mean something else by it.
        is_custom = isinstance(operation.operator, ExternKernel) or operation.operator.namespace != "aten"
        tensors: list[tuple[str, TensorLayout]] = []
        scalars = []
        for name, value in _all_arguments(operation).items():
            if _is_scalar(value) and not is_custom:
                scalars.append((name, tuple(value) if isinstance(value, list) else value))
            elif value is not None:
                tensors += [(name, TensorLayout.of(view)) for view in leaves(value, View)]
        return cls(
            kind=f"custom {operation.kind}" if is_custom else operation.kind,
            tensors=tuple(tensors),
            scalars=tuple(scalars),
            results=tuple(TensorLayout.of(view) for view in operation.results if view),
            flops=flops(operation),
            bytes_moved=bytes_moved(operation),
            is_pointwise=torch.Tag.pointwise in operation.tags,
        )

    def tensor(self, *names: str) -> TensorLayout | None:
        """Return the first tensor that was passed under one of these names."""
        return next((layout for name, layout in self.tensors if name in names), None)

    def required(self, name: str) -> TensorLayout:
        """Return a tensor that this operator always takes."""
        tensor = self.tensor(name)
        assert tensor, f"{self.kind} has no tensor named {name}."
        return tensor

    def scalar(self, name: str, default: Any = None) -> Any:
        return next((value for other, value in self.scalars if other == name), default)


def _all_arguments(operation: Operation) -> dict[str, Any]:
    passed = operation.named_arguments()
    operator = operation.operator
    if isinstance(operator, ExternKernel):
        return passed
    return {name: parameter_default(operator, name) for name in parameter_names(operator)} | passed


def _is_scalar(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int) for item in value)
    if isinstance(value, float):
        return math.isfinite(value)  # JSON has no infinity, and no cost depends on one.
    return isinstance(value, int | str)
