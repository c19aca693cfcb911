"""The best rates that the device reaches, measured on one large convolution, matrix product and copy."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import median
from threading import Barrier

import torch
from torch.nn import functional

from ..device.hardware import using_cores
from ..runs.run import Peaks
from ..spec.settings import DTYPE_NAMES, Precision
from .timing import time_block_ms

_REPEATS = 3
_WORTH_S, _WORTH_ROUNDS = 0.05, 9
_STACK = 8  # So many products in a call leave the interpreter lock free nearly all the time.


@cache
def measure_peaks(device: torch.device, precision: Precision) -> Peaks:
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
