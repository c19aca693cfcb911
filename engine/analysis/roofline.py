"""Whether an operation is bound by compute or by memory: its measured rates against the device's measured peaks."""

from typing import NamedTuple

from ..runs.run import Bound, Peaks

STRAINED = 0.1  # Below this share of both peaks, an operation mostly waits for its launch and its loads.


class Strain(NamedTuple):
    """Shares of the peak rates. A cache can lift the second above 1."""

    compute: float
    memory: float

    @property
    def bound(self) -> Bound:
        return "latency" if max(self) < STRAINED else "compute" if self.compute > self.memory else "memory"


def strain_of(name: str, flops: int, bytes_moved: int, cost_us: float, peaks: Peaks) -> Strain:
    peak = peaks.convolution_flops_per_us if name.startswith("convolution") else peaks.product_flops_per_us
    cost_us = max(cost_us, 1.0)  # No kernel is shorter, whatever was left after taking off the events' overhead.
    return Strain(flops / cost_us / peak, bytes_moved / cost_us / peaks.bytes_per_us)
