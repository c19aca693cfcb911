"""Time cuDNN's engines on random operands, alone and side by side."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import torch

from ...device.streams import capturing, work_stream
from .engines import FIRST, RESULT, SECOND, ConvolutionProblem, CudnnEngine

_LAUNCHES_PER_GRAPH = 5
_TIMED_REPLAYS = 3
# TF32 and Winograd engines stay well within this relative error. An engine that misreads a layout does not.
_TOLERANCE = 0.02


@cache
def alone_us(engine: CudnnEngine) -> float | None:
    """Return the engine's time, or None if its result differs from PyTorch's."""
    first, second, result = _random_tensors(engine.problem)
    engine.launch(first, second, result, engine.workspace())
    expected = engine.problem.compute_with_pytorch(first, second).float()
    return together_us([engine]) if (result - expected).norm() <= _TOLERANCE * expected.norm() else None


def together_us(engines: Sequence[CudnnEngine]) -> float:
    """Return the time from starting all the engines, each on its own stream, until the last one ends."""
    device = engines[0].problem.device
    arguments = [(*_random_tensors(engine.problem), engine.workspace()) for engine in engines]
    streams = [work_stream(device, number) for number in range(len(engines))]
    main_stream, *side_streams = streams
    graph = torch.cuda.CUDAGraph()
    with capturing(graph, device):
        for _ in range(_LAUNCHES_PER_GRAPH):
            for stream in side_streams:
                stream.wait_stream(main_stream)
            for engine, stream, tensors in zip(engines, streams, arguments, strict=True):
                with torch.cuda.stream(stream):
                    engine.launch(*tensors)
            for stream in side_streams:
                main_stream.wait_stream(stream)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3 / _LAUNCHES_PER_GRAPH


def _random_tensors(problem: ConvolutionProblem) -> list[torch.Tensor]:
    generator = torch.Generator(problem.device).manual_seed(0)
    return [problem.empty(index).normal_(generator=generator) for index in (FIRST, SECOND, RESULT)]
