"""What each operation of a tape costs when it runs alone.

The profiler is not used: once started it slows every later launch, and that would flatter the speedups.
"""

from itertools import pairwise
from statistics import median

import torch

from ..planning.placement import one_lane
from ..runtime.cuda_graph import CudaGraphExecutor
from ..runtime.threads import ThreadExecutor
from ..tape.effects import operation_graph
from ..tape.tape import Tape
from .timing import time_block_ms

_REPEATS = 3
_LEAST_US = 0.1


def measure_costs_us(tape: Tape) -> list[float]:
    """The tape really runs, so call this within `Step.preserved`."""
    return _cuda_costs_us(tape) if tape.device.type == "cuda" else _cpu_costs_us(tape)


def _cpu_costs_us(tape: Tape) -> list[float]:
    repeats = []
    with ThreadExecutor(tape, one_lane(operation_graph(tape))) as executor:
        for _ in range(_REPEATS):
            executor.step()
            repeats.append([(end - start) / 1e3 for start, end in executor.spans_ns])
    return [median(times) for times in zip(*repeats, strict=True)]


def _cuda_costs_us(tape: Tape) -> list[float]:
    """Time the gaps between events in a one-lane graph, less what the events themselves add."""
    plan = one_lane(operation_graph(tape))
    with CudaGraphExecutor(tape, plan) as executor:
        bare_us = time_block_ms(executor.step, _REPEATS, tape.device) * 1e3
    events = [torch.cuda.Event(enable_timing=True, external=True) for _ in tape.operations]
    last = torch.cuda.Event(enable_timing=True)
    repeats = []
    with CudaGraphExecutor(tape, plan, lambda launch: events[launch.operation].record()) as executor:
        executor.step()
        for _ in range(_REPEATS):
            executor.step()
            last.record()
            last.synchronize()
            repeats.append([start.elapsed_time(end) * 1e3 for start, end in pairwise([*events, last])])
    gaps_us = [median(times) for times in zip(*repeats, strict=True)]
    overhead_us = max(sum(gaps_us) - bare_us, 0.0) / len(gaps_us)
    return [max(gap - overhead_us, _LEAST_US) for gap in gaps_us]
