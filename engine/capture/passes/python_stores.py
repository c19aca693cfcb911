"""Finds the tensors that Python stores during a backward pass, as the hook of Grad-CAM does. A replay would not."""

from collections.abc import Iterator
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import tree_flatten
from ...errors import GraphBreak
from ..guards.builder import StoredTensor
from ..specialization import Specialization


class PythonStores:
    """Make one just before the backward pass, and ask it once the specialization has reviewed that pass's changes."""

    def __init__(self, specialization: Specialization) -> None:
        self._specialization = specialization
        self._values = list(map(_values_at, specialization.stored))
        self._gradients = self._read_gradients()

    def graph_breaks(self) -> Iterator[GraphBreak]:
        for index, place in enumerate(self._specialization.stored):
            before, after = self._values[index] if index < len(self._values) else [], _values_at(place)
            # A checkpoint stores again what the forward pass has stored, which makes no difference.
            if len(before) != len(after) or not all(map(_are_equal, before, after)):
                yield GraphBreak(f"a hook or a custom Function stores '{place.name}' in its backward pass")
        if not all(map(is_, self._gradients, self._read_gradients())):
            yield GraphBreak("its backward pass sets a parameter's .grad itself. Return that gradient instead")

    def _read_gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._specialization.parameters.values()]


def _values_at(place: StoredTensor) -> list[Any]:
    return tree_flatten(place.holder.get(place.name))[0]


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or torch.equal(first, second)
    return type(first) is type(second) and first == second
