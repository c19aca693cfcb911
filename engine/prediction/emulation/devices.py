"""Sends what a step asks of "cuda" to the CPU, and computes a deferred tensor before Python reads its memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...device.patches import intercept
from ...device.torch_private import during_backward
from ...tape.tape import leaves
from .values import ValueTracker

_CPU = torch.device("cpu")
# These read a tensor's memory without dispatching an operator.
_READS_MEMORY = {
    *("tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__", "apply_", "map_", "map2_"),
    *("tensor", "new_tensor", "tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"),
}


@contextmanager
def cpu_for_cuda(values: ValueTracker) -> Iterator[None]:
    mode = _DeviceMode(values)
    with mode, during_backward(mode), intercept(torch.autocast, "__init__", _init_autocast):
        yield


class _DeviceMode(TorchFunctionMode):
    def __init__(self, values: ValueTracker) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name in _READS_MEMORY:
            self._values.compute(tensor for tensor in leaves(args, Tensor) if tensor.layout == torch.strided)
        elif name == "to":
            args = (args[0], *(_CPU if _is_gpu(argument) else argument for argument in args[1:2]), *args[2:])
        if _is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        return func(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    """A bare number is a GPU's index. A script that suits a Mac too may have chosen "mps" there."""
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(("cuda", "mps")))


def _init_autocast(
    original: Callable[..., None], self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        device_type = "cpu"
        dtype = dtype or (torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16)
    original(self, device_type, dtype, *args, **kwargs)
