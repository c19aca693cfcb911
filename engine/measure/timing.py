"""Times steps in interleaved rounds, and computes speedups with confidence intervals."""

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

_BLOCK_MS = 25.0  # In each round, a step is repeated for about this long.
_BLOCKS_PER_ESTIMATE = 4
_MIN_ROUNDS = 6
_MAX_ROUNDS = 15
_BUDGET_S = 6.0  # Once this is spent, timing stops as soon as it has the minimum of rounds.


def time_block_ms(step: Work, count: int, device: torch.device) -> float:
    """Return the mean time of `count` steps in a row."""
    if device.type != "cuda":
        started = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - started) * 1e3 / count
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    step()  # Keeps the GPU busy while the first timed step is launched, as it is in training.
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def steps_in(duration_ms: float, step: Work, device: torch.device) -> int:
    """Warm the step up, and return how many steps fill `duration_ms`. Every rank gets the same count."""
    step()
    synchronize(device)
    return math.ceil(ranks.max_over_ranks(duration_ms / time_block_ms(step, 1, device)))


def time_rounds(
    steps: Mapping[Name, Work],
    device: torch.device,
    on_round: Callable[[float], None] = lambda done: None,
    *,
    brief: bool = False,
) -> dict[Name, list[float]]:
    """Return each step's time, in ms, in each of several rounds.

    Every round times all the steps, in a rotating order, so that a drifting clock or another program affects them
    equally. `on_round` gets the fraction that is done. `brief` stops after the minimum of rounds.
    """
    many_cpu_threads = device.type == "cpu" and torch.get_num_threads() > 2
    steps_per_block: dict[Name, int] = {}
    needs_untimed_step: set[Name] = set()
    for name, step in steps.items():
        count = steps_in(_BLOCKS_PER_ESTIMATE * _BLOCK_MS, step, device)
        steps_per_block[name] = math.ceil(count / _BLOCKS_PER_ESTIMATE)
        # The previous block's threads spin on for a while and take cores, which matters unless a step is long.
        if many_cpu_threads and count > 1:
            needs_untimed_step.add(name)
    rounds_ms: dict[Name, list[float]] = {name: [] for name in steps}
    order = list(steps)
    started = time.perf_counter()
    for rounds_done in range(1, _MAX_ROUNDS + 1):
        for name in order:
            if name in needs_untimed_step:
                steps[name]()
            rounds_ms[name].append(time_block_ms(steps[name], steps_per_block[name], device))
        order = [*order[1:], order[0]]
        budget_spent = ranks.max_over_ranks(time.perf_counter() - started) / _BUDGET_S
        towards_early_stop = min(budget_spent, rounds_done / _MIN_ROUNDS, 1.0)
        on_round(max(rounds_done / _MAX_ROUNDS, towards_early_stop))
        if rounds_done >= _MIN_ROUNDS and (brief or budget_spent >= 1):
            break
    return rounds_ms


def typical_ms(rounds_ms: Sequence[float]) -> float:
    """Return the geometric mean, with which the mean speedup is exactly the ratio of two step times."""
    return geometric_mean(rounds_ms)


def speedup_interval(baseline_ms: Sequence[float], rounds_ms: Sequence[float]) -> tuple[float, float]:
    """Return a 95% Student's t interval for the speedup, from its logarithm in each round."""
    log_speedups = [math.log(baseline / measured) for baseline, measured in zip(baseline_ms, rounds_ms, strict=True)]
    count = len(log_speedups)
    mean = fmean(log_speedups)
    margin = float(stdtrit(count - 1, 0.975)) * stdev(log_speedups) / math.sqrt(count)
    return math.exp(mean - margin), math.exp(mean + margin)


def paired_timing(rounds_ms: Sequence[float], baseline_ms: Sequence[float] | None) -> dict[str, object]:
    """Return the fields of a Timing, including the speedup if a baseline was timed in the same rounds."""
    timing: dict[str, object] = {"step_ms": typical_ms(rounds_ms), "rounds_ms": tuple(rounds_ms)}
    if baseline_ms:
        timing["speedup"] = typical_ms(baseline_ms) / typical_ms(rounds_ms)
        timing["speedup_interval"] = speedup_interval(baseline_ms, rounds_ms)
    return timing
