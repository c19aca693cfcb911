"""Estimate how much of the GPU a kernel can fill, from its launch configuration and the GPU's limits."""

import math
from dataclasses import dataclass

from ..runs.run import Device, Kernel

# The most blocks per SM, by compute capability, from CUDA's occupancy calculator.
_BLOCK_SLOTS = {
    (7, 5): 16,  # T4, RTX 20
    (8, 6): 16,  # RTX 30
    (8, 7): 16,  # Orin
    (8, 9): 24,  # RTX 40
    (11, 0): 24,  # Thor
    (12, 0): 24,  # RTX 50
    (12, 1): 24,  # Spark
}
_THREADS_PER_SLOT = 64  # True of the GPUs that are not listed, and the best estimate if the capability is unknown.
_WARP_SIZE = 32

# Under +partitioned: how many SMs lane 0 has, and how many the other lanes share.
PartitionSms = tuple[int, int]


@dataclass(frozen=True)
class Footprint:
    """What a kernel's blocks need of the SMs that it may run on."""

    blocks: int
    sms: int  # The whole GPU's, or those of the kernel's partition.
    shares: dict[str, float]  # The share of each of an SM's resources that one block takes.

    @property
    def limit(self) -> str:
        """The resource that an SM runs out of first."""
        return max(self.shares, key=self.shares.__getitem__)

    @property
    def blocks_per_sm(self) -> int:
        return max(int(1 / self.shares[self.limit] + 1e-9), 1)

    @property
    def waves(self) -> float:
        """The number of blocks, divided by the number that its SMs can hold at once."""
        return self.blocks / (self.sms * self.blocks_per_sm)

    @property
    def empty_sms(self) -> int:
        return max(self.sms - self.blocks, 0)

    @property
    def active_share(self) -> float:
        """The share of its SMs that get at least one block."""
        return 1 - self.empty_sms / self.sms

    def resident_shares(self) -> dict[str, float]:
        """Return the share of each resource that the kernel holds on the least loaded of the SMs that it uses."""
        resident_blocks = min(max(self.blocks // self.sms, 1), self.blocks_per_sm)
        return {resource: resident_blocks * share for resource, share in self.shares.items()}

    def blocking_resource(self, other: "Footprint") -> str | None:
        """Return the resource that leaves no SM with room for a block of `other`, or None if there is room."""
        if self.empty_sms:
            return None
        needed = {name: share + other.shares.get(name, 0.0) for name, share in self.resident_shares().items()}
        scarcest = max(needed, key=needed.__getitem__)
        return scarcest if needed[scarcest] > 1 + 1e-9 else None


def footprint(kernel: Kernel, device: Device, partition_sms: PartitionSms | None = None) -> Footprint | None:
    """Return a kernel's footprint, or None if its launch configuration or the SMs that it ran on are unknown."""
    if not (kernel.grid and kernel.block and device.sm_count and device.threads_per_sm):
        return None
    sms = device.sm_count
    if partition_sms:
        if kernel.lane is None:
            return None
        sms = partition_sms[0] if kernel.lane == 0 else partition_sms[1]
    threads = math.ceil(max(math.prod(kernel.block), 1) / _WARP_SIZE) * _WARP_SIZE
    default_slots = max(device.threads_per_sm // _THREADS_PER_SLOT, 1)
    slots = _BLOCK_SLOTS.get(device.compute_capability or (0, 0), default_slots)
    shares = {"block slots": 1 / slots, "threads": threads / device.threads_per_sm}
    if device.registers_per_sm:
        shares["registers"] = (kernel.registers or 0) * threads / device.registers_per_sm
    if device.shared_bytes_per_sm:
        shares["shared memory"] = (kernel.shared_bytes or 0) / device.shared_bytes_per_sm
    return Footprint(blocks=math.prod(kernel.grid), sms=sms, shares=shares)


def fill(kernel: Kernel, device: Device, partition_sms: PartitionSms | None = None) -> float | None:
    """Return the share of the GPU, or of the kernel's partition, that its blocks fill. None if that is unknown."""
    usage = footprint(kernel, device, partition_sms)
    return None if usage is None else min(usage.waves, 1.0)
