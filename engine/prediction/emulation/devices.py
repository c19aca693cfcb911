"""Sends what a step asks of "cuda" to the CPU, and computes a deferred tensor before Python reads its memory.

`torch.cuda.is_available()` and a tensor's `device` stay as they are, so code that suits any device needs nothing here.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...capture.source_lines import Owner, owner_of
from ...device.patches import intercept, replaced
from ...device.torch_private import during_backward, intercepting_cuda_start
from ...tape.tape import leaves
from .values import ValueTracker

_CPU = torch.device("cpu")
_GENERATOR = torch.Generator
# These read memory without dispatching an operator: that of their first argument, or that of the sizes after it.
_READS_VALUES = {"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__", "apply_", "map_", "map2_", "tensor"}
_READS_SIZES = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
_TENSOR_TYPES = [f"{name}Tensor" for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool")]
_STREAM_API = ("Stream", "Event", "stream", "current_stream")  # The plan, and not the step, decides on streams.
# Functions that change nothing in a recording, and what each returns.
_IGNORED_CALLS = [
    (Tensor, "record_stream", None),
    (torch.cuda, "set_device", None),
    (torch.cuda, "synchronize", None),
    (torch.cuda, "current_device", 0),
    (torch.cuda.device, "__enter__", None),
    (torch.cuda.device, "__exit__", False),
    (torch.cuda.nvtx, "range_push", 0),
    (torch.cuda.nvtx, "range_pop", 0),
]


@contextmanager
def cpu_for_cuda(values: ValueTracker) -> Iterator[None]:
    mode = _DeviceMode(values)
    contexts = [
        mode,
        during_backward(mode),
        intercept(torch.autocast, "__init__", _init_autocast),
        intercepting_cuda_start(_refuse_cuda),
        replaced(torch, "Generator", _CpuGenerator),
        *(replaced(torch.cuda, name, getattr(torch, name)) for name in _TENSOR_TYPES),
        *(replaced(torch.cuda, name, getattr(torch.cpu, name)) for name in _STREAM_API),
        *(intercept(owner, name, partial(_ignore, result)) for owner, name, result in _IGNORED_CALLS),
    ]
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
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
        if name == "__get__" and getattr(func, "__self__", None) is Tensor.is_cuda:
            return _is_called_by_user()  # PyTorch and other libraries would go on to use the GPU.
        if name in _READS_VALUES or name in _READS_SIZES:
            read = args[:1] if name in _READS_VALUES else args[1:]
            self._values.compute(tensor for tensor in leaves(read, Tensor) if tensor.layout == torch.strided)
        elif name == "to" and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], _CPU, *args[2:])
        elif name == "type" and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(".cuda.", "."), *args[2:])
        if _is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        return func(*args, **kwargs)


class _CpuGeneratorType(type):
    def __call__(cls, device: Any = _CPU) -> torch.Generator:
        return _GENERATOR(_CPU if _is_gpu(device) else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _GENERATOR)


class _CpuGenerator(metaclass=_CpuGeneratorType):
    """Stands in for the class `torch.Generator`, whose constructor no mode sees."""


def _is_gpu(device: object) -> bool:
    """A bare number is a GPU's index. A script that suits a Mac too may have chosen "mps" there."""
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(("cuda", "mps")))


def _is_called_by_user() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return owner_of(frame.f_code.co_filename) is Owner.USER


def _init_autocast(
    original: Callable[..., None], self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        device_type = "cpu"
        dtype = dtype or (torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16)
    original(self, device_type, dtype, *args, **kwargs)


def _ignore(result: object, /, *args: Any, **kwargs: Any) -> object:
    return result


def _refuse_cuda(original: Callable[[], None]) -> NoReturn:
    raise RuntimeError("this needs a real GPU, and a prediction has none. Do it only if torch.cuda.is_available()")
