"""How much of the GPU a kernel can fill, from its launch geometry and the card's limits."""

import math
from dataclasses import dataclass

from ..runs.run import Device, Kernel

# From CUDA's occupancy calculator: a T4 or RTX 20, an RTX 30, Orin, an RTX 40, Thor, an RTX 50, Spark.
_BLOCK_SLOTS = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24, (11, 0): 24, (12, 0): 24, (12, 1): 24}
_THREADS_A_SLOT = 64  # True of the cards that are not listed, and the best guess for a Run that has no capability.
_WARP = 32


@dataclass(frozen=True)
class Footprint:
    blocks: int
    sms: int  # The card's.
    shares: dict[str, float]  # What one block takes of each of an SM's resources.

    @property
    def limit(self) -> str:
        """The resource that an SM runs out of first."""
        return max(self.shares, key=self.shares.__getitem__)

    @property
    def blocks_per_sm(self) -> int:
        return max(int(1 / self.shares[self.limit] + 1e-9), 1)

    @property
    def waves(self) -> float:
        """Its blocks over the number of them that the card can hold at once."""
        return self.blocks / (self.sms * self.blocks_per_sm)

    @property
    def empty_sms(self) -> int:
        return max(self.sms - self.blocks, 0)

    def held(self) -> dict[str, float]:
        """What it takes of the SMs that it loads least, of those that it uses at all."""
        resident = min(max(self.blocks // self.sms, 1), self.blocks_per_sm)
        return {resource: resident * share for resource, share in self.shares.items()}

    def shuts_out(self, other: "Footprint") -> str | None:
        """The resource for lack of which no SM can take a block of `other`, if there is one."""
        needed = {resource: share + other.shares.get(resource, 0.0) for resource, share in self.held().items()}
        scarcest = max(needed, key=needed.__getitem__)
        return scarcest if not self.empty_sms and needed[scarcest] > 1 + 1e-9 else None


def footprint(kernel: Kernel, device: Device) -> Footprint | None:
    if not (kernel.grid and kernel.block and device.sm_count and device.threads_per_sm):
        return None
    threads = math.ceil(max(math.prod(kernel.block), 1) / _WARP) * _WARP
    slots = _BLOCK_SLOTS.get(device.compute_capability or (0, 0), max(device.threads_per_sm // _THREADS_A_SLOT, 1))
    shares = {"block slots": 1 / slots, "threads": threads / device.threads_per_sm}
    if device.registers_per_sm:
        shares["registers"] = (kernel.registers or 0) * threads / device.registers_per_sm
    if device.shared_bytes_per_sm:
        shares["shared memory"] = (kernel.shared_bytes or 0) / device.shared_bytes_per_sm
    return Footprint(math.prod(kernel.grid), device.sm_count, shares)


def fill(kernel: Kernel, device: Device) -> float | None:
    found = footprint(kernel, device)
    return None if found is None else min(found.waves, 1.0)
