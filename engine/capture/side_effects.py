"""What a call leaves behind in Python, in a form that a replay can reproduce."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..device.torch_private import storage_identity, tree_flatten
from ..errors import GraphBreak
from ..tape.tape import LOSS_KEY, Key, Tensors
from .arguments import Arguments, is_mutable, items_of, set_items
from .guards.builder import StoredTensor
from .host_state import Place
from .state_tensors import has_plain_memory
from .templates import VALUE_TYPES, ArgumentContainer, Template, plain_tensor


@dataclass(frozen=True)
class _ArgumentTensor:
    """A placeholder for one of the call's own tensor arguments."""

    index: int


@dataclass(frozen=True)
class _MadeTensor:
    """A placeholder for one of the tape's outputs."""

    key: Key
    is_copied: bool = True  # A stored view of the step's state stays a view.
    subclass: type[Tensor] | None = None
    attributes: Template | None = None  # They include `grad`, if the step left a gradient on the tensor.


@dataclass
class _PlaceholderValues:
    """Gives each placeholder's tensor. A recursive closure would keep those alive until the next garbage collection."""

    arguments: Arguments
    tensor_for: Callable[[Key], Tensor]
    clone_tensors: bool
    made: Tensors = field(default_factory=dict)

    def __call__(self, placeholder: ArgumentContainer | _ArgumentTensor | _MadeTensor) -> Any:
        if isinstance(placeholder, ArgumentContainer):
            return self.arguments.containers[placeholder.index]
        if isinstance(placeholder, _ArgumentTensor):
            return self.arguments.tensors[placeholder.index]
        if placeholder.key not in self.made:
            tensor = self.tensor_for(placeholder.key)
            if self.clone_tensors:
                tensor = tensor.detach().clone() if placeholder.is_copied else tensor.detach()
            tensor = self.made[placeholder.key] = (
                tensor.as_subclass(placeholder.subclass) if placeholder.subclass else tensor
            )
            if placeholder.attributes:
                for name, value in placeholder.attributes.build(self).items():
                    setattr(tensor, name, value)
        return self.made[placeholder.key]


@dataclass(frozen=True)
class SideEffects:
    """A call's return value, its changes to its arguments and their gradients, and what it stores."""

    template: Template  # Of those things.
    stored: tuple[StoredTensor, ...]
    places: tuple[Place, ...] = ()  # Those that a host call can read, and that the step changes after the last one.

    @cached_property
    def only_result(self) -> Key | None:
        """The tape's output, if the call returns just that plain tensor and has no other side effect."""
        placeholder = self.template.leaves[0] if self.template.leaves else None
        if not isinstance(placeholder, _MadeTensor) or placeholder.subclass or placeholder.attributes:
            return None
        return placeholder.key if self.template.structure == tree_flatten((0, {}, {}, [], []))[1] else None

    def apply(self, arguments: Arguments, tensor_for: Callable[[Key], Tensor], *, clone_tensors: bool = True) -> Any:
        """Reproduce the side effects, and return the call's result.

        Unless the caller has seen to it, tensors are cloned, because the next replay writes to the same memory.
        """
        if not clone_tensors and self.only_result:  # The usual case for a module, whose call may take microseconds.
            return tensor_for(self.only_result)
        value_of = _PlaceholderValues(arguments, tensor_for, clone_tensors)
        result, containers, gradients, stored_values, place_values = self.template.build(value_of)
        for index, (items, removed) in containers.items():
            set_items(arguments.containers[index], items, removed)
        for index, (requires_grad, gradient) in gradients.items():
            tensor = arguments.tensors[index].requires_grad_(requires_grad)
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
        for stored, value in zip(self.stored, stored_values, strict=True):
            stored.holder[stored.name] = value
        for place, value in zip(self.places, place_values, strict=True):
            place.write(value)
        return result


