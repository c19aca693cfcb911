"""Runs `cudnn.benchmark` for the convolutions to which cuDNN's heuristic gives a very slow algorithm.

Each thread keeps the algorithm that it first used for a shape, and the user's threads have run these convolutions
already. So they are launched from a thread of their own, which also leaves eager PyTorch's choices as they were.
"""

import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..device.cudnn_flags import cudnn_flags
from ..kernels.launching import sm_count
from ..kernels.speed_trial import random_arguments, signature_of, time_us
from ..tape.tape import ExternKernel, Operation, Tape, leaves
from ..tape.work import CONVOLUTIONS, bytes_moved, flops
from .rewrite import rewrite

_log = logging.getLogger(__name__)

# A rough time for a convolution, from rates that are typical of recent GPUs.
_FLOPS_PER_SM_AND_US = 3e6
_BYTES_PER_SM_AND_US = 2e4
_LATENCY_US = 8.0
_SLOW_FACTOR = 2.5
_MAX_BENCHMARKED = 24  # Each takes a tenth of a second or more.
_MAX_TIME_RATIO = 0.9
_TF32_ERROR = 2**-11


@rewrite(changes_rounding=True)
def benchmark_slow_convolutions(tape: Tape) -> Tape:
    """Give the slowest convolutions the algorithm that times fastest, where that clearly beats the heuristic's."""
    if not _can_benchmark(tape.device):
        return tape
    positions: dict[str, list[int]] = defaultdict(list)  # Of the convolutions that have the same shapes.
    for position, operation in enumerate(tape.operations):
        is_fixed = isinstance(operation.operator, ExternKernel) or operation.origin.keeps_kernel
        if operation.kind in CONVOLUTIONS and not is_fixed:
            positions[signature_of(operation)].append(position)

    def lost_us(alike: list[int]) -> float:
        operation = tape.operations[alike[0]]
        return len(alike) * (time_us([operation], tape.device) - _SLOW_FACTOR * _usual_us(operation, tape.device))

    operations = list(tape.operations)
    for alike in sorted(positions.values(), key=lost_us, reverse=True)[:_MAX_BENCHMARKED]:
        if lost_us(alike) > 0 and _is_faster_benchmarked(operations[alike[0]], tape.device):
            for position in alike:
                operations[position] = _on_own_thread(operations[position], tape.device)
    return replace(tape, operations=tuple(operations))


def _can_benchmark(device: torch.device) -> bool:
    """With `benchmark` set, PyTorch does this itself. With `deterministic`, no timing may decide the rounding."""
    cudnn = torch.backends.cudnn
    return device.type == "cuda" and bool(cudnn.enabled and not (cudnn.benchmark or cudnn.deterministic))


def _usual_us(convolution: Operation, device: torch.device) -> float:
    on_one_sm_us = max(flops(convolution) / _FLOPS_PER_SM_AND_US, bytes_moved(convolution) / _BYTES_PER_SM_AND_US)
    return _LATENCY_US + on_one_sm_us / sm_count(device)


def _is_faster_benchmarked(convolution: Operation, device: torch.device) -> bool:
    heuristic_us = time_us([convolution], device)
    benchmarked = _on_own_thread(convolution, device)
    with cudnn_flags(benchmark=True):
        benchmarked_us = time_us([benchmarked], device)
    _log.info("%s takes %.0f µs, and %.0f µs benchmarked.", convolution.label, heuristic_us, benchmarked_us)
    return benchmarked_us <= _MAX_TIME_RATIO * heuristic_us and _agree(convolution, benchmarked, device)


@torch.no_grad()
def _agree(convolution: Operation, benchmarked: Operation, device: torch.device) -> bool:
    """Return whether the results are within one rounding error. A fast algorithm may be coarser, and fail the check."""
    arguments = random_arguments(benchmarked, device)
    expected, actual = (leaves(operation.operator(*arguments), Tensor) for operation in (convolution, benchmarked))
    return all(
        (one.float() - other).norm() <= max(torch.finfo(one.dtype).eps / 2, _TF32_ERROR) * one.float().norm()
        for one, other in zip(expected, actual, strict=True)
    )


def _on_own_thread(convolution: Operation, device: torch.device) -> Operation:
    streams = torch.get_device_module(device)

    def launch(stream: Any, args: tuple[Any, ...]) -> Any:
        with streams.stream(stream), torch.no_grad():
            return convolution.operator(*args)

    def run(*args: Any) -> Any:
        return _benchmarking_thread().submit(launch, streams.current_stream(device), args).result()

    arguments = convolution.named_arguments()
    kernel = ExternKernel(convolution.kind, run, tuple(arguments), flops=flops(convolution))
    return replace(convolution, operator=kernel, args=tuple(arguments.values()), kwargs={})


@cache
def _benchmarking_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="lanework-cudnn")
