"""What keeps batch-parallel on a CPU from being as many times as fast as it has workers."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from ..runs.run import ONE_THREAD, Run
from .overlap import overlap_of


@dataclass(frozen=True)
class Scaling:
    workers: int
    over_one_thread: float
    serial_over_one_thread: float  # PyTorch's own threads.
    ceiling: float  # Over one thread, if the workers neither merged nor waited.
    cores_worth: float | None
    shares_us: dict[str, float]  # They add up to the traced step.
    layers_us: dict[str, tuple[float, float]]  # One thread on the whole batch, and a worker on its shard.


def scaling_of(run: Run) -> Scaling | None:
    result = run.result("batch-parallel")
    alone, serial = run.peer(ONE_THREAD), run.baseline
    if not (result and result.timeline and alone and serial):
        return None
    workers = result.fragments
    shards = [kernel for kernel in result.timeline if kernel.fragment is not None]
    shard_us: dict[int | None, float] = defaultdict(float)
    layer_us: dict[str, float] = defaultdict(float)
    for kernel in shards:
        shard_us[kernel.fragment] += kernel.duration_us
        layer_us[kernel.layer or ""] += kernel.duration_us / workers
    layers_us = {layer: (alone.layers_us[layer], cost) for layer, cost in layer_us.items() if layer in alone.layers_us}
    mean_us = fmean(shard_us.values() or [0.0])
    ideal_us = min(sum(whole for whole, _ in layers_us.values()) / workers, mean_us)
    shares_us = {
        "a perfect share of the work": ideal_us,
        "small layers, shared cores and caches": mean_us - ideal_us,
        "imbalance": max(shard_us.values(), default=0.0) - mean_us,
        "merge and update": sum(k.duration_us for k in result.timeline if k.fragment is None) / workers,
    }
    shares_us["waking and waiting"] = max(overlap_of(result.timeline).span_us - sum(shares_us.values()), 0.0)
    return Scaling(
        workers=workers,
        over_one_thread=alone.step_ms / result.step_ms,
        serial_over_one_thread=alone.step_ms / serial.step_ms,
        ceiling=alone.step_ms / (mean_us / 1e3 or result.step_ms),
        cores_worth=alone.cores_worth,
        shares_us=shares_us,
        layers_us=layers_us,
    )
