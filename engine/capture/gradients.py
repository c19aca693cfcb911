"""Keeps the gradients of an earlier call from taking memory beside those of the next run of the step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..device.torch_private import StorageWeakRef
from ..runtime.host_copies import HostCopy
from ..tape.tape import Tape, View, tensor_over
from .watchers import storage_key


class EarlierGradients:
    """The gradients that exist when a call begins. It holds none of them, so `zero_grad` frees them as usual."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters_without: list[Tensor] = []
        self._views: dict[Tensor, tuple[StorageWeakRef, View]] = {}
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None:
                self.parameters_without.append(parameter)
            elif gradient.layout == torch.strided:
                view = View(0, int(gradient.storage_offset()), tuple(gradient.shape), gradient.stride(), gradient.dtype)
                self._views[parameter] = storage_key(gradient), view

    def used_by(self, tape: Tape) -> dict[Tensor, Tensor]:
        """Return, by parameter, those that the call's tape uses, and so has kept alive."""
        storages = {StorageWeakRef(storage): storage for storage in tape.persistent.values()}
        return {
            parameter: tensor_over(storages[key], view)
            for parameter, (key, view) in self._views.items()
            if key in storages
        }


@contextmanager
def gradients_on_host(parameters: Iterable[Tensor], tape: Tape) -> Iterator[None]:
    """Within the block, move off the GPU the gradients that the tape computes anew. They come back as new tensors."""
    persistent = {StorageWeakRef(storage) for storage in tape.persistent.values()}

    def can_move(gradient: Tensor | None) -> bool:
        is_plain = type(gradient) is Tensor and gradient.layout == torch.strided and not gradient.requires_grad
        return gradient is not None and is_plain and gradient.is_cuda and storage_key(gradient) not in persistent

    copies = {}
    try:
        for parameter in parameters:
            if parameter.grad is not None and can_move(parameter.grad):
                copies[parameter] = HostCopy(parameter.grad)
                parameter.grad = None
        yield
    finally:
        for parameter, copy in copies.items():
            parameter.grad = copy.to(parameter.device)
