"""Timing engines on random operands, alone and side by side."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import torch

from .engines import CudnnEngine, Problem

_LAUNCHES, _REPLAYS = 5, 3
# TF32 and Winograd engines stay well inside this; an engine that misreads a layout does not.
_TOLERANCE = 0.02


@cache
def alone_us(engine: CudnnEngine) -> float | None:
    """None for an engine whose result is not PyTorch's."""
    first, second, result = _operands(engine.problem)
    engine.launch(first, second, result, engine.workspace())
    expected = engine.problem.by_pytorch(first, second).float()
    return together_us([engine]) if (result - expected).norm() <= _TOLERANCE * expected.norm() else None


def together_us(engines: Sequence[CudnnEngine]) -> float:
    """From starting them all, a stream each, to the end of the last."""
    arguments = [(*_operands(engine.problem), engine.workspace()) for engine in engines]
    origin, *others = streams = [torch.cuda.Stream() for _ in engines]
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(origin):
        graph.capture_begin(capture_error_mode="thread_local")
        for _ in range(_LAUNCHES):
            for stream in others:
                stream.wait_stream(origin)
            for engine, stream, tensors in zip(engines, streams, arguments, strict=True):
                with torch.cuda.stream(stream):
                    engine.launch(*tensors)
            for stream in others:
                origin.wait_stream(stream)
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3 / _LAUNCHES


def _operands(problem: Problem) -> list[torch.Tensor]:
    generator = torch.Generator(problem.device).manual_seed(0)
    return [problem.empty(index).normal_(generator=generator) for index in range(3)]
