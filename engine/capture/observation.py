"""Compares a recording with a real step, which is the only way to notice what the recorder missed.

A real step cannot be repeated, so an undo log is kept of each of its phases:

    phase      segment 0 │ host call │ segment 1 │ end
    saves      what the phase is about to change   all that any phase changed

Undoing the phases from the end gives the state at any boundary. Each segment is then replayed from the state in which
the real one began, and compared with the state in which it ended. Host calls are not repeated.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..checks.agreement import check_against_outcome
from ..checks.digests import Digest, Digests, digest_of, digests_of
from ..checks.distances import difference
from ..device.torch_private import has_step_hooks
from ..runs.run import Check
from ..runtime.host_copies import HostCopy
from ..runtime.snapshot import Snapshot, storage_bytes
from ..runtime.step import default_generators
from ..tape.tape import ExternKernel, Key, Operation, Tape, Tensors, View, tensor_over
from .collectives import is_collective
from .draws.host_draws import HostDraws
from .random_draws import cpu_generators_of
from .segment_step import Segment, StepContext
from .segments import HOST_CALL, SegmentTape, persistent_outputs, split_at_host_calls
from .watchers import UndoLog, storage_key


@dataclass
class _HostCallLog:
    gradients: Sequence[Tensor]  # Dropped once the call has returned.
    gradients_before: list[Digest]
    gradients_after: list[HostCopy] = field(default_factory=list)  # An optimizer may change them in place.
    changed_gradients: bool = False


@dataclass
class _LoggedCollective:
    """Stands in for a collective. It returns what the real one received, plus any error in what this rank sends."""

    sent: list[HostCopy]
    received: list[HostCopy] = field(default_factory=list)

    def __call__(self, tensors: list[Tensor]) -> None:
        for tensor, sent, received in zip(tensors, self.sent, self.received, strict=True):
            tensor.copy_(received.to(tensor.device) + difference(tensor, sent.to(tensor.device)))


class Observation(UndoLog):
    """Watches a real step while it is being recorded. All its copies are on the host."""

    def __init__(self, device: torch.device, frozen: Iterable[Tensor] = ()) -> None:
        """`frozen` are tensors that no host call changes, and that so need no copy unless an operation writes them."""
        super().__init__(device)
        self._frozen = set(map(storage_key, frozen))
        self.overhead_s = 0.0  # The time that the copies added to the step.
        self._phases = [self.snapshot]
        self._storages_read: dict[object, Tensor] = {}
        self._host_calls: list[_HostCallLog] = []
        self._in_host_call = False
        self._collectives: list[_LoggedCollective] = []
        self._outputs: Digests = {}
        self._last_check: Check | None = None

    def before(self, operation: Operation, touched: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        with self._timed():
            if operation.operator is HOST_CALL:
                self._host_calls.append(_HostCallLog(touched, list(map(digest_of, touched))))
                self._in_host_call = True
                self._begin_phase()
                for storage in self._storages_read.values():  # Hooks let a host call change any of them.
                    self.snapshot.add_tensor(storage)
                return
            super().before(operation, touched, written)
            if is_collective(operation.operator):
                self._collectives.append(_LoggedCollective(_host_copies(written)))
            for tensor in touched:
                key = storage_key(tensor)
                if key not in self._allocated and key not in self._storages_read and key not in self._frozen:
                    self._storages_read[key] = storage_bytes(tensor)

    def after(self, operation: Operation, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        super().after(operation, made, written)
        if is_collective(operation.operator):
            self._collectives[-1].received = _host_copies(written)

    def begin_segment(self) -> None:
        if self._in_host_call:
            with self._timed():
                log = self._host_calls[-1]
                pairs = zip(log.gradients, log.gradients_before, strict=True)
                log.changed_gradients = any(digest_of(gradient).distance_to(before) for gradient, before in pairs)
                log.gradients_after, log.gradients = _host_copies(log.gradients), ()
                self._in_host_call = False
                self._begin_phase()

    def finish(self, outputs: Tensors) -> None:
        """Note the step's outputs and its final state. Call this before anything else changes the state."""
        with self._timed():
            self._outputs = digests_of(outputs)
            self._phases.append(Snapshot.merge(self._phases).retake())
            self._storages_read.clear()

    def state_at_start(self) -> Snapshot:
        return self._state_at(0)

    def drop_log(self) -> None:
        """Free all but the final state, whose copies later snapshots can share. `check` then repeats its result."""
        self.snapshot = self._phases[-1]
        self._phases, self._host_calls, self._collectives = [], [], []

    def check(self, tape: Tape, context: StepContext, draws: HostDraws | None) -> Check:
        """Replay a tape of this step, or of an identical one, and compare. The state ends as it was."""
        if self._last_check and not self._phases:
            return self._last_check
        tape = self._with_logged_collectives(tape)
        pieces = split_at_host_calls(tape)
        segments = [Segment(piece.tape, context) for piece in pieces]

        def replay() -> Digests:
            outcome: Digests = {}
            tensors = persistent_outputs(tape)
            if draws:
                self._state_at(0).restore()
                draws.draw()
            drawn = Snapshot(generators=draws.generators if draws else ())
            for index, (piece, segment) in enumerate(zip(pieces, segments, strict=True)):
                if piece.tape.operations:
                    self._state_at(2 * index).restore()
                    if index == 0:  # A later segment draws from none of these generators, or from their real state.
                        drawn.restore()
                    tensors |= {piece.call_views[key]: tensor for key, tensor in segment.run().items()}
                    outcome |= self._changes_in(index, segment, end=None)
                if index < len(self._host_calls):
                    gradients = [tensors[view] for view in piece.gradients if view]
                    outcome |= _name_gradients(index, piece, list(map(digest_of, gradients)))
                    is_read_later = any(later.tape.operations for later in pieces[index + 1 :])
                    if is_read_later or self._host_calls[index].changed_gradients:
                        for gradient, after in zip(gradients, self._host_calls[index].gradients_after, strict=True):
                            after.restore(gradient)
            if not pieces[-1].tape.operations:
                self._phases[-1].restore()  # An output may be a tensor that the last host call changed.
            return outcome | digests_of(
                {key: tensors[view] for key, view in tape.outputs.items() if key in self._outputs}
            )

        real = dict(self._outputs)
        for index, (piece, segment) in enumerate(zip(pieces, segments, strict=True)):
            if piece.tape.operations:
                real |= self._changes_in(index, segment, end=self._state_at(2 * index + 1))
            if index < len(self._host_calls):
                real |= _name_gradients(index, piece, self._host_calls[index].gradients_before)
        with self._phases[-1].retake():
            self._last_check = check_against_outcome(real, replay, context.precision, context.description)
        return self._last_check

    def _state_at(self, phase: int) -> Snapshot:
        """Return the state in which a phase began. Segment i is phase 2i, and the host call after it phase 2i + 1."""
        return Snapshot.merge(self._phases[phase:])

    def _changes_in(self, index: int, segment: Segment, end: Snapshot | None) -> Digests:
        """Return how a segment changed what it writes: the real one if its `end` is given, and else the replay."""
        start = self._state_at(2 * index)
        written = {storage_key(tensor) for tensor in self._phases[2 * index].tensors}
        suffix = f" before host call {index + 1}" if index < len(self._host_calls) else ""
        changes: Digests = {}
        for key, tensor in segment.state().items():
            if storage_key(tensor) not in written or (before := _saved_view(start, tensor)) is None:
                continue
            after = tensor if end is None else _saved_view(end, tensor)
            assert after is not None
            is_update = key.kind == "optimizer state" or (key.kind == "parameter" and segment.has_update)
            change = digest_of(after.to(tensor.device)).change_since(digest_of(before.to(tensor.device)))
            changes[Key("update" if is_update else "buffer", key.name + suffix)] = change
        drawn_on_cpu = cpu_generators_of(segment.tape)
        for number, generator in enumerate(self._phases[2 * index].generator_states):
            if generator.device.type != "cpu" or generator in drawn_on_cpu:  # Any other is for HostDraws to advance.
                state = generator.get_state() if end is None else end.generator_states[generator]
                changes[Key("random state", f"generator {number}{suffix}")] = digest_of(state)
        return changes

    def _begin_phase(self) -> None:
        self.snapshot = Snapshot(generators=default_generators(self._device))
        self._phases.append(self.snapshot)

    def _with_logged_collectives(self, tape: Tape) -> Tape:
        logged = iter(self._collectives)
        operations = [
            replace(operation, operator=replace(operation.operator, run=next(logged)))
            if isinstance(operation.operator, ExternKernel) and is_collective(operation.operator)
            else operation
            for operation in tape.operations
        ]
        return replace(tape, operations=tuple(operations))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.overhead_s += time.perf_counter() - started


