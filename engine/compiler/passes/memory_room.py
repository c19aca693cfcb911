"""Decides whether a module's CUDA graphs leave the rest of the script enough GPU memory.

Eagerly, the loss, the optimizer and an evaluation all reuse the memory of the activations. A graph keeps that memory
for itself. What the script needs outside the module is unknown, so all that it has ever needed must still fit.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...device.hardware import has_room_for, memory_limit_bytes
from ...runtime.cuda_graph import GraphPool

_FRAGMENTATION = 1.15
_MAX_NEED_OVER_GRAPHS = 3
_LARGE_SHARE = 0.02  # Of the GPU's memory.


class MemoryRoom:
    def __init__(self, device: torch.device) -> None:
        """Make it at the start of a forward pass, once the script has taken a few eager steps."""
        self._device = device
        self._temporary_bytes = 0
        self._largest_batch = 1  # In elements.
        self.is_worth_checking = False  # A check takes as long as a small module's call.
        if device.type == "cuda":
            self._temporary_bytes = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
            self.is_worth_checking = self._temporary_bytes > _LARGE_SHARE * memory_limit_bytes(device)

    def note_batch(self, tensors: Iterable[Tensor]) -> None:
        """Note a batch whose needs the script's peak includes."""
        self._largest_batch = max(self._largest_batch, _elements(tensors))

    def could_hold_graphs(self) -> bool:
        """Return whether a capture is worth beginning. Its graphs will take about as much as an eager step does."""
        return self._has_room_for_steps(2)

    def fits_eager_call(self, tensors: Iterable[Tensor] = ()) -> bool:
        """Return whether the script could take an eager step on this batch, beside all graphs."""
        growth = max(_elements(tensors) / self._largest_batch, 1)  # Attention's activations are quadratic in it.
        return self._has_room_for_steps(_FRAGMENTATION * growth ** (2 if torch.is_grad_enabled() else 1))

    def _has_room_for_steps(self, count: float) -> bool:
        if self._device.type != "cuda":
            return True
        device = self._device
        graph_bytes = GraphPool.total_bytes()
        needed_bytes: float = self._temporary_bytes
        if torch.backends.cudnn.benchmark:  # Trying algorithms takes what is free, so the peak says little.
            needed_bytes = min(needed_bytes, _MAX_NEED_OVER_GRAPHS * graph_bytes)
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) - graph_bytes
        return has_room_for(int(count * needed_bytes) - max(cached_bytes, 0), device)


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
