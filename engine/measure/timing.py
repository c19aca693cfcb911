"""Work times from interleaved rounds, and speedups with their intervals."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, geometric_mean, stdev
from typing import TypeVar

import torch
from scipy.special import stdtrit

from ..device import ranks
from ..device.hardware import synchronize

Name = TypeVar("Name")
Work = Callable[[], object]

_BLOCK_MS = 25.0
_ROUNDS, _FEWEST_ROUNDS, _BUDGET_S = 15, 6, 6.0


def time_block_ms(step: Work, count: int, device: torch.device) -> float:
    """The mean time of `count` steps in a row."""
    if device.type != "cuda":
        started = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - started) * 1e3 / count
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step()  # Keeps the GPU busy while the first timed step is launched, as it is in training.
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def steps_in(duration_ms: float, step: Work, device: torch.device) -> int:
    """How many steps last that long. It warms the step up too."""
    step()
    synchronize(device)
    return math.ceil(ranks.agreed(duration_ms / time_block_ms(step, 1, device)))


def time_rounds(
    steps: Mapping[Name, Work],
    device: torch.device,
    on_round: Callable[[float], None] = lambda done: None,
    *,
    brief: bool = False,
) -> dict[Name, list[float]]:
    """Time one after another, round after round, so that a drifting clock or neighbour touches all alike."""
    longer = {key: steps_in(4 * _BLOCK_MS, step, device) for key, step in steps.items()}
    counts = {key: math.ceil(count / 4) for key, count in longer.items()}
    settling = {
        key for key, count in longer.items() if count > 1 and device.type == "cpu" and torch.get_num_threads() > 2
    }
    rounds_ms: dict[Name, list[float]] = {key: [] for key in steps}
    order, started = list(steps), time.perf_counter()
    for done in range(1, _ROUNDS + 1):
        for key in order:
            if key in settling:
                steps[key]()  # The last one's threads spin on for a while, and would take this one's cores.
            rounds_ms[key].append(time_block_ms(steps[key], counts[key], device))
        order = [*order[1:], order[0]]
        spent = ranks.agreed(time.perf_counter() - started) / _BUDGET_S
        on_round(max(done / _ROUNDS, min(spent, done / _FEWEST_ROUNDS, 1.0)))
        if done >= _FEWEST_ROUNDS and (brief or spent >= 1):
            break
    return rounds_ms


def typical_ms(rounds_ms: Sequence[float]) -> float:
    """The geometric mean, which makes a speedup exactly the ratio of two step times."""
    return geometric_mean(rounds_ms)


def speedup_interval(baseline_ms: Sequence[float], rounds_ms: Sequence[float]) -> tuple[float, float]:
    """A 95% Student-t interval for the ratio, from its logarithm in each paired round."""
    logs = [math.log(base / own) for base, own in zip(baseline_ms, rounds_ms, strict=True)]
    margin = float(stdtrit(len(logs) - 1, 0.975)) * stdev(logs) / math.sqrt(len(logs))
    return math.exp(fmean(logs) - margin), math.exp(fmean(logs) + margin)


def paired_timing(rounds_ms: Sequence[float], baseline_ms: Sequence[float] | None) -> dict[str, object]:
    """The fields of a Timing."""
    timing: dict[str, object] = {"step_ms": typical_ms(rounds_ms), "rounds_ms": tuple(rounds_ms)}
    if baseline_ms:
        timing["speedup"] = typical_ms(baseline_ms) / typical_ms(rounds_ms)
        timing["speedup_interval"] = speedup_interval(baseline_ms, rounds_ms)
    return timing
