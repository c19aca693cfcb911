"""Leaving a network as it was given: its weights, and which of its modules are in eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def start_training(model: nn.Module) -> None:
    """Call the model's own `train()`, which may freeze parts of it. What is in eval mode already stays so."""
    frozen = [module for module in model.modules() if not module.training]
    if model.training:
        model.train()
    for module in frozen:
        module.training = False


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Eval mode for the block. A plain `train()` afterwards would wake the modules that were frozen."""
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


@contextmanager
def weights_put_back(*models: nn.Module) -> Iterator[None]:
    """However the block ends, and even if it moves the models to another device. The copy is on the host."""
    saved = [
        (module, name, tensor.detach().to("cpu", copy=True))
        for model in models
        for module in model.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if not is_lazy(tensor)
    ]
    try:
        yield
    finally:
        for module, name, values in saved:
            _put_back(module, name, values)


@torch.no_grad()
def _put_back(module: nn.Module, name: str, values: Tensor) -> None:
    tensor = getattr(module, name, None)
    if tensor is None:
        return
    try:
        if tensor.shape == values.shape:
            tensor.copy_(values)
        else:
            tensor.data = values.to(tensor.device)
    except torch.AcceleratorError:  # After a fault, only the host's copy can still be read.
        tensor.data = values
