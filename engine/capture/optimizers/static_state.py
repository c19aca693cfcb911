"""Keep an optimizer's state at fixed addresses.

A tape holds the addresses of the state's tensors, but `load_state_dict` replaces those tensors. So each has a static
buffer, into which a replacement is copied.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...device.torch_private import has_views, storage_use_count


@dataclass
class _StaticState:
    buffer: Tensor
    alias: Tensor  # The optimizer's tensor that last shared the buffer's memory.


# All replays that step an optimizer share these, even replays of different functions.
_STATIC_STATE: WeakKeyDictionary[Optimizer, dict[tuple[Tensor, str], _StaticState]] = WeakKeyDictionary()


@torch.no_grad()
def static_buffer_for(optimizer: Optimizer, parameter: Tensor, key: str) -> Tensor | None:
    """Return the static buffer of `optimizer.state[parameter][key]`, or None if that is not a plain dense tensor.

    If the tensor has been replaced, the new one is copied into the buffer and then shares its memory. If it has another
    layout, or if moving it would leave a view behind, it becomes the buffer instead, and the step is captured again.
    """
    tensor = optimizer.state.get(parameter, {}).get(key)
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return None
    entries = _STATIC_STATE.setdefault(optimizer, {})
    entry = entries.get((parameter, key))
    if entry is None or not _can_use(entry, tensor):
        entry = _StaticState(buffer=tensor.detach(), alias=tensor)
        entries[parameter, key] = entry
    elif tensor.data_ptr() != entry.buffer.data_ptr():
        if entry.alias.data_ptr() == entry.buffer.data_ptr():
            # An earlier `state_dict()` may still hold the replaced tensor, so that keeps its values.
            entry.alias.data = entry.buffer.clone()
        tensor.data = entry.buffer.copy_(tensor)
    entry.alias = tensor
    return entry.buffer


def forget_static_buffers(optimizer: Optimizer) -> None:
    """Let the optimizer's present tensors become the static buffers, so that no replacement is copied or moved."""
    _STATIC_STATE.pop(optimizer, None)


def _can_use(entry: _StaticState, tensor: Tensor) -> bool:
    if _layout(entry.buffer) != _layout(tensor):
        return False
    if tensor.data_ptr() == entry.buffer.data_ptr():
        return True
    shares_memory = storage_use_count(tensor.untyped_storage()) > 2  # The tensor itself, and that storage object.
    return not (shares_memory or has_views(entry.alias))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
