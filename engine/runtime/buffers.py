"""The live buffers of one replay, and the running of an operation on them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import TapeError
from ..tape.tape import Operation, Tape, Tensors, View, flatten_results, map_leaves, tensor_over

_PRODUCT = torch.ops.aten.mm.default


class Buffers:
    """Lanes may share one: a race-free plan never has two of them change the same entry."""

    def __init__(self, tape: Tape, homes: Mapping[int, torch.UntypedStorage] | None = None) -> None:
        """A buffer that has a home is copied there once it is made, and used from there."""
        self._tape = tape
        self._live: dict[int, tuple[View, Tensor]] = {}
        self._storages = {**tape.persistent, **(homes or {})}
        views = (view for operation in tape.operations for view in (*operation.views(), *operation.results))
        self._fixed: dict[View | None, Tensor] = {
            view: tensor_over(self._storages[view.buffer], view)
            for view in (*views, *tape.outputs.values())
            if view and view.buffer in self._storages
        }

    def tensor(self, view: View) -> Tensor:
        if view.buffer in self._storages:
            return self._fixed[view]
        made_as, tensor = self._live[view.buffer]
        if view == made_as:
            # Attention's random seed is a host tensor when recorded and a device tensor under
            # capture, so pass on what the operator returned rather than rebuild it.
            return tensor
        if view.dtype == tensor.dtype and not (
            view.conjugate or view.negative or made_as.conjugate or made_as.negative
        ):
            return tensor.as_strided(view.sizes, view.strides, view.offset)
        return tensor_over(tensor.untyped_storage(), view)

    def run(self, operation: Operation) -> None:
        for made in operation.creates:
            if made.buffer not in self._storages:
                empty = torch.empty_strided(made.sizes, made.strides, dtype=made.dtype, device=self._tape.device)
                self._live[made.buffer] = made, empty
        args = map_leaves(operation.args, View, self.tensor)
        kwargs = {key: map_leaves(value, View, self.tensor) for key, value in operation.kwargs.items()}
        if operation.operator is _PRODUCT and (home := self._fixed.get(operation.results[0])) is not None:
            torch.mm(*args, out=home)  # A linear layer's weight gradient takes about as long to copy as to compute.
            return
        result = operation.operator(*args, **kwargs)
        if len(operation.allocates) == len(operation.creates):
            return
        for view, tensor in zip(operation.results, flatten_results(result), strict=True):
            if view and tensor is not None and view.buffer in operation.allocates:
                if tensor.stride() != view.strides and not view.laid_out_like(replace(view, strides=tensor.stride())):
                    raise TapeError(
                        f"Cannot replay {operation.label}: its result was recorded with strides "
                        f"{view.strides}, and came back with {tensor.stride()}."
                    )
                if view.buffer in self._storages:
                    self._fixed[view].copy_(tensor)
                else:
                    self._live[view.buffer] = view, tensor

    def free(self, buffers: tuple[int, ...]) -> None:
        for buffer in buffers:
            if buffer not in self._storages:
                del self._live[buffer]

    def drop_private(self) -> None:
        self._live.clear()

    def take_outputs(self) -> Tensors:
        """End a replay: give the tape's outputs, and let go of everything else."""
        outputs = {key: self.tensor(view) for key, view in self._tape.outputs.items()}
        self.drop_private()
        return outputs
