"""Follows the CPU tensors of a GPU step that come from random numbers. The step's other CPU tensors are constants."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...device.torch_private import StorageWeakRef
from ...runtime.snapshot import HOST, storage_bytes
from ...tape.tape import Operation, Origin, View, tensor_over
from ..buffer_table import BufferTable
from ..state_tensors import has_plain_memory
from ..watchers import storage_key

CHANGES_HOST_STATE = (
    "it changes a CPU tensor that it did not make by random numbers, and a replay would not. "
    "Make a new one, or keep it on the GPU"
)

_MAX_COPIED_BYTES = 64 * 2**20  # A larger tensor, such as a whole data set, is used where it is.
# These overwrite their first argument without reading it.
_FILLING_DRAWS = {
    f"{name}_"
    for name in ("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "random", "uniform")
}


class HostTensors:
    def __init__(self, table: BufferTable) -> None:
        self.buffers: set[int] = set()
        self._table = table
        self._made: set[StorageWeakRef] = set()  # The memory of the step's own CPU tensors that are not followed.

    def __contains__(self, tensor: Tensor) -> bool:
        return bool(self.buffers) and self._table.number_of(tensor) in self.buffers

    def note_made(self, results: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> None:
        """Note the results of a CPU operator that is not recorded. A tensor over an array's memory is not new."""
        plain = (tensor for tensor in results if has_plain_memory(tensor) and tensor.untyped_storage().resizable())
        self._made |= set(map(storage_key, plain)).difference(map(storage_key, inputs))

    def is_state(self, tensor: Tensor) -> bool:
        """Return whether a CPU tensor's memory existed before the step. A replay would not change it."""
        return tensor not in self and storage_key(tensor) not in self._made

    def view(self, tensor: Tensor) -> View:
        """Describe an argument of a CPU operator that draws, or that computes from draws."""
        if tensor in self:
            return self._table.view(tensor)
        if tensor.nbytes <= _MAX_COPIED_BYTES:
            return self._table.add_constant(tensor)
        # It gets a storage object of its own, so that a slice of it which goes to the GPU still becomes a constant.
        storage = tensor.untyped_storage()
        return self._table.view(tensor_over(storage[0 : storage.nbytes()], View.of(tensor)))

    def adopt(self, kind: str, written: Iterable[Tensor], origin: Origin) -> Iterator[Operation]:
        """Follow the tensors that such an operator is about to change. Yield operations that make them as they are."""
        for tensor in written:
            if tensor in self:
                continue
            memory = storage_bytes(tensor)
            if kind in _FILLING_DRAWS and View.of(tensor).is_dense and tensor.nbytes == memory.nbytes:
                layout = {"dtype": torch.uint8, "device": HOST}
                operation = Operation(torch.ops.aten.empty.memory_format, (memory.shape,), layout, (), (), origin)
            else:
                constant = self._table.add_constant(memory)
                operation = Operation(torch.ops.aten.clone.default, (constant,), {}, (), (), origin)
            buffer = self._table.add(tensor)
            self.buffers.add(buffer)
            yield replace(operation, results=(self._table.view(memory),), allocates=(buffer,))
