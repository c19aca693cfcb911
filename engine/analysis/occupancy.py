"""How much of the GPU a kernel can fill, from its launch geometry and the card's limits."""

import math

from ..results import Device, Kernel

_MOST_BLOCKS_PER_SM = 32
_WARP = 32


def fill(kernel: Kernel, device: Device) -> float | None:
    """Its blocks over the number of such blocks that the card can hold at once, up to 1."""
    if not (kernel.grid and kernel.block and device.sm_count and device.threads_per_sm):
        return None
    threads = math.ceil(max(math.prod(kernel.block), 1) / _WARP) * _WARP
    limits = [_MOST_BLOCKS_PER_SM, device.threads_per_sm // threads]
    if kernel.registers and device.registers_per_sm:
        limits.append(device.registers_per_sm // (kernel.registers * threads))
    if kernel.shared_bytes and device.shared_bytes_per_sm:
        limits.append(device.shared_bytes_per_sm // kernel.shared_bytes)
    return min(math.prod(kernel.grid) / (device.sm_count * max(min(limits), 1)), 1.0)
