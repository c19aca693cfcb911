"""Works out the shapes, strides and dtypes that an operator's CUDA kernel would return.

PyTorch's meta kernels do most of it. `cuda_layouts.py` has rules for where they are missing, or differ from CUDA.
"""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import Operator, has_cpu_kernel, operator_name, parameter_names, storage_identity
from ...tape.tape import View, leaves, map_leaves
from .cuda_layouts import RULES

_META = torch.device("meta")


class NoLayout(Enum):
    VIEW = "Its result shares memory with an argument, so it costs nothing to run."
    NEEDS_VALUES = "Its result depends on values, or it has no meta kernel, or its arguments are wrong."


@dataclass(frozen=True)
class NewResult:
    """A tensor that the operator allocates."""

    view: View
    size_bytes: int


@dataclass(frozen=True)
class InputResult:
    """An argument that the operator returns."""

    position: int  # Among the tensors in its arguments.
    sizes: torch.Size


class LayoutCache:
    """Meta kernels are mostly slow Python, and a step repeats few calls many times."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}

    def results_of(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the operator's results with a NewResult or an InputResult for each tensor, or else a NoLayout."""
        key = operator, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values()))
        if key not in self._known:
            self._known[key] = _infer(operator, args, kwargs)
        return self._known[key]

    @staticmethod
    @cache
    def runs_on_cpu(operator: Operator) -> bool:
        """Return whether the CPU can compute the operator's values."""
        return has_cpu_kernel(operator) and operator_name(operator) != "_fused_rms_norm"


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1, 1.0 and True are equal, but promote to different dtypes.


def _infer(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.data_dependent_output in operator.tags:
        return NoLayout.NEEDS_VALUES
    name = operator_name(operator)
    if name.startswith(("_fused_", "_foreach_", "_amp_")) and name.endswith("_") and name != "_amp_update_scale_":
        return None  # These update hundreds of tensors in place, and return nothing.
    inputs: list[Tensor] = []

    def on_meta(tensor: Tensor) -> Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META))
        return inputs[-1]

    args = map_leaves(args, Tensor, on_meta)
    kwargs = {key: map_leaves(value, Tensor, on_meta) for key, value in kwargs.items()}
    if "device" in parameter_names(operator)[len(args) :]:
        kwargs["device"] = _META
    if kwargs.get("generator") is not None:
        kwargs["generator"] = None
    try:
        results = RULES.get(operator, operator)(*args, **kwargs)
    except Exception:  # noqa: BLE001 - the CPU's kernel runs instead, and raises the error if it is the caller's.
        return NoLayout.NEEDS_VALUES

    positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    input_storages = set(map(storage_identity, inputs))
    for tensor in leaves(results, Tensor):
        if tensor.layout != torch.strided:
            return NoLayout.NEEDS_VALUES
        if id(tensor) not in positions and storage_identity(tensor) in input_storages:
            return NoLayout.VIEW

    def describe(tensor: Tensor) -> NewResult | InputResult:
        if id(tensor) in positions:
            return InputResult(positions[id(tensor)], tensor.shape)
        view = View.of(tensor)
        return NewResult(view, view.byte_range[1] if view.count else 0)

    return map_leaves(tuple(results) if isinstance(results, tuple) else results, Tensor, describe)
