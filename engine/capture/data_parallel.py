"""The Python state of DistributedDataParallel that decides what a step does."""

from collections.abc import Iterable, Iterator

from torch.nn.parallel import DistributedDataParallel

from ..device.torch_private import has_communication_hook, has_final_buckets
from ..errors import GraphBreak
from .guards.builder import StoredTensor

_SYNC_GRADIENTS = "require_backward_grad_sync"  # `no_sync()` clears it.
_SYNC_BUFFERS = "require_forward_param_sync"  # Each forward pass sets it for the next.


def ddp_modes(modules: Iterable[DistributedDataParallel]) -> list[tuple[bool, ...]]:
    """Return the flags that decide which collectives the next call makes."""
    return [
        (has_final_buckets(module), getattr(module, _SYNC_GRADIENTS), getattr(module, _SYNC_BUFFERS))
        for module in modules
    ]


def ddp_side_effects(modules: Iterable[DistributedDataParallel]) -> list[StoredTensor]:
    """Return the flag that a replay must set as the real call did. `ddp_modes` guards its value before the call."""
    return [StoredTensor(vars(module), _SYNC_BUFFERS, guarded=False) for module in modules]


def ddp_graph_breaks(modules: Iterable[DistributedDataParallel]) -> Iterator[GraphBreak]:
    for module in modules:
        if module.find_unused_parameters or module.static_graph or has_communication_hook(module):
            yield GraphBreak(
                "its DistributedDataParallel has find_unused_parameters, static_graph or a communication hook, "
                "whose work cannot be recorded. Leave them out"
            )
