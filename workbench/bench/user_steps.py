"""A training step as a user would write it, capture it and time it. The loops and zoo suites share these."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from lanework.engine.device.cudnn_flags import cudnn_flags
from lanework.engine.device.hardware import is_out_of_memory, synchronize
from lanework.engine.device.streams import capturing, work_stream
from lanework.engine.errors import RunError, first_line
from lanework.engine.spec.settings import DTYPE_NAMES, Precision
from lanework.engine.workloads.turns import MOMENTUM

from .gpu_sharing import ShareGpu

_TIMING_ROUNDS = 5
_ROUND_S = 0.15
_WARM_UP_CALLS = 4


class UncapturableStepError(RunError):
    """The step runs, but not inside a CUDA graph's capture."""


def make_optimizer(name: str, parameters: Iterable[Tensor], learning_rate: float, *, fused: bool = False) -> Optimizer:
    """Return an optimizer with PyTorch's defaults, as most users make it, or a fused one that a graph can capture."""
    parameters = list(parameters)
    if name == "sgd":
        return SGD(parameters, lr=learning_rate, momentum=MOMENTUM, fused=fused or None)
    return AdamW(parameters, lr=learning_rate, fused=fused or None, capturable=fused and parameters[0].is_cuda)


def make_step(
    compute_loss: Callable[..., Tensor], optimizer: Optimizer, device: torch.device, precision: Precision
) -> Callable[..., Tensor]:
    """Return a function that takes a batch, trains on it, and returns the loss."""
    device_type = device.type
    is_mixed = precision != "fp32"
    dtype = getattr(torch, DTYPE_NAMES[precision]) if is_mixed else None

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device_type, dtype, enabled=is_mixed):
            loss = compute_loss(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def capture_whole_step(
    step: Callable[[], Tensor], optimizer: Optimizer, device: torch.device, share: ShareGpu
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Warm the step up, and return its CUDA graph and its static loss. The warm-up really trains.

    The GPU is shared while the first calls compile, but not while `cudnn.benchmark` chooses the algorithms.
    """
    graph = torch.cuda.CUDAGraph()

    def warm_up() -> None:
        torch.cuda.synchronize(device)
        with torch.cuda.stream(work_stream(device)), torch.autograd.set_multithreading_enabled(False):
            for _ in range(2):
                step()
        torch.cuda.synchronize(device)

    def choose_algorithms_and_capture() -> Tensor:
        with torch.cuda.device(device), cudnn_flags(benchmark=True):
            warm_up()
            optimizer.zero_grad()
            torch.cuda.empty_cache()
            try:
                with capturing(graph, device), torch.autograd.set_multithreading_enabled(False):
                    return step()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise UncapturableStepError(f"The step cannot be captured whole: {first_line(error)}") from error

    warm_up()
    share(False)
    # Each thread remembers the algorithm that it first chose for a convolution, so choosing again needs a new thread.
    with ThreadPoolExecutor(1) as new_thread:
        static_loss = new_thread.submit(choose_algorithms_and_capture).result()
    share(True)
    return graph, static_loss


def time_on_host_ms(call: Callable[[], object], device: torch.device) -> float:
    """Return the time per call, as the median of a few rounds."""

    def mean_ms(count: int) -> float:
        synchronize(device)
        started = time.perf_counter()
        for _ in range(count):
            call()
        synchronize(device)
        return (time.perf_counter() - started) * 1e3 / count

    mean_ms(_WARM_UP_CALLS)  # An audit that fell due while other workers were being timed happens here.
    calls_per_round = math.ceil(_ROUND_S * 1e3 / mean_ms(_WARM_UP_CALLS))
    return median(mean_ms(calls_per_round) for _ in range(_TIMING_ROUNDS))
