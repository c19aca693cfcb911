"""The arguments of a module's call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...device.torch_private import tensor_hooks
from ...errors import GraphBreak, UnreplayableError
from ..arguments import ArgumentPath, Arguments
from ..state_tensors import StateTensors

PACKED_SEQUENCES = "it uses packed sequences, whose operations change with their lengths. Pad them and mask the results"


class ModuleArguments(Arguments):
    """Autograd delivers their gradients, so their history and their `.grad` do not matter."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], state: StateTensors | None = None) -> None:
        super().__init__(args, kwargs, state)
        self._shapes = super().shapes  # Every call needs them several times.

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return self._shapes

    def _visit_container(self, path: ArgumentPath, container: Any, items: dict[Any, Any]) -> None:
        if isinstance(container, PackedSequence):  # Its shapes may never repeat, so no recording would find this.
            raise UnreplayableError([GraphBreak(PACKED_SEQUENCES)])
        super()._visit_container(path, container, items)

    def _require_copyable(self, tensor: Tensor) -> None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            raise UnreplayableError([GraphBreak("an argument is sparse, or of a tensor subclass. Pass a plain tensor")])

    def _visit_gradient(self, path: ArgumentPath, tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and any(tensor_hooks(tensor)):  # See `HookOrder`.
            self._signature[(*path, "has hooks")] = True
        elif tensor.is_inference():  # Autograd may refuse to save it, but not its copy.
            self._signature[(*path, "is for inference")] = True
