"""Find out by trial whether other kernels are faster on this GPU than the operations that they would replace."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..device import ranks
from ..device.readiness import compute_capability
from ..device.torch_private import spin
from ..tape.tape import ExternKernel, Operation, View, map_leaves, tensor_over
from .loading import load_kernels

_log = logging.getLogger(__name__)

_MAX_TIME_RATIO = 0.95  # In a near tie PyTorch's kernels stay, so that noise seldom decides.
_MEASURED_CAPABILITY = (9, 0)  # H100 and H200.
_CALLS_PER_TIMING = 4
_TIMINGS = 3
# About 1.5 ms for each operation, in which the host queues all its calls. The host's speed then does not count.
_HEAD_START_CYCLES = 3 * 10**6

_known_times_us: dict[tuple[object, ...], float] = {}


def needs_trial(device: torch.device) -> bool:
    """Return whether the GPU is of another architecture than the one that the rules' conditions were measured on."""
    return device.type == "cuda" and compute_capability(device) != _MEASURED_CAPABILITY


def is_faster(replacements: Sequence[Operation], originals: Sequence[Operation], device: torch.device) -> bool:
    """Return whether the replacements fit the GPU and take less time. All ranks get the same answer."""
    ratio = math.inf
    if not load_kernels(replacements, device):
        ratio = time_us(replacements, device) / time_us(originals, device)
    ratio = ranks.max_over_ranks(ratio)
    _log.info("%s takes %.2f times as long as %s.", replacements[-1].label, ratio, originals[0].name)
    return ratio <= _MAX_TIME_RATIO


def signature_of(operation: Operation) -> str:
    """Return a text that is the same for operations that run the same kernels on the same shapes."""
    arguments = map_leaves(operation.args, View, lambda view: replace(view, buffer=0))
    return repr((operation.kind, isinstance(operation.operator, ExternKernel), arguments))


def time_us(operations: Sequence[Operation], device: torch.device) -> float:
    """Return the GPU's time for the operations, one after the other. It is measured once for each set of shapes."""
    key = device, *map(signature_of, operations)
    if key not in _known_times_us:
        _known_times_us[key] = _measure_us(operations, device)
    return _known_times_us[key]


def random_arguments(operation: Operation, device: torch.device) -> Any:
    """Return arguments for the operation, with random tensors that are the same on every call."""
    generator = torch.Generator(device).manual_seed(0)

    def random_like(view: View) -> Tensor:
        values = torch.empty(view.byte_range[1] // view.dtype.itemsize, dtype=view.dtype, device=device)
        values = values.normal_(generator=generator) if values.is_floating_point() else values.zero_()
        return tensor_over(values.untyped_storage(), view)

    return map_leaves(operation.args, View, random_like)


@torch.no_grad()
def _measure_us(operations: Sequence[Operation], device: torch.device) -> float:
    arguments = [random_arguments(operation, device) for operation in operations]

    def run() -> None:
        for operation, args in zip(operations, arguments, strict=True):
            operation.operator(*args, **operation.kwargs)

    run()  # cuDNN chooses its engine.
    times_ms = []
    for _ in range(_TIMINGS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        spin(_HEAD_START_CYCLES * len(operations))
        start.record()
        for _ in range(_CALLS_PER_TIMING):
            run()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return min(times_ms) * 1e3 / _CALLS_PER_TIMING
