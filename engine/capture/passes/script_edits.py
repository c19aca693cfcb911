"""Follows what the script changes in a call's weights, arguments and outputs between the call's two passes.

Eagerly, the backward pass reads those very tensors, and raises if autograd saved one that has since been changed in
place. A recorded or replayed pass has copies of the arguments and the outputs, and a replay saves nothing. So:

    changed in place     the version differs     a real graph of the call decides whether that is an error
    through `.data`      nothing shows it        whatever the backward pass reads is copied again before it runs
    `.data` replaced     the address differs     a real graph gives the gradients
"""

import weakref
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter

import torch
from torch import Tensor

from ...device.torch_private import set_versions, storage_identity, tensor_version, versions_of
from ...runtime.passes import load_gradient
from ...tape.effects import persistent_writes
from ...tape.tape import Key, Tape, Tensors, bytes_over
from ..state_tensors import has_plain_memory

# A tensor of the module's state by its index, an argument as ("argument", index), or an output by its key.
Edits = frozenset[Hashable]

_NO_EDITS: Edits = frozenset()
_MAX_KEPT_BYTES = 2**16
_REQUIRES_GRAD = attrgetter("requires_grad")


def versioned(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return those of the tensors that have both memory and a version, once each."""
    return [tensor for tensor in dict.fromkeys(tensors) if has_plain_memory(tensor) and not tensor.is_inference()]


class ModuleState:
    """The weights and buffers that one recorded forward pass uses."""

    def __init__(self, reachable: Sequence[Tensor], versions_before: Sequence[int], forward: Tape) -> None:
        """Make it right after the pass, given the versions that the `reachable` tensors had before it."""
        used = {storage_identity(bytes_over(storage)) for storage in forward.persistent.values()}
        written = set(map(storage_identity, persistent_writes(forward)))
        pairs = [pair for pair in zip(reachable, versions_before, strict=True) if storage_identity(pair[0]) in used]
        self.tensors = [tensor for tensor, _ in pairs]
        # No copy is kept of these, so the forward pass cannot be repeated once one has been edited.
        self.read_only: Edits = frozenset(
            index for index, tensor in enumerate(self.tensors) if storage_identity(tensor) not in written
        )
        self._increments = [tensor_version(tensor) - version for tensor, version in pairs]
        self._incremented = [
            tensor for tensor, count in zip(self.tensors, self._increments, strict=True) for _ in range(count)
        ]
        self._memory = [tensor.data for tensor in self.tensors]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))

    def note_replay(self) -> None:
        """Count a replayed forward pass's changes in the versions, as the real pass does."""
        if self._incremented:
            torch.autograd.graph.increment_version(self._incremented)

    def has_moved(self) -> bool:
        """Return whether the `.data` of a tensor has been replaced."""
        if list(map(Tensor.data_ptr, self.tensors)) == self._addresses:
            return False
        self._addresses = list(map(Tensor.data_ptr, self._memory))  # A CPU storage may have moved to shared memory.
        return list(map(Tensor.data_ptr, self.tensors)) != self._addresses

    @contextmanager
    def as_before_forward(self, versions_after: Sequence[int]) -> Iterator[None]:
        """In the block, give the tensors the memory and the versions that an earlier forward pass began with."""
        with ExitStack() as stack:
            stack.callback(set_versions, self.tensors, versions_of(self.tensors))
            for tensor, memory in zip(self.tensors, self._memory, strict=True):
                if tensor.data_ptr() != memory.data_ptr():
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = memory
            pairs = zip(versions_after, self._increments, strict=True)
            set_versions(self.tensors, (version - count for version, count in pairs))
            yield


class ScriptTensors:
    """The script's own tensors of one call. Make it when the forward pass ends."""

    def __init__(
        self, state: ModuleState, arguments: Sequence[Tensor], outputs: Mapping[Key, Tensor], kept: Container[Key]
    ) -> None:
        """Of the outputs that are not `kept`, only the version is followed, so that the script can free them."""
        self.state = state
        self.state_versions = versions_of(state.tensors)
        self.arguments = arguments
        self.need_gradients = list(map(_REQUIRES_GRAD, arguments))
        self.argument_values = list(map(Tensor.detach, arguments))
        self.output_values: Tensors = {}
        self._outputs: dict[Key, weakref.ref[Tensor]] = {}  # Their nodes hold this object.
        self._output_keys = list(outputs)
        self._counters = self.argument_values.copy()  # Each shares its version with an argument or an output.
        for key, output in outputs.items():
            alias = output.detach()
            if key in kept:
                self.output_values[key], self._outputs[key] = alias, weakref.ref(output)
            elif output.nbytes > _MAX_KEPT_BYTES:
                alias.data = output.new_empty(0)
            self._counters.append(alias)
        self._versions = list(map(tensor_version, self._counters))

    def edits(self) -> Edits:
        """Return the tensors that have been changed in place."""
        versions = versions_of(self.state.tensors), list(map(tensor_version, self._counters))
        if versions == (self.state_versions, self._versions):
            return _NO_EDITS
        names = [*range(len(self.state_versions)), *self._names()]
        triples = zip(names, versions[0] + versions[1], self.state_versions + self._versions, strict=True)
        return frozenset(name for name, now, before in triples if now != before)

    def have_moved(self) -> bool:
        """Return whether the `.data` of a weight, an argument or an output has been replaced."""
        if list(map(Tensor.data_ptr, self.arguments)) != list(map(Tensor.data_ptr, self.argument_values)):
            return True
        for key, value in self.output_values.items():
            if (output := self._outputs[key]()) is not None and output.data_ptr() != value.data_ptr():
                return True
        return self.state.has_moved()

    @contextmanager
    def edits_applied_to(self, inputs: Sequence[Tensor], made: Mapping[Key, Tensor]) -> Iterator[None]:
        """In the block, a real graph's inputs and results are as the script has left its own tensors."""
        own = [*inputs, *map(made.__getitem__, self._output_keys)]
        values = [*self.argument_values, *map(self.output_values.get, self._output_keys)]
        outputs = {key: reference() for key, reference in self._outputs.items()}
        current = [*self.arguments, *map(outputs.get, self._output_keys)]
        own_versions = versions_of(own)
        counts = [tensor_version(item) - before for item, before in zip(self._counters, self._versions, strict=True)]
        with ExitStack() as undo:
            undo.callback(set_versions, own, own_versions)
            for tensor, value, now in zip(own, values, current, strict=True):
                if value is None:
                    continue
                if not torch.equal(tensor.data, value):
                    undo.callback(load_gradient, tensor.data, tensor.data.clone())
                    load_gradient(tensor.data, value)
                if now is not None and now.data_ptr() != value.data_ptr():
                    undo.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = now.data
            set_versions(own, map(sum, zip(own_versions, counts, strict=True)))
            yield
            if torch.is_grad_enabled():  # The graph of a double backward goes on using them.
                undo.pop_all()

    def _names(self) -> list[Hashable]:
        return [*(("argument", index) for index in range(len(self.arguments))), *self._output_keys]
