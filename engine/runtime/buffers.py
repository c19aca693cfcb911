"""Holds the tensors behind a tape's buffers during a replay, and runs operations on them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import TapeError
from ..tape.tape import Operation, Tape, Tensors, View, flatten_results, map_leaves, tensor_over

_MM = torch.ops.aten.mm.default
_CAST = torch.ops.aten._to_copy.default


class Buffers:
    """Turns a tape's Views into tensors. Lanes may share one instance, as a race-free plan keeps them apart.

    A static buffer has the same storage in every replay. Any other is temporary: it is whatever tensor its operator
    returned, from then until it is freed.
    """

    def __init__(self, tape: Tape, static: Mapping[int, torch.UntypedStorage] | None = None) -> None:
        """The persistent buffers are static. `static` gives storage to more, into which results are then copied."""
        self._tape = tape
        self._temporary: dict[int, tuple[View, Tensor]] = {}  # Each buffer's tensor, and the view that describes it.
        self._static_storages = {**tape.persistent, **(static or {})}
        views = [view for operation in tape.operations for view in (*operation.views(), *operation.results)]
        self._static_tensors: dict[View | None, Tensor] = {
            view: tensor_over(self._static_storages[view.buffer], view)
            for view in (*views, *tape.outputs.values())
            if view and view.buffer in self._static_storages
        }

    def tensor(self, view: View) -> Tensor:
        """Return the tensor for a view whose buffer exists."""
        if view.buffer in self._static_storages:
            return self._static_tensors[view]
        base_view, base = self._temporary[view.buffer]
        if view == base_view:
            # Pass on what the operator returned, and do not rebuild it: attention's random seed is a host tensor when
            # it is recorded, but a device tensor during a capture.
            return base
        has_lazy_bits = view.conjugate or view.negative or base_view.conjugate or base_view.negative
        if view.dtype == base.dtype and not has_lazy_bits:
            return base.as_strided(view.sizes, view.strides, view.offset)
        return tensor_over(base.untyped_storage(), view)

    def run(self, operation: Operation) -> None:
        """Run the operation, and keep the tensors that it allocates."""
        for view in operation.creates:
            if view.buffer not in self._static_storages:
                empty = torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device=self._tape.device)
                self._temporary[view.buffer] = view, empty
        args = map_leaves(operation.args, View, self.tensor)
        kwargs = {key: map_leaves(value, View, self.tensor) for key, value in operation.kwargs.items()}
        if operation.operator is _MM and (out := self._static_tensors.get(operation.results[0])) is not None:
            torch.mm(*args, out=out)  # Copying a linear layer's weight gradient takes as long as computing it.
            return
        if operation.operator is _CAST and (out := self._static_tensors.get(operation.results[0])) is not None:
            out.copy_(args[0])
            return
        result = operation.operator(*args, **kwargs)
        if len(operation.allocates) == len(operation.creates):  # The operator itself allocated nothing.
            return
        for result_view, tensor in zip(operation.results, flatten_results(result), strict=True):
            if result_view and tensor is not None and result_view.buffer in operation.allocates:
                self._keep_result(operation, result_view, tensor)

    def free(self, buffers: tuple[int, ...]) -> None:
        """Release those of the buffers that are temporary."""
        for buffer in buffers:
            if buffer not in self._static_storages:
                del self._temporary[buffer]

    def drop_temporaries(self) -> None:
        """Release all temporary buffers."""
        self._temporary.clear()

    def take_outputs(self) -> Tensors:
        """End a replay: return the tape's outputs, and release everything else."""
        outputs = {key: self.tensor(view) for key, view in self._tape.outputs.items()}
        self.drop_temporaries()
        return outputs

    def _keep_result(self, operation: Operation, view: View, tensor: Tensor) -> None:
        if tensor.stride() != view.strides and not view.laid_out_like(replace(view, strides=tensor.stride())):
            raise TapeError(
                f"Cannot replay {operation.label}: its result was recorded with strides "
                f"{view.strides}, and came back with {tensor.stride()}."
            )
        if view.buffer in self._static_storages:
            self._static_tensors[view].copy_(tensor)
        else:
            self._temporary[view.buffer] = view, tensor
