"""Keeps the gradients of an earlier call from taking memory beside those of the next run of the step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..device.patches import intercept
from ..device.torch_private import StorageWeakRef
from ..runtime.host_copies import HostCopy
from ..tape.tape import Tape, View, tensor_over
from .host_calls import parameters_of
from .watchers import storage_key

_MIN_MOVED_BYTES = 2**26


class EarlierGradients:
    """The gradients that exist when a call begins. It holds none of them, so `zero_grad` frees them as usual."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._without: list[Tensor] = []
        self._dropped: set[Tensor] = set()
        self._views: dict[Tensor, tuple[StorageWeakRef, View]] = {}
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None:
                self._without.append(parameter)
            elif gradient.layout == torch.strided:
                self._views[parameter] = storage_key(gradient), View.of(gradient)

    @contextmanager
    def watching(self, has_begun_backward: Callable[[], bool]) -> Iterator[None]:
        """Note which gradients the block's `zero_grad` drops before a backward pass or an optimizer could use them."""

        def on_call(zero_grad: Callable[..., None], owner: Optimizer | nn.Module, set_to_none: bool = True) -> None:
            if set_to_none and not has_begun_backward():
                self._dropped.update(owner.parameters() if isinstance(owner, nn.Module) else parameters_of(owner))
            zero_grad(owner, set_to_none)

        with intercept(Optimizer, "zero_grad", on_call), intercept(nn.Module, "zero_grad", on_call):
            yield

    def required_absent(self, tape: Tape, *, has_random_branches: bool) -> list[Tensor]:
        """Return the parameters that must have no gradient when a replay of the call begins.

        With random branches, each call finds the gradients of other layers. Those that it drops unread do not matter.
        """
        if not has_random_branches or self.used_by(tape):
            return self._without
        return [parameter for parameter in self._without if parameter not in self._dropped]

    def used_by(self, tape: Tape) -> dict[Tensor, Tensor]:
        """Return, by parameter, those that the call's tape uses, and so has kept alive."""
        storages = {StorageWeakRef(storage): storage for storage in tape.persistent.values()}
        return {
            parameter: tensor_over(storages[key], view)
            for parameter, (key, view) in self._views.items()
            if key in storages
        }


@contextmanager
def gradients_on_host(parameters: Iterable[Tensor], tape: Tape) -> Iterator[dict[Tensor, Tensor]]:
    """Within the block, move off the GPU the gradients that the tape computes anew, unless they are small.

    They come back as new tensors, or in those that the block puts in the yielded dictionary, by parameter.
    """
    persistent = {StorageWeakRef(storage) for storage in tape.persistent.values()}
    sizes_bytes = {
        parameter: parameter.nbytes
        for parameter in parameters
        if _is_plain_on_gpu(parameter.grad) and storage_key(parameter.grad) not in persistent  # type: ignore[arg-type]
    }
    copies: dict[Tensor, HostCopy] = {}
    destinations: dict[Tensor, Tensor] = {}
    try:
        for parameter in sizes_bytes if sum(sizes_bytes.values()) >= _MIN_MOVED_BYTES else ():
            assert parameter.grad is not None
            copies[parameter] = HostCopy(parameter.grad)
            parameter.grad = None
        yield destinations
    finally:
        for parameter, copy in copies.items():
            if parameter in destinations:
                copy.copy_to(destinations[parameter])
                parameter.grad = destinations[parameter]
            else:
                parameter.grad = copy.to(parameter.device)


def _is_plain_on_gpu(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and tensor.layout == torch.strided and not tensor.requires_grad
