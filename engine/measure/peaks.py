"""The device's peak rates, measured on one large convolution, one matrix product and one copy."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from statistics import median
from threading import Barrier

import torch
from pydantic import ValidationError
from torch.nn import functional

from ..device.hardware import using_cores
from ..device.tf32 import convolution_uses_tf32, matmul_uses_tf32
from ..errors import LaneworkError
from ..runs.folders import home, slug
from ..runs.run import Peaks
from ..runs.run_file import write_atomically
from ..spec.settings import DTYPE_NAMES, Precision
from .timing import time_block_ms

_REPEATS = 3
_CACHE_LIFETIME_S = 24 * 3600
_SCALING_ROUND_S = 0.05
_SCALING_ROUNDS = 9
_PRODUCTS_PER_CALL = 8  # Enough work in one call that the GIL is free nearly all the time.


def measure_peaks(device: torch.device, precision: Precision) -> Peaks:
    """Return the device's peak rates under the current TF32 settings.

    A GPU's are cached on disk, but only for a day, so that one reading on a busy card does not stay. A CPU's vary too
    much to keep beyond this process.
    """
    return _cached_peaks(device, precision, f"{matmul_uses_tf32():d}{convolution_uses_tf32():d}")


@cache
def _cached_peaks(device: torch.device, precision: Precision, tf32_key: str) -> Peaks:
    if device.type != "cuda":
        return _measure_peaks(device, precision)
    uuid = torch.cuda.get_device_properties(device).uuid
    path = home() / "cache" / f"peaks-{uuid}-{precision}-{tf32_key}-{slug(torch.__version__)}.json"
    with suppress(OSError, ValidationError):
        if time.time() - path.stat().st_mtime < _CACHE_LIFETIME_S:
            return Peaks.model_validate_json(path.read_bytes())
    torch.cuda.empty_cache()  # Or the measurement's large tensors would add to all that a step has left cached.
    peaks = _measure_peaks(device, precision)
    with suppress(LaneworkError):  # A cache that cannot be written only costs time.
        write_atomically(path, peaks.model_dump_json().encode())
    return peaks


def _measure_peaks(device: torch.device, precision: Precision) -> Peaks:
    on_gpu = device.type == "cuda"
    matrix_size = 4096 if on_gpu else 512
    channels = 512 if on_gpu else 64
    copied_bytes = 2**28 if on_gpu else 2**25
    dtype = getattr(torch, DTYPE_NAMES[precision])
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    def rate_per_us(amount: int, work: Callable[[], object]) -> float:
        best_ms = min(time_block_ms(work, 2, device) for _ in range(_REPEATS))
        return amount / 1e3 / best_ms

    matrix = random(matrix_size, matrix_size)
    memory = torch.zeros(2, copied_bytes, dtype=torch.uint8, device=device)
    images = random(matrix_size // 64, channels, 28, 28).contiguous(memory_format=torch.channels_last)
    weight = random(channels, channels, 3, 3).contiguous(memory_format=torch.channels_last)
    convolution_flops = 2 * 3 * 3 * images.numel() * channels
    return Peaks(
        convolution_flops_per_us=rate_per_us(convolution_flops, lambda: functional.conv2d(images, weight, padding=1)),
        product_flops_per_us=rate_per_us(2 * matrix_size**3, lambda: matrix @ matrix),
        bytes_per_us=rate_per_us(2 * copied_bytes, lambda: memory[0].copy_(memory[1])),
    )


def measure_core_scaling(cores: int) -> float:
    """Return the throughput of `cores` threads as a multiple of one thread's. Hyperthreads count for about half."""
    matrix = torch.ones(192, 192)  # Small enough for each core's own cache.

    def calls_per_s(start: Barrier) -> float:
        torch.get_num_threads()  # A thread fixes its core count when it first asks for it.
        product = matrix @ matrix
        calls = 0
        start.wait()
        started = time.perf_counter()
        while (elapsed_s := time.perf_counter() - started) < _SCALING_ROUND_S:
            torch.bmm(matrix.expand(_PRODUCTS_PER_CALL, -1, -1), product.expand(_PRODUCTS_PER_CALL, -1, -1))
            calls += 1
        return calls / elapsed_s

    ratios = []
    with using_cores(1), ThreadPoolExecutor(cores) as threads:
        for _ in range(_SCALING_ROUNDS):
            alone = sum(threads.map(calls_per_s, [Barrier(1)]))
            together = sum(threads.map(calls_per_s, [Barrier(cores)] * cores))
            ratios.append(together / alone)
    return median(ratios)
