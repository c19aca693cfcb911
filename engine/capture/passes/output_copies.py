"""Copies a pass's outputs to memory of their own, which the script may keep or change."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from ...tape.tape import Key, Tensors, View, bytes_over, tensor_over


class OutputCopier:
    """The copies have the outputs' strides and offsets, and share memory and a version wherever those share memory."""

    def __init__(self, views: Mapping[Key, View], buffer_bytes: Mapping[int, int]) -> None:
        by_buffer: dict[int, dict[View, list[Key]]] = defaultdict(lambda: defaultdict(list))
        for key, view in views.items():
            by_buffer[view.buffer][view].append(key)
        self._whole: list[Key] = []  # The usual case: an output that fills its buffer.
        self._shared: list[dict[View, list[Key]]] = []
        for buffer, outputs in by_buffer.items():
            (view, keys), *others = outputs.items()
            fills_buffer = view.is_dense and view.byte_range == (0, buffer_bytes[buffer])
            if not others and len(keys) == 1 and fills_buffer and not (view.conjugate or view.negative):
                self._whole += keys
            else:
                self._shared.append(outputs)

    def __call__(self, outputs: Mapping[Key, Tensor]) -> Tensors:
        copies = {key: outputs[key].clone() for key in self._whole}
        for views in self._shared:
            any_key = next(iter(views.values()))[0]
            memory = bytes_over(outputs[any_key].untyped_storage()).clone()
            for view, keys in views.items():
                copy = memory.detach()
                copy.data = tensor_over(memory.untyped_storage(), view)
                copies |= dict.fromkeys(keys, copy)
        return copies
