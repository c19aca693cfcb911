"""Explain why batch-parallel on a CPU does not scale linearly with its number of workers."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from ..runs.run import ONE_THREAD, Run
from .overlap import overlap_of


@dataclass(frozen=True)
class Scaling:
    workers: int
    over_one_thread: float  # The measured speedup.
    serial_over_one_thread: float  # The speedup from PyTorch's own intra-op threads.
    ceiling: float  # The speedup over one thread if the workers neither merged gradients nor waited.
    cores_worth: float | None  # The speedup of all cores over one, on independent matrix products.
    shares_us: dict[str, float]  # Where the traced step's time went.
    layers_us: dict[str, tuple[float, float]]  # For one thread on the whole batch, and one worker on its shard.


def scaling_of(run: Run) -> Scaling | None:
    """Return how batch-parallel scaled, or None unless the run traced it and also timed a single thread."""
    result = run.result("batch-parallel")
    one_thread, serial = run.peer(ONE_THREAD), run.baseline
    if not (result and result.timeline and one_thread and serial):
        return None
    workers = result.fragments
    shard_kernels = [kernel for kernel in result.timeline if kernel.fragment is not None]
    shard_us: dict[int | None, float] = defaultdict(float)
    worker_layers_us: dict[str, float] = defaultdict(float)
    for kernel in shard_kernels:
        shard_us[kernel.fragment] += kernel.duration_us
        worker_layers_us[kernel.layer or ""] += kernel.duration_us / workers
    layers_us = {
        layer: (one_thread.layers_us[layer], cost_us)
        for layer, cost_us in worker_layers_us.items()
        if layer in one_thread.layers_us
    }
    mean_shard_us = fmean(shard_us.values() or [0.0])
    ideal_us = min(sum(whole_us for whole_us, _ in layers_us.values()) / workers, mean_shard_us)
    merge_us = sum(kernel.duration_us for kernel in result.timeline if kernel.fragment is None) / workers
    shares_us = {
        "a perfect share of the work": ideal_us,
        "small layers, shared cores and caches": mean_shard_us - ideal_us,
        "imbalance": max(shard_us.values(), default=0.0) - mean_shard_us,
        "merge and update": merge_us,
    }
    shares_us["waking and waiting"] = max(overlap_of(result.timeline).span_us - sum(shares_us.values()), 0.0)
    return Scaling(
        workers=workers,
        over_one_thread=one_thread.step_ms / result.step_ms,
        serial_over_one_thread=one_thread.step_ms / serial.step_ms,
        ceiling=one_thread.step_ms / (mean_shard_us / 1e3 or result.step_ms),
        cores_worth=one_thread.cores_worth,
        shares_us=shares_us,
        layers_us=layers_us,
    )
