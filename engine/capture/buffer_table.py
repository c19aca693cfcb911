"""Numbers the storages that a recording meets, and describes tensors as Views of them."""

import torch
from torch import Tensor

from ..device.torch_private import StorageWeakRef, storage_identity
from ..tape.tape import View


class BufferTable:
    """A buffer is one storage. One that no recorded operator allocated existed before the step, and is persistent."""

    def __init__(self) -> None:
        self.sizes_bytes: dict[int, int] = {}
        self.persistent: dict[int, torch.UntypedStorage] = {}
        self.constants: dict[int, Tensor] = {}
        self._numbers: dict[int, int] = {}  # By the storage's identity.
        # Weak references let activations be freed on time, yet a new storage cannot take an old one's identity.
        # Holding the tensors would also make autograd copy each gradient that it could otherwise have kept.
        self._storages: list[StorageWeakRef] = []

    def number_of(self, tensor: Tensor) -> int | None:
        return self._numbers.get(storage_identity(tensor))

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_identity(tensor) in self._numbers

    def add(self, tensor: Tensor) -> int:
        """Give the tensor's storage a new number, and return it."""
        storage = tensor.untyped_storage()
        buffer = len(self._storages)
        self._numbers[storage_identity(tensor)] = buffer
        self._storages.append(StorageWeakRef(storage))
        self.sizes_bytes[buffer] = storage.nbytes()
        return buffer

    def add_constant(self, tensor: Tensor) -> View:
        """Keep a copy of the tensor's current values in a persistent buffer."""
        copy = tensor.detach().clone()
        view = self.view(copy)
        self.constants[view.buffer] = copy
        return view

    def view(self, tensor: Tensor) -> View:
        """Describe a tensor as a View. A storage that has not been seen before becomes a persistent buffer."""
        storage = tensor.untyped_storage()
        buffer = self.number_of(tensor)
        if buffer is None:
            buffer = self.add(tensor)
            self.persistent[buffer] = storage
        self.sizes_bytes[buffer] = max(self.sizes_bytes[buffer], storage.nbytes())  # It may have been resized.
        return View(
            buffer,
            offset=int(tensor.storage_offset()),
            sizes=tuple(tensor.shape),
            strides=tensor.stride(),
            dtype=tensor.dtype,
            conjugate=tensor.is_conj(),
            negative=tensor.is_neg(),
        )