class _PlaceholderMaker:
    """Gives each tensor in a call's side effects its placeholder, and collects those that the call made."""

    def __init__(self, known: dict[int, object], result: Any, state_memory: set[int]) -> None:
        self.made: Tensors = {}
        self._placeholders = known  # By the tensor's id.
        self._loss = loss_in(result)
        self._returned = set(map(id, tree_flatten(result)[0]))
        self._state_memory = state_memory

    def __call__(self, tensor: Tensor) -> object:
        placeholders = self._placeholders
        if id(tensor) not in placeholders:
            key = LOSS_KEY if tensor is self._loss else Key("result", str(len(self.made)))
            placeholders[id(tensor)] = _MadeTensor(key)  # Until then, an attribute that leads back here finds this.
            if isinstance(tensor, nn.Parameter) or not has_plain_memory(tensor):
                self.made[key] = tensor
            else:
                self.made[key] = plain_tensor(tensor)
                attributes = _attributes_left_on(tensor)
                placeholders[id(tensor)] = _MadeTensor(
                    key,
                    is_copied=id(tensor) in self._returned or storage_identity(tensor) not in self._state_memory,
                    subclass=None if type(tensor) is Tensor else type(tensor),
                    attributes=Template.of(attributes, self) if attributes else None,
                )
        return placeholders[id(tensor)]


class SideEffectTracker:
    """Finds a call's side effects, by comparing its arguments before and after it."""

    def __init__(self, passed: Arguments, original: Arguments, state: Iterable[Tensor]) -> None:
        """`passed` is what the recorded call gets: a copy of the caller's `original` arguments, on static buffers."""
        self._passed = passed
        self._original = original
        self._state_memory = set(map(storage_identity, state))
        self._items_before = [items_of(container) or {} for container in passed.containers]
        self._layouts_before = self._layouts()
        self.graph_breaks: list[GraphBreak] = []

    def finish(
        self, result: Any, stored: Sequence[StoredTensor] = (), stores: Mapping[Place, Any] | None = None
    ) -> tuple[SideEffects, Tensors]:
        """Return the side effects, and the tensors in them that the call made. The first scalar counts as the loss."""
        stores = stores or {}
        containers = self._changed_containers()
        self._find_graph_breaks(result, containers)
        gradients = self._argument_gradients()
        stored_values = [place.holder[place.name] for place in stored]
        placeholders: dict[int, object] = {
            id(passed): _ArgumentTensor(index)
            for index, (passed, original) in enumerate(zip(self._passed.tensors, self._original.tensors, strict=True))
            if passed.device == original.device
        }
        maker = _PlaceholderMaker(placeholders, result, self._state_memory)
        template = Template.of((result, containers, gradients, stored_values, list(stores.values())), maker)
        return SideEffects(template, tuple(stored), tuple(stores)), maker.made

    def _argument_gradients(self) -> dict[int, tuple[bool, Tensor | None]]:
        return {
            index: (passed.requires_grad, passed.grad)
            for index, (passed, original) in enumerate(zip(self._passed.tensors, self._original.tensors, strict=True))
            if passed.requires_grad or original.requires_grad
        }

    def _layouts(self) -> list[tuple[object, ...]]:
        return [(tensor.shape, tensor.stride(), tensor.data_ptr()) for tensor in self._passed.tensors]

    def _changed_containers(self) -> dict[int, tuple[dict[Any, Any], list[Any]]]:
        """Return the arguments for `set_items`, by the container's index."""
        changed = {}
        for index, (container, before) in enumerate(zip(self._passed.containers, self._items_before, strict=True)):
            items = items_of(container) or {}
            replaced = {key: item for key, item in items.items() if key not in before or before[key] is not item}
            removed = [key for key in before if key not in items]
            if is_mutable(container) and (replaced or removed):
                changed[index] = items if isinstance(container, list | deque) else replaced, removed
        return changed

    def _find_graph_breaks(self, result: Any, containers: Mapping[int, object]) -> None:
        causes = []
        if self._layouts() != self._layouts_before:
            causes.append("it changes an argument's shape in place, as unsqueeze_ does. Make a new view")
        supported = Tensor | ArgumentContainer | int | str | None
        unsupported = [leaf for leaf in tree_flatten(result)[0] if not isinstance(leaf, supported)]
        if unsupported:
            causes.append(f"it returns a {type(unsupported[0]).__name__}, which a replay would freeze. Return tensors")
        if not all(isinstance(leaf, (Tensor, *VALUE_TYPES)) for leaf in tree_flatten(containers)[0]):
            causes.append("it changes an argument that holds other objects than tensors and numbers")
        self.graph_breaks += map(GraphBreak, causes)


def loss_in(result: Any) -> Tensor | None:
    """Return the first floating-point scalar tensor in a call's result."""
    for leaf in tree_flatten(result)[0]:
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim() == 0:
            return leaf
    return None


def _attributes_left_on(tensor: Tensor) -> dict[str, Any]:
    has_gradient = (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None
    return vars(tensor) | {"grad": tensor.grad} if has_gradient else vars(tensor)
