"""The step as a user would run it without Lanework: in a loop, or in one hand-captured CUDA graph."""

import torch

from ..capture.step import Step
from ..runtime.executor import Executor


class EagerExecutor(Executor):
    def __init__(self, step: Step) -> None:
        self._step = step

    def step(self) -> None:
        self.outputs = {}  # As `zero_grad` would, this frees the last gradients first.
        self.outputs = self._step.run()


class PlainGraphExecutor(Executor):
    """PyTorch's own recipe for whole-network capture. It shares no code with the tape."""

    def __init__(self, step: Step) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step.run()
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side):
            self.outputs = step.run()

    def step(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        super().close()
        self._graph.reset()
