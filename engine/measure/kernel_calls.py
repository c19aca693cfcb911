"""One call of a Lanework kernel, taken out of its tape so that it can be timed alone and under other tilings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ..device.streams import capturing
from ..kernels.chains import launch as chains
from ..kernels.chains.source import ChainKernel
from ..kernels.channelwise import biases
from ..kernels.convolution import pointwise
from ..kernels.convolution.depthwise import DepthwiseWindow
from ..kernels.registry import TUNABLE_KERNELS
from ..kernels.tiling import POINTWISE_KEYS, Tiling, TilingKey, force_tiling
from ..kernels.transformer import gelu, layer_norm
from ..tape.tape import Operation, View, leaves, map_leaves, tensor_over
from ..tape.work import bytes_moved
from .timing import time_block_ms

_CALLS_PER_GRAPH = 6
_REPLAYS_PER_TIMING = 2
_TIMINGS = 3
_BUFFER_SETS = 2
# The optional tensors that make a kernel do more, and the words for them.
_VARIANT_WORDS = {
    "residual": "residual",
    "saved": "saved activation",
    "preactivation_gradient": "stored gradient",
    "result_16_bit": "16-bit result",
}

BufferSet = dict[int, torch.UntypedStorage]


@dataclass(frozen=True)
class KernelCall:
    """A kernel and its arguments. Calls that differ only in which buffers they use are equal."""

    kind: str
    signature: str  # The arguments as text, which can be hashed.
    sizes: tuple[int, ...]  # Of its first tensor.
    variant: str  # What else it does, such as "relu, residual".
    bytes_moved: int  # With each input read once, and each result written once.
    args: tuple[Any, ...] = field(compare=False)

    @classmethod
    def of(cls, operation: Operation) -> "KernelCall":
        buffers = list(dict.fromkeys(view.buffer for view in operation.views()))
        args = map_leaves(operation.args, View, lambda view: replace(view, buffer=buffers.index(view.buffer)))
        return cls(
            kind=operation.kind,
            signature=repr(args),
            sizes=next(operation.views()).sizes,
            variant=_describe_variant(operation),
            bytes_moved=bytes_moved(operation),
            args=args,
        )

    @property
    def tiling_key(self) -> TilingKey:
        if chain := next(leaves(self.args, ChainKernel), None):
            return chains.tiling_key_of(chain)
        return TUNABLE_KERNELS[self.kind].tiling_key

    @property
    def size(self) -> int:
        """The size that the kernel's tiling is chosen by."""
        if self.tiling_key == "layer norm backward":
            return self.sizes[-1]
        window = next((argument for argument in self.args if isinstance(argument, DepthwiseWindow)), None)
        return window.size if window else math.prod(self.sizes)

    def random_buffers(self, device: torch.device) -> list[BufferSet]:
        """Return sets of buffers for calls to take in turn. A small call then finds its data in L2, as in a step."""
        elements: dict[int, int] = {}
        dtypes: dict[int, torch.dtype] = {}
        for view in leaves(self.args, View):
            elements[view.buffer] = max(view.byte_range[1] // view.dtype.itemsize, elements.get(view.buffer, 0))
            dtypes[view.buffer] = view.dtype
        return [
            {buffer: _random(count, dtypes[buffer], device).untyped_storage() for buffer, count in elements.items()}
            for _ in range(_BUFFER_SETS)
        ]

    def run(self, buffers: BufferSet, tiling: Tiling | None) -> None:
        """Launch the kernel on these buffers, with this tiling or, for None, its own."""
        args = map_leaves(self.args, View, lambda view: tensor_over(buffers[view.buffer], view))
        with force_tiling(tiling):
            if shape := self._partial_sums_shape(args):
                args = (*args[:-1], args[-1].new_empty(shape))
            TUNABLE_KERNELS[self.kind].operator(*args)

    def time_us(self, buffer_sets: Sequence[BufferSet], tiling: Tiling | None, device: torch.device) -> float:
        """Return the time per call in a CUDA graph of several calls, so that the gap between two kernels counts too."""
        graph = torch.cuda.CUDAGraph()
        with capturing(graph, device):
            for index in range(_CALLS_PER_GRAPH):
                self.run(buffer_sets[index % len(buffer_sets)], tiling)
        graph_ms = median(time_block_ms(graph.replay, _REPLAYS_PER_TIMING, device) for _ in range(_TIMINGS))
        return graph_ms * 1e3 / _CALLS_PER_GRAPH

    def _partial_sums_shape(self, args: tuple[Any, ...]) -> tuple[int, int] | None:
        """Return the shape of the kernel's last argument if that holds partial sums, as it depends on the tiling."""
        if (chain := next(leaves(args, ChainKernel), None)) and chain.sum_count:
            return chains.partial_sums_shape(chain, args[-1].device)
        if self.tiling_key == "bias gradient":
            return biases.partial_sums_shape(self.sizes, args[-1].device)
        if self.tiling_key in POINTWISE_KEYS:
            return pointwise.partial_sums_shape(self.tiling_key, args[-2].shape, args[-1].device)
        if self.tiling_key == "gelu backward":
            return gelu.partial_sums_shape(self.sizes, args[-1].device)
        if self.tiling_key == "layer norm backward":
            named = dict(zip(layer_norm.layer_norm_backward.parameters, args, strict=True))
            rows, row_length = named["mean"].numel(), named["weight"].numel()
            return layer_norm.partial_sums_shape(rows, row_length, named["sum_count"], args[-1].device)
        return None


def _describe_variant(operation: Operation) -> str:
    named = operation.named_arguments()
    words = [operation.role] if operation.operator is chains.fused_chain and operation.role else []
    if activation := named.get("activation"):
        words.append(activation if isinstance(activation, str) else "leaky relu")
    words += [word for name, word in _VARIANT_WORDS.items() if named.get(name)]
    tensor_count = len(named.get("terms") or named.get("gradients") or ())
    if tensor_count > 1:
        words.append(f"{tensor_count} tensors")
    if window := named.get("window"):
        words.append(f"window {window[0]}, stride {window[1]}")
    return ", ".join(words)


def _random(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return random values, which are positive because some are variances."""
    return (torch.rand(count, device=device) + 0.5).to(dtype)
