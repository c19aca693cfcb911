"""The step as a user would run it without Lanework: in a loop, or in one hand-captured CUDA graph."""

import torch
from torch import Tensor

from ..workloads.trainer import Trainer


class EagerExecutor:
    def __init__(self, trainer: Trainer, fragments: int = 1) -> None:
        self._trainer, self._fragments = trainer, fragments
        self._loss: Tensor | None = None

    def step(self) -> None:
        self._loss = self._trainer.step(self._fragments)

    def outputs(self) -> list[Tensor | None]:
        return [self._loss, *self._trainer.gradients()]

    def close(self) -> None:
        self._loss = None
        self._trainer.zero_grad()


class PlainGraphExecutor:
    """PyTorch's own recipe for whole-network capture. It shares no code with the tape."""

    def __init__(self, trainer: Trainer) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                trainer.step()
        torch.cuda.current_stream().wait_stream(side)
        trainer.zero_grad()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side):
            loss = trainer.step()
        self._outputs = [loss, *trainer.gradients()]
        trainer.zero_grad()

    def step(self) -> None:
        self._graph.replay()

    def outputs(self) -> list[Tensor | None]:
        return self._outputs

    def close(self) -> None:
        self._outputs = []
        self._graph.reset()
