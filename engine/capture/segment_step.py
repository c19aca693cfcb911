"""One segment of a Program as a Step. It is the reference that the segment's schedules are checked against."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, dropwhile, repeat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..planning.placement import one_lane
from ..planning.plan import Plan
from ..runtime.snapshot import HOST, Snapshot
from ..runtime.step import Step, default_generators
from ..runtime.threads import ThreadExecutor
from ..spec.settings import Precision
from ..tape.effects import accesses, operation_graph, persistent_writes
from ..tape.tape import ExternKernel, Key, Operation, Tape, Tensors
from .optimizers.recorded import UPDATE_ORIGIN, RecordedUpdate
from .watchers import storage_key

_COPY = torch.ops.aten.copy_.default


@dataclass(eq=False)
class StepContext:
    """What the segments of one Program share, beyond their tapes."""

    model: nn.Module  # Its submodules give the layers their names.
    precision: Precision
    description: str = "the real call"  # What a check's message calls the step that was recorded.
    parameters: Mapping[str, Tensor] = field(default_factory=dict)  # The model's, and any others that get gradients.
    optimizers: Sequence[Optimizer] = ()
    inputs: Sequence[Tensor] = ()
    # Batches that pass the value guards, for checking and timing. Without any, the batch in `inputs` is used.
    sample_batches: Sequence[Sequence[Tensor]] = ()

    def batches(self) -> Iterator[Sequence[Tensor]]:
        if not self.sample_batches:
            return repeat(self.inputs)
        device = self.inputs[0].device
        return ([tensor.to(device) for tensor in batch] for batch in cycle(self.sample_batches))

    @cached_property
    def weights(self) -> Tensors:
        """Every parameter, frozen ones included."""
        names: dict[Tensor, str] = {tensor: name for name, tensor in self.model.named_parameters()}
        names |= {tensor: name for name, tensor in self.parameters.items()}
        # Unlike `detach()`, `.data` has its own version, so a trial does not invalidate a pending backward pass.
        return {Key("parameter", name): tensor.data for tensor, name in names.items()}

    @cached_property
    def state_names(self) -> dict[int, str]:
        """The names of buffers, tensor attributes and optimizer state, by address."""
        names = {
            value.data_ptr(): f"{layer}.{name}".lstrip(".")
            for layer, module in self.model.named_modules()
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
            if type(value) is Tensor and value.layout == torch.strided
        }
        for parameter_name, parameter in self.parameters.items():
            for optimizer in self.optimizers:
                for name, value in optimizer.state.get(parameter, {}).items():
                    if type(value) is Tensor and value.layout == torch.strided:
                        names[value.data_ptr()] = f"{parameter_name} {name}"
        return names


class Segment(Step):
    """Runs a tape as it was recorded, one operation at a time."""

    def __init__(self, tape: Tape, context: StepContext, updates: Sequence[RecordedUpdate] = ()) -> None:
        """`updates` are the optimizer steps on the tape that read their hyperparameters from a tensor."""
        self.tape = tape
        self.updates = updates
        self.device = tape.device
        self.generators = tape.generators
        self.model = context.model
        self.precision = context.precision
        self.inputs = context.inputs
        self.description = f"the recording of {context.description}"
        self.has_update = any(operation.origin.phase == "update" for operation in tape.operations)
        self._context = context

    @cached_property
    def updates_come_last(self) -> bool:  # type: ignore[override]
        if not (self.updates and self._updates_depend_only_on_gradients):
            return False
        from_first_update = dropwhile(lambda operation: operation.origin.phase != "update", self.tape.operations)
        updated = self._written_buffers(by_updates=True).intersection(self.tape.persistent)
        outputs = set(self.tape.outputs.values())
        return (
            all(operation.origin is UPDATE_ORIGIN for operation in from_first_update)
            and updated.isdisjoint(self.tape.kept)
            and all(outputs.issuperset(update.gradients.values()) for update in self.updates)
        )

    def state(self) -> Tensors:
        return self._state

    def snapshot(self, device: torch.device | None = HOST) -> Snapshot:
        """Save only what the tape writes. That leaves out frozen weights."""
        return Snapshot(self._written_state, (*default_generators(self.device), *self.generators), device=device)

    def batches(self) -> Iterator[Sequence[Tensor]]:
        return self._context.batches()

    def run(self) -> Tensors:
        with ThreadExecutor(self.tape, self._plan) as executor:
            return executor.run()

    def run_passes(self) -> Tensors:
        if not self.updates_come_last:
            return self.run()
        with ThreadExecutor(*self._passes) as executor:
            return executor.run()

    def passes_of(self, tape: Tape) -> Tape:
        """Leave out the updates, but keep the casts of gradients to fp32 that those do."""
        if not self.updates_come_last:
            return tape
        operations = []
        for operation in tape.operations:
            if operation.origin is not UPDATE_ORIGIN:
                operations.append(operation)
                continue
            pairs = zip(operation.argument("cast") or (), operation.argument("gradients") or (), strict=False)
            operations += [
                Operation(_COPY, (fp32, source), {}, (), (fp32.buffer,), operation.origin, creates=(fp32,))
                for fp32, source in pairs
                if fp32
            ]
        return replace(tape, operations=tuple(operations))

    def update_with(self, gradients: Tensors) -> bool:
        if not (self.has_update and self._updates_depend_only_on_gradients):
            return False
        if not self.updates:
            return self._run_with_gradients(gradients)
        keys = {view: key for key, view in self.tape.outputs.items() if key in gradients}
        if any(view not in keys for update in self.updates for view in update.gradients.values()):
            return False
        for update in self.updates:
            own = {parameter: gradients[keys[view]] for parameter, view in update.gradients.items()}
            update.apply({parameter: gradient.to(self.device) for parameter, gradient in own.items()})
        return True

    @contextmanager
    def zero_learning_rate(self) -> Iterator[None]:
        """Keep recorded updates from moving the weights, as timing repeats one batch until it could reach NaN."""
        for update in self.updates:
            update.load([group | {"lr": 0.0} for group in update.optimizer.param_groups])
        try:
            yield
        finally:
            for update in self.updates:
                update.load()

    def _run_with_gradients(self, gradients: Tensors) -> bool:
        """Run the tape, but overwrite each gradient just before an inlined optimizer reads it."""
        remaining = {
            view: key for key, view in self.tape.outputs.items() if key.kind == "gradient" and key in gradients
        }
        operations: list[Operation] = []
        for operation in self.tape.operations:
            for view in operation.views() if operation.origin.phase == "update" else ():
                if view in remaining:
                    source = gradients[remaining.pop(view)]
                    overwrite = ExternKernel(
                        "overwrite", lambda target, source=source: target.copy_(source), ("out",), frozenset({"out"})
                    )
                    operations.append(Operation(overwrite, (view,), {}, (), (), operation.origin))
            operations.append(operation)
        if len(operations) == len(self.tape.operations):
            return False
        tape = replace(self.tape, operations=tuple(operations))
        with ThreadExecutor(tape, one_lane(operation_graph(tape))) as executor:
            executor.step()
        return True

    @cached_property
    def _state(self) -> Tensors:
        state = dict(self._context.weights)
        weights = {(tensor.data_ptr(), tensor.shape) for tensor in state.values()}
        updated_buffers = self._written_buffers(by_updates=True).intersection(self.tape.persistent)
        updated = {self.tape.persistent[buffer].data_ptr() for buffer in updated_buffers}
        names = dict(self._context.state_names)
        for number, tensor in enumerate(persistent_writes(self.tape)):
            if (tensor.data_ptr(), tensor.shape) in weights:
                continue
            name = names.pop(tensor.data_ptr(), f"changed tensor {number}")
            is_updated = tensor.untyped_storage().data_ptr() in updated
            state[Key("optimizer state" if is_updated else "buffer", name)] = tensor
        return state

    @cached_property
    def _written_state(self) -> list[Tensor]:
        written = {storage_key(tensor) for tensor in persistent_writes(self.tape)}
        return [tensor for tensor in self._state.values() if storage_key(tensor) in written]

    @cached_property
    def _plan(self) -> Plan:
        return one_lane(operation_graph(self.tape))

    @cached_property
    def _passes(self) -> tuple[Tape, Plan]:
        tape = self.passes_of(self.tape)
        return tape, one_lane(operation_graph(tape))

    @cached_property
    def _updates_depend_only_on_gradients(self) -> bool:
        """False if other operations change a weight, as clamping does, or a gradient after its update reads it."""
        changed_state = self._written_buffers(by_updates=False).intersection(self.tape.persistent)
        used_by_updates: set[int] = set()
        for operation in self.tape.operations:
            if operation.origin.phase == "update":
                used_by_updates.update(view.buffer for view in operation.views())
            elif any(access.writes and access.buffer in used_by_updates for access in accesses(operation, self.tape)):
                return False
        return used_by_updates.isdisjoint(changed_state)

    def _written_buffers(self, *, by_updates: bool) -> set[int]:
        operations = (op for op in self.tape.operations if (op.origin.phase == "update") == by_updates)
        return {access.buffer for op in operations for access in accesses(op, self.tape) if access.writes}


def precision_of(tape: Tape) -> Precision:
    dtypes = {view.dtype for operation in tape.operations for view in operation.views()}
    if torch.bfloat16 in dtypes:
        return "bf16"
    return "fp16" if torch.float16 in dtypes else "fp32"


@contextmanager
def replay_modes(device: torch.device) -> Iterator[None]:
    """Set the modes in which a tape must run.

    Autocast is off, since the tape already holds its casts. Gradient mode is on, since without it an LSTM on the CPU
    keeps no workspace for its backward pass.
    """
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    # Inside a `torch.autocast(enabled=False)` block, an eager step's own region would never clear its cache of casts.
    autocast_was_enabled = torch.is_autocast_enabled(device.type)
    torch.set_autocast_enabled(device.type, False)
    try:
        with on_device, torch.enable_grad():
            yield
    finally:
        torch.set_autocast_enabled(device.type, autocast_was_enabled)
