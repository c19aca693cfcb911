"""Workarounds for PyTorch bugs that give wrong results.

There is one: PyTorch issue 188344, in torch 2.11. On CUDA, padded average pooling gets a wrong gradient if its input
is channels-last. The workaround overrides that operator's kernel, below autograd and every dispatch mode. So eager
steps, tape replays and Inductor's fallbacks all get the right gradient, no other operator is slowed, and a tape still
holds a single `avg_pool2d_backward` for the pooling rule to match.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from ..tape.tape import Operation
from .rule import PyTorchBug

_AVG_POOL_BACKWARD = torch.ops.aten.avg_pool2d_backward

# Both are keyed by device type. The dispatcher is global, so all threads share them.
_overrides: dict[str, torch.library.Library] = {}
_open_contexts: Counter[str] = Counter()
_lock = Lock()


def correct_pytorch_bugs(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which PyTorch's known wrong results on this device are right, on every thread.

    It changes nothing where PyTorch has no such bug, and may be nested. It must enclose the backward pass, and
    whatever rewrites, captures or replays a tape of the step, so enter it once around all of those.
    """
    if device.type in _overrides or _has_pooling_bug(device):
        return _override_avg_pool_backward(device.type)
    return nullcontext()


@contextmanager
def _override_avg_pool_backward(device_type: str) -> Iterator[None]:
    with _lock:
        if device_type not in _overrides:
            _overrides[device_type] = torch.library.Library("aten", "IMPL", device_type.upper())
            with warnings.catch_warnings(action="ignore"):  # PyTorch warns of every override.
                _overrides[device_type].impl("avg_pool2d_backward", _avg_pool_backward, allow_override=True)
        _open_contexts[device_type] += 1
    try:
        yield
    finally:
        with _lock:
            _open_contexts[device_type] -= 1
            if not _open_contexts[device_type]:
                del _overrides[device_type]  # A Library unregisters its kernels when its last reference goes.


def _avg_pool_backward(
    grad_output: Tensor,
    images: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    *options: Any,
) -> Tensor:
    """Compute `aten.avg_pool2d_backward`, in the NCHW layout wherever the channels-last kernel would be wrong."""

    def run_pytorch_kernel(pooled_input: Tensor) -> Tensor:
        # The `out=` overload is registered separately, so calling it does not come back here.
        return _AVG_POOL_BACKWARD.grad_input(
            grad_output, pooled_input, kernel_size, stride, padding, *options, grad_input=images.new_empty(0)
        )

    if not _triggers_pooling_bug(images.stride(), padding):
        return run_pytorch_kernel(images)
    # The kernel reads only its input's shape and layout, so the values need no copy.
    grad_input = run_pytorch_kernel(images.new_empty(images.shape))
    return torch.empty_like(grad_input, memory_format=torch.channels_last).copy_(grad_input)


def _triggers_pooling_bug(strides: Sequence[int], padding: Sequence[int]) -> bool:
    """PyTorch goes by the order of the strides, so one channel or a slice of channels-last images counts too."""
    return any(padding) and len(strides) == 4 and 0 < strides[1] <= strides[3] <= strides[2]


@cache
def _has_pooling_bug(device: torch.device) -> bool:
    """Return whether the two layouts get different gradients. It must not be called while the kernel is overridden."""

    def gradient(images: Tensor) -> Tensor:
        return _AVG_POOL_BACKWARD.default(images, images, [3, 3], [1, 1], [1, 1], False, True, None)

    images = torch.arange(32, dtype=torch.float32, device=device).view(1, 2, 4, 4)
    return not torch.allclose(gradient(images), gradient(images.contiguous(memory_format=torch.channels_last)))


def _is_wrong_pooling_gradient(operation: Operation, device: torch.device) -> bool:
    return (
        operation.operator == _AVG_POOL_BACKWARD.default
        and _triggers_pooling_bug(operation.argument("self").strides, operation.argument("padding"))
        and device.type not in _overrides
        and _has_pooling_bug(device)
    )


AVG_POOL_GRADIENT_BUG = PyTorchBug(
    affects=_is_wrong_pooling_gradient,
    corrected=partial(_override_avg_pool_backward, "cuda"),
    note="This PyTorch gives padded average pooling a wrong gradient on channels-last images (PyTorch issue 188344), "
    "in your own step and in every schedule that keeps its kernels. Upgrade PyTorch, or do not use channels-last.",
    maths_note="its average pooling has the right gradient, so it is checked against eager with that bug corrected",
)
