"""Classify an operation as compute- or memory-bound, by comparing its rates with the device's measured peaks."""

from typing import NamedTuple

from ..runs.run import Bound, Peaks

_LATENCY_BOUND_SHARE = 0.1  # Below this share of both peaks, an operation mostly waits for its launch and its loads.


class PeakShares(NamedTuple):
    """An operation's arithmetic and memory rates, as shares of the peaks. Cache hits can lift `memory` above 1."""

    compute: float
    memory: float

    @property
    def bound(self) -> Bound:
        if max(self.compute, self.memory) < _LATENCY_BOUND_SHARE:
            return "latency"
        return "compute" if self.compute > self.memory else "memory"


def peak_shares(name: str, flops: int, bytes_moved: int, cost_us: float, peaks: Peaks) -> PeakShares:
    """Return the shares of the device's peak rates that an operation reached."""
    peak = peaks.convolution_flops_per_us if name.startswith("convolution") else peaks.product_flops_per_us
    cost_us = max(cost_us, 1.0)  # No kernel is shorter, though subtracting the timing overhead may say so.
    return PeakShares(flops / cost_us / peak, bytes_moved / cost_us / peaks.bytes_per_us)
