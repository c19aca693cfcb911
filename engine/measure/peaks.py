"""The best rates that the device reaches, measured on one large convolution, matrix product and copy."""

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
from ..errors import LaneworkError
from ..runs.folders import home, slug
from ..runs.run import Peaks
from ..runs.run_file import write_atomically
from ..spec.settings import DTYPE_NAMES, Precision
from .timing import time_block_ms

_REPEATS = 3
_KEPT_S = 24 * 3600
_WORTH_S, _WORTH_ROUNDS = 0.05, 9
_STACK = 8  # So many products in a call leave the interpreter lock free nearly all the time.


@cache
def measure_peaks(device: torch.device, precision: Precision) -> Peaks:
    """A GPU's are kept for a day, so that one reading on a busy card does not last. A CPU's vary too much to keep."""
    if device.type != "cuda":
        return _measure_peaks(device, precision)
    tf32 = f"{torch.backends.cuda.matmul.allow_tf32:d}{torch.backends.cudnn.allow_tf32:d}"
    card = torch.cuda.get_device_properties(device).uuid
    path = home() / "cache" / f"peaks-{card}-{precision}-{tf32}-{slug(torch.__version__)}.json"
    with suppress(OSError, ValidationError):
        if time.time() - path.stat().st_mtime < _KEPT_S:
            return Peaks.model_validate_json(path.read_bytes())
    peaks = _measure_peaks(device, precision)
    with suppress(LaneworkError):  # A cache that cannot be written only costs time.
        write_atomically(path, peaks.model_dump_json().encode())
    return peaks


def _measure_peaks(device: torch.device, precision: Precision) -> Peaks:
    side, channels, copied = (4096, 512, 2**28) if device.type == "cuda" else (512, 64, 2**25)
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        dtype = getattr(torch, DTYPE_NAMES[precision])
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    def per_us(amount: int, work: Callable[[], object]) -> float:
        return amount / 1e3 / min(time_block_ms(work, 2, device) for _ in range(_REPEATS))

    matrix, source = random(side, side), torch.zeros(2, copied, dtype=torch.uint8, device=device)
    images, weight = (
        random(*shape).contiguous(memory_format=torch.channels_last)
        for shape in ((side // 64, channels, 28, 28), (channels, channels, 3, 3))
    )
    return Peaks(
        convolution_flops_per_us=per_us(
            18 * images.numel() * channels, lambda: functional.conv2d(images, weight, padding=1)
        ),
        product_flops_per_us=per_us(2 * side**3, lambda: matrix @ matrix),
        bytes_per_us=per_us(2 * copied, lambda: source[0].copy_(source[1])),
    )


def measure_cores_worth(cores: int) -> float:
    """How many times one core's arithmetic so many get done at once. Hyperthreads count for about half."""
    matrix = torch.ones(192, 192)  # Small enough for each core's own cache.

    def rate(start: Barrier) -> float:
        torch.get_num_threads()  # A thread settles its core count when it first asks for it.
        result, products = matrix @ matrix, 0
        start.wait()
        started = time.perf_counter()
        while (elapsed_s := time.perf_counter() - started) < _WORTH_S:
            torch.bmm(matrix.expand(_STACK, -1, -1), result.expand(_STACK, -1, -1))
            products += 1
        return products / elapsed_s

    with using_cores(1), ThreadPoolExecutor(cores) as threads:
        rounds = [[sum(threads.map(rate, [Barrier(n)] * n)) for n in (1, cores)] for _ in range(_WORTH_ROUNDS)]
    return median(together / alone for alone, together in rounds)