def frozen_weights(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return the weights that no host call changes. A hook or an optimizer of the user's own could change any."""
    if any(has_step_hooks(item) or not type(item).__module__.startswith("torch.optim.") for item in optimizers):
        return []
    weights = [weight for weight in model.parameters() if type(weight) is nn.Parameter and not weight.is_sparse]
    trained = {storage_key(weight) for weight in weights if weight.requires_grad or weight.grad is not None}
    return [weight for weight in weights if storage_key(weight) not in trained]


def _host_copies(tensors: Sequence[Tensor]) -> list[HostCopy]:
    return [HostCopy(tensor) for tensor in tensors]


def _name_gradients(index: int, piece: SegmentTape, gradients: Sequence[Digest]) -> Digests:
    names = [name for name, view in zip(piece.gradient_names, piece.gradients, strict=True) if view]
    return {
        Key("gradient", f"{name} before host call {index + 1}"): gradient
        for name, gradient in zip(names, gradients, strict=True)
    }


def _saved_view(snapshot: Snapshot, tensor: Tensor) -> Tensor | None:
    """Return a tensor's saved values, from the snapshot's copy of its whole storage."""
    saved = snapshot.saved_value(storage_bytes(tensor))
    if saved is None:
        return None
    return tensor_over(saved.untyped_storage(), View.of(tensor))
