"""Saves state and puts it back. Every rollback in Lanework goes through a Snapshot."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..device.torch_private import StorageWeakRef, copy_all
from ..tape.tape import bytes_over
from .generators import RandomGenerator
from .host_copies import HOST, HostCopy


class Snapshot(AbstractContextManager["Snapshot"]):
    """Copies of tensors, generator states and Python containers. Leaving its `with` block restores them.

    Everything is restored in place, because tapes and CUDA graphs hold the addresses of the tensors. Adding something
    twice keeps the first copy.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor] = (),
        generators: Iterable[RandomGenerator] = (),
        *,
        device: torch.device | None = HOST,
    ) -> None:
        """Keep the copies on the host. With a `device` of None, each copy stays on its tensor's device."""
        self._device = device
        self._tensors: dict[object, tuple[Tensor, HostCopy | Tensor]] = {}  # With copies, by the memory viewed.
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._entries: dict[tuple[int, object], tuple[dict[Any, Any], Any]] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.generator_states: dict[RandomGenerator, Tensor] = {}
        for tensor in tensors:
            self.add_tensor(tensor)
        for generator in generators:
            self.add_generator(generator)

    @classmethod
    def merge(cls, snapshots: Iterable["Snapshot"]) -> "Snapshot":
        """Combine snapshots without copying. Where several hold the same thing, the earliest in the list wins."""
        merged = cls()
        for snapshot in reversed(list(snapshots)):
            merged._tensors |= snapshot._tensors
            merged._containers |= snapshot._containers
            merged._entries |= snapshot._entries
            merged._gradients |= snapshot._gradients
            merged.generator_states |= snapshot.generator_states
        return merged

    @property
    def tensors(self) -> list[Tensor]:
        """The live tensors that it has copies of."""
        return [tensor for tensor, _ in self._tensors.values()]

    def add_tensor(self, tensor: Tensor) -> None:
        key = _memory_viewed(tensor)
        if key not in self._tensors:
            self._tensors[key] = tensor, HostCopy(tensor) if self._device else tensor.detach().clone()

    def add_generator(self, generator: RandomGenerator) -> None:
        if generator not in self.generator_states:
            self.generator_states[generator] = generator.get_state()

    def add_container(self, container: dict[Any, Any] | list[Any]) -> None:
        """Save which objects a dictionary or list holds, but not the state of those objects."""
        self._containers.setdefault(id(container), (container, container.copy()))

    def add_entry(self, dictionary: dict[Any, Any], key: object) -> None:
        """Save which object a dictionary holds under one key."""
        self._entries.setdefault((id(dictionary), key), (dictionary, dictionary[key]))

    def add_gradient_attribute(self, parameter: Tensor) -> None:
        """Save which tensor `parameter.grad` is, but not its values."""
        self._gradients.setdefault(parameter, parameter.grad)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Save all that an optimizer's step can change: parameters, state, hyperparameters and inner optimizers."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self.add_gradient_attribute(parameter)
        self._add_recursively(optimizer)

    def saved_value(self, tensor: Tensor) -> Tensor | None:
        """Return the copy of a tensor, which must not be changed, or None if the snapshot has none."""
        _, copy = self._tensors.get(_memory_viewed(tensor), (None, None))
        return copy.values if isinstance(copy, HostCopy) else copy

    def retake(self) -> "Snapshot":
        """Return a new snapshot of the same tensors, generators and containers, as they are now."""
        snapshot = Snapshot(self.tensors, self.generator_states, device=self._device)
        for container, _ in self._containers.values():
            snapshot.add_container(container)
        return snapshot

    def refresher(self) -> Callable[[], None]:
        """Return a function that saves the tensors and generators again, with one kernel for each data type."""
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for tensor, copy in self._tensors.values():
            assert isinstance(copy, Tensor), "Copies on the host are shared, and so are read-only."
            by_dtype[tensor.dtype][0].append(copy)
            by_dtype[tensor.dtype][1].append(tensor.detach())

        def refresh() -> None:
            for copies, tensors in by_dtype.values():
                copy_all(copies, tensors)
            self.generator_states = {generator: generator.get_state() for generator in self.generator_states}

        return refresh

    def restore(self) -> None:
        for container, saved in self._containers.values():
            if isinstance(container, list):
                container[:] = saved
                continue
            for key in container.keys() - saved.keys():
                del container[key]
            container.update(saved)
        for (_, key), (dictionary, value) in self._entries.items():
            dictionary[key] = value
        for tensor, copy in self._tensors.values():
            _restore_tensor(tensor, copy)
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        for generator, state in self.generator_states.items():
            set_generator_state(generator, state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def _add_recursively(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.layout == torch.strided:
                self.add_tensor(value)
        elif isinstance(value, Optimizer):
            self._add_recursively(vars(value))
        elif isinstance(value, dict | list | tuple) and id(value) not in self._containers:
            if not isinstance(value, tuple):
                self.add_container(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._add_recursively(item)


def set_generator_state(generator: RandomGenerator, state: Tensor) -> None:
    """Set a generator's state, and nothing else. On a GPU, `set_state` also reseeds the dropout of cuDNN's RNNs."""
    if isinstance(generator, torch.Generator) and generator.device.type == "cuda":
        generator = generator.graphsafe_get_state()
    generator.set_state(state)


def storage_bytes(tensor: Tensor) -> Tensor:
    """Return the whole storage of a tensor, as a tensor of bytes."""
    return bytes_over(tensor.untyped_storage())


def _memory_viewed(tensor: Tensor) -> object:
    # Not the address, which changes when a CPU storage moves to shared memory.
    storage = StorageWeakRef(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _restore_tensor(tensor: Tensor, copy: HostCopy | Tensor) -> None:
    values = copy.values if isinstance(copy, HostCopy) else copy
    try:
        if tensor.shape != values.shape:
            tensor.data = values.to(tensor.device, copy=True)
        elif isinstance(copy, HostCopy):
            copy.restore(tensor)
        else:
            tensor.detach().copy_(copy)
    except torch.AcceleratorError:  # After a GPU fault, only a copy on the host can still be read.
        tensor.data = values.clone()
