"""A tape holds the addresses of an optimizer's state, and `load_state_dict` puts other tensors in its place.

So each tensor of the state has a home. A newcomer moves in, and the tensor that lived there moves out with its values,
as an earlier `state_dict()` may still hold it.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass
class _Home:
    memory: Tensor
    tenant: Tensor


# All replays that step an optimizer share these, even those of different functions.
_HOMES: WeakKeyDictionary[Optimizer, dict[tuple[Tensor, str], _Home]] = WeakKeyDictionary()


@torch.no_grad()
def home_of(optimizer: Optimizer, parameter: Tensor, name: str) -> Tensor | None:
    """None if the optimizer keeps no such tensor. One that does not fit the old home gets a new one."""
    tensor, homes = optimizer.state.get(parameter, {}).get(name), _HOMES.setdefault(optimizer, {})
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return None
    home = homes.get((parameter, name))
    if home is None or _layout(home.memory) != _layout(tensor):
        home = homes[parameter, name] = _Home(tensor.detach(), tensor)
    elif tensor.data_ptr() != home.memory.data_ptr():
        if home.tenant.data_ptr() == home.memory.data_ptr():
            home.tenant.data = home.memory.clone()
        tensor.data = home.memory.copy_(tensor)
    home.tenant = tensor
    return home.memory


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
