"""One call of a Lanework kernel, cut out of its tape, so that it can be timed alone and under other tilings."""

import math
from dataclasses import dataclass, field, replace
from itertools import count
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ..kernels import biases, gelu, layer_norm
from ..kernels.depthwise import Window
from ..kernels.registry import KERNELS
from ..kernels.tiling import Tiling, Work, tiled_by
from ..tape.tape import Operation, View, leaves, map_leaves, tensor_over
from ..tape.work import bytes_moved
from .timing import time_block_ms

_CALLS, _REPEATS = 6, 3


@dataclass(frozen=True)
class KernelCall:
    """Calls that differ only in which buffers they use are equal."""

    kind: str
    text: str  # Its arguments.
    sizes: tuple[int, ...]  # Of its first tensor.
    variant: str  # What else it does, such as "relu, residual".
    bytes_moved: int  # Each input read once, and each result written once.
    args: tuple[Any, ...] = field(compare=False)

    @classmethod
    def of(cls, operation: Operation) -> "KernelCall":
        numbers = dict(zip(dict.fromkeys(view.buffer for view in operation.views()), count()))
        args = map_leaves(operation.args, View, lambda view: replace(view, buffer=numbers[view.buffer]))
        named = operation.named_arguments()
        terms = len(named.get("terms") or named.get("gradients") or ())
        words = [
            named.get("activation"),
            *(name for name in ("residual", "saved", "inner", "narrow") if named.get(name)),
        ]
        words += [f"{terms} tensors"] * (terms > 1)
        if window := named.get("window"):
            words.append("window {}, stride {}".format(*window))
        sizes = next(operation.views()).sizes
        return cls(operation.kind, repr(args), sizes, ", ".join(filter(None, words)), bytes_moved(operation), args)

    @property
    def work(self) -> Work:
        return KERNELS[self.kind][1]

    @property
    def size(self) -> int:
        """What its tiling is chosen by."""
        if self.work == "layer norm backward":
            return self.sizes[-1]
        return next((one.size for one in self.args if isinstance(one, Window)), math.prod(self.sizes))

    def tensors(self, device: torch.device) -> list[dict[int, torch.UntypedStorage]]:
        """Random buffers for each of several calls. A small call then finds its data in L2, as it does in a step."""
        sizes: dict[int, tuple[int, torch.dtype]] = {}
        for view in leaves(self.args, View):
            values = max(view.byte_range[1] // view.dtype.itemsize, sizes.get(view.buffer, (0,))[0])
            sizes[view.buffer] = values, view.dtype
        return [{buffer: _random(*size, device).untyped_storage() for buffer, size in sizes.items()} for _ in range(2)]

    def run(self, buffers: dict[int, torch.UntypedStorage], tiling: Tiling | None) -> None:
        args = map_leaves(self.args, View, lambda view: tensor_over(buffers[view.buffer], view))
        with tiled_by(tiling):
            if sizes := self._partial_sizes(args):
                args = *args[:-1], args[-1].new_empty(sizes)
            KERNELS[self.kind][0](*args)

    def _partial_sizes(self, args: tuple[Any, ...]) -> tuple[int, int] | None:
        """How many partial sums a kernel hands on depends on the tiling."""
        if self.work == "bias gradient":
            return biases.partial_sizes(self.args[0][0], args[-1].device)
        if self.work == "gelu backward":
            return gelu.partial_sizes(self.sizes, args[-1].device)
        if self.work == "layer norm backward":
            return layer_norm.partial_sizes(args[2].numel(), args[4].numel(), args[-2], args[-1].device)
        return None

    def time_us(
        self, tensors: list[dict[int, torch.UntypedStorage]], tiling: Tiling | None, device: torch.device
    ) -> float:
        """In a CUDA graph of several calls in a row, so the gap between two kernels counts too."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            graph.capture_begin()
            for index in range(_CALLS):
                self.run(tensors[index % len(tensors)], tiling)
            graph.capture_end()
        return median(time_block_ms(graph.replay, 2, device) for _ in range(_REPEATS)) * 1e3 / _CALLS


def _random(values: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Positive, since some are variances."""
    return (torch.rand(values, device=device) + 0.5).to(dtype)
