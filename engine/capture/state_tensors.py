"""Tells which tensors are part of a step's state, so that as arguments they are not copied.

A replay reads its batch from static buffers, and so a recorded call gets copies of its arguments. That is wrong for a
tensor that the step can also reach in another way:

    step(latent)        an optimizer trains it, so the gradient must arrive at this very tensor
    step(table[:6])     the step changes `table`, and must then read the new values
    step(anchor)        the step tests `batch is self.anchor`

Such an argument is passed as it is, and the input signature holds its identity, or the place of its memory.
"""

import dis
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from types import CodeType
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..device.torch_private import StorageWeakRef, has_own_dispatch, storage_identity, tensor_version
from .source_lines import STEP_OWNERS, owner_of
from .templates import plain_tensor


class StateTensors:
    """It holds only weak references, and only grows, so a new finding can cause a cache miss but no wrong replay."""

    def __init__(self) -> None:
        self._tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._storages: dict[int, StorageWeakRef] = {}

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def holds_memory_of(self, tensor: Tensor) -> bool:
        return storage_identity(tensor) in self._storages

    def add_trained(self, parameters: Iterable[Tensor]) -> None:
        parameters = list(parameters)
        self._tensors.update({id(parameter): parameter for parameter in parameters})
        self.add_memory(parameter.untyped_storage() for parameter in parameters if has_plain_memory(parameter))

    def add_reachable(self, tensors: Iterable[Tensor], codes: Collection[CodeType]) -> None:
        """Add those of the tensors that the step can reach which it could tell from a copy."""
        uses_identity = Tensor.__hash__.__code__ in codes or any(map(_tests_identity, codes))
        self._tensors.update({id(tensor): tensor for tensor in tensors if uses_identity or tensor.requires_grad})

    def add_memory(self, storages: Iterable[torch.UntypedStorage]) -> None:
        references = [*self._storages.values(), *map(StorageWeakRef, storages)]
        self._storages = {reference.cdata: reference for reference in references if not reference.expired()}


@contextmanager
def watching_for_changes(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield a list that, once the block has ended, holds those of the tensors whose memory it changed."""
    before = [(tensor, tensor_version(tensor), _as_bytes(tensor)) for tensor in map(plain_tensor, tensors)]
    changed: list[Tensor] = []
    yield changed
    # A write through `.data` leaves the version as it was, and one to another part of the memory leaves the values.
    for tensor, version, values in before:
        if tensor_version(tensor) != version or not torch.equal(_as_bytes(tensor), values):
            changed.append(tensor)


def has_plain_memory(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not has_own_dispatch(tensor) and not nn.parameter.is_lazy(tensor)


def _as_bytes(tensor: Tensor) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
    return copy.reshape(-1).view(torch.uint8)


@cache
def _tests_identity(code: CodeType) -> bool:
    """Return whether the code has an `is` that is not `is None` or the like, or searches a container."""
    if owner_of(code.co_filename) not in STEP_OWNERS:
        return False
    for previous, instruction in pairwise(dis.get_instructions(code)):
        if instruction.opname == "CONTAINS_OP" or (instruction.opname == "IS_OP" and previous.opname != "LOAD_CONST"):
            return True
    return "index" in code.co_names
