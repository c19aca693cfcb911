"""Leaves a network as it was given: its weights, and which of its modules are in eval mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..runtime.snapshot import Snapshot


def start_training(model: nn.Module) -> None:
    """Call the model's own `train()`, which may freeze parts of it. Modules that are in eval mode stay so."""
    frozen = [module for module in model.modules() if not module.training]
    if model.training:
        model.train()
    for module in frozen:
        module.training = False


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Use eval mode in the block. A plain `train()` afterwards would also switch on the modules that were frozen."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for model in models:
            model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def add_weights(snapshot: Snapshot, models: Iterable[nn.Module]) -> Snapshot:
    """Add the models' parameters and buffers to a snapshot, and return it. It restores a replaced buffer too."""
    for model in models:
        for tensor in (*model.parameters(), *model.buffers()):
            if not is_lazy(tensor):
                snapshot.add_tensor(tensor)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # That keeps its buffers in C++.
                snapshot.add_container(vars(module)["_buffers"])
    return snapshot
