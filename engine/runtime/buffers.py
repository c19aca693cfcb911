"""The live buffers of one replay, and the running of an operation on them."""

import torch
from torch import Tensor

from ..errors import TapeError
from ..tape.tape import Operation, Tape, View, flatten_results, map_leaves


class Buffers:
    """Lanes may share one: a race-free plan never has two of them change the same entry."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._live: dict[int, tuple[View, Tensor]] = {}
        views = (view for operation in tape.operations for view in operation.views())
        self._persistent = {
            view: _over(tape.persistent[view.buffer], view)
            for view in (*views, *filter(None, tape.outputs))
            if view.buffer in tape.persistent
        }

    def tensor(self, view: View) -> Tensor:
        if view.buffer in self._tape.persistent:
            return self._persistent[view]
        made_as, tensor = self._live[view.buffer]
        if view == made_as:
            # Attention's random seed is a host tensor when recorded and a device tensor under
            # capture, so pass on what the operator returned rather than rebuild it.
            return tensor
        if view.dtype == tensor.dtype:
            return tensor.as_strided(view.sizes, view.strides, view.offset)
        return _over(tensor.untyped_storage(), view)

    def run(self, operation: Operation) -> None:
        args = map_leaves(operation.args, View, self.tensor)
        kwargs = {key: map_leaves(value, View, self.tensor) for key, value in operation.kwargs.items()}
        result = operation.operator(*args, **kwargs)
        if not operation.allocates:
            return
        for view, tensor in zip(operation.results, flatten_results(result), strict=True):
            if view and tensor is not None and view.buffer in operation.allocates:
                if tensor.stride() != view.strides and not _same_layout(view, tensor):
                    raise TapeError(
                        f"Cannot replay {operation.label}: its result was recorded with strides "
                        f"{view.strides}, and came back with {tensor.stride()}."
                    )
                self._live[view.buffer] = view, tensor

    def free(self, buffers: tuple[int, ...]) -> None:
        for buffer in buffers:
            del self._live[buffer]

    def take_outputs(self) -> list[Tensor | None]:
        """End a replay: give the tape's outputs, and let go of everything else."""
        outputs = [None if view is None else self.tensor(view) for view in self._tape.outputs]
        self._live.clear()
        return outputs


def _over(storage: torch.UntypedStorage, view: View) -> Tensor:
    empty = torch.empty(0, dtype=view.dtype, device=storage.device)
    return empty.set_(storage, view.offset, view.sizes, view.strides)


def _same_layout(view: View, tensor: Tensor) -> bool:
    """The stride of a dimension with one element is arbitrary."""
    pairs = zip(view.sizes, view.strides, tensor.stride(), strict=False)
    return all(size <= 1 or recorded == actual for size, recorded, actual in pairs)
