"""Measures how long each operation of a tape takes when it runs alone.

The profiler is not used: once started, it slows every later launch, which would inflate the measured speedups.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from statistics import median

import torch

from ..planning.placement import one_lane
from ..runtime.cuda_graph import CudaGraphExecutor
from ..runtime.threads import ThreadExecutor
from ..tape.effects import operation_graph
from ..tape.tape import Tape
from .timing import time_block_ms

GpuReservation = Callable[[], AbstractContextManager[object]]  # Keeps other processes off the GPU within its block.

_REPEATS = 3
_MIN_COST_US = 0.1


def measure_costs_us(tape: Tape, reserve_gpu: GpuReservation = nullcontext) -> list[float]:
    """Return each operation's time. The tape really runs, so the caller must restore the training state afterwards."""
    return _cuda_costs_us(tape, reserve_gpu) if tape.device.type == "cuda" else _cpu_costs_us(tape)


def _cpu_costs_us(tape: Tape) -> list[float]:
    repeats_us = []
    with ThreadExecutor(tape, one_lane(operation_graph(tape))) as executor:
        for _ in range(_REPEATS):
            executor.step()
            repeats_us.append([(end - start) / 1e3 for start, end in executor.spans_ns])
    return [median(times) for times in zip(*repeats_us, strict=True)]


def _cuda_costs_us(tape: Tape, reserve_gpu: GpuReservation) -> list[float]:
    """Time the gaps between CUDA events in a single-stream graph, and subtract what the events themselves add."""
    plan = one_lane(operation_graph(tape))
    with CudaGraphExecutor(tape, plan) as executor, reserve_gpu():
        without_events_us = time_block_ms(executor.step, _REPEATS, tape.device) * 1e3
    # An external event becomes a node of the graph, and so can be timed after a replay.
    start_events = [torch.cuda.Event(enable_timing=True, external=True) for _ in tape.operations]
    end_event = torch.cuda.Event(enable_timing=True)
    repeats_us = []
    with (
        CudaGraphExecutor(tape, plan, lambda launch: start_events[launch.operation].record()) as executor,
        reserve_gpu(),
    ):
        executor.step()
        for _ in range(_REPEATS):
            executor.step()
            end_event.record()
            end_event.synchronize()
            repeats_us.append([start.elapsed_time(end) * 1e3 for start, end in pairwise([*start_events, end_event])])
    gaps_us = [median(times) for times in zip(*repeats_us, strict=True)]
    overhead_us = max(sum(gaps_us) - without_events_us, 0.0) / len(gaps_us)
    return [max(gap - overhead_us, _MIN_COST_US) for gap in gaps_us]
