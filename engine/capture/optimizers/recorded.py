"""One `optimizer.step()` as operations on buckets of tensors, each of which starts as soon as its gradients exist.

    host     param_groups ─ load(), count() ─┐
    device                                   └▶ hyperparameters ··· forward ··· backward ─┬──────┬──────┐
                                                                                        update update update

The optimizer keeps its own weights, state and `param_groups`, so it can also step eagerly between replays.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...device.torch_private import has_step_hooks, note_stepped
from ...kernels import availability
from ...kernels.flow import Flow, Position
from ...kernels.optimizers.bucketed_update import UpdateTensors, build_bucketed_update
from ...kernels.optimizers.updates import count_steps
from ...kernels.rule import call
from ...runs.run import OPTIMIZER
from ...runtime.buffers import Buffers
from ...tape.tape import Operation, Origin, Tape, View
from ..segments import HOST_CALL
from .cpu_updates import build_cpu_update
from .group_config import ROW_LENGTH, GroupConfig, ParamGroup, why_unsupported
from .persistent_views import PersistentViews
from .static_state import static_buffer_for

UPDATE_ORIGIN = Origin(OPTIMIZER, "update")


@dataclass(frozen=True)
class _RecordedGroup:
    """The parameters of one group that have a gradient and share a dtype, as those of one launch must."""

    index: int  # In `param_groups`.
    config: GroupConfig
    parameters: list[Tensor]
    state: dict[str, list[Tensor]]  # The static buffers that the operations use, by the optimizer's keys.
    host_steps: list[Any]  # Adam's step counts as NumPy arrays, if it is the host that counts them.
    scalars: Tensor  # A row of hyperparameters, and then Adam's two bias corrections for each parameter.


class RecordedUpdate:
    """An optimizer's step on a tape, with what the host must do around each replay."""

    gradients: Mapping[Tensor, View]  # Each parameter's gradient on the step's tape. `with_update` sets it.

    def __init__(self, optimizer: Optimizer, stepped: Sequence[Tensor]) -> None:
        """`stepped` starts with the parameter whose gradient is ready last. `why_host_call` must have returned None."""
        self.optimizer = optimizer
        self.stepped = list(stepped)
        self._device = stepped[0].device
        self._uses_triton = availability.supports_device(self._device)
        self._configs = self._read_configs()

        members = _members_by_group_and_dtype(optimizer, stepped)
        # Each group's scalars are padded to whole rows, so that all rows are aligned.
        sizes = [ROW_LENGTH * (1 + math.ceil(2 * len(parameters) / ROW_LENGTH)) for _, parameters in members]
        dtype = torch.float32 if self._uses_triton else torch.float64
        self._scalars = torch.zeros(sum(sizes), dtype=dtype, device=self._device)
        self._last_loaded: object = None
        self._groups = [
            self._record_group(index, parameters, scalars)
            for (index, parameters), scalars in zip(members, self._scalars.split(sizes), strict=True)
        ]

        # PyTorch's fused optimizers leave the weights' versions as they are.
        self._versioned = [weight for group in self._groups if not group.config.fused for weight in group.parameters]

        self._state_entries: list[tuple[Tensor, str]] = []
        for group in self._groups:
            for key in group.config.state_keys:
                self._state_entries += [(parameter, key) for parameter in group.parameters]
        self._entry_keys = [key for _, key in self._state_entries]
        self._entry_dicts: list[Any] = []  # `optimizer.state[parameter]` for each entry, as of `_state_contents`.
        self._state_contents: list[object] = []
        self._addresses = self._read_addresses()

    def fits(self) -> bool:
        """Return whether the optimizer's own step would still do what the recorded operations do."""
        if has_step_hooks(self.optimizer) or self._read_configs() != self._configs:
            return False
        if self._read_addresses() == self._addresses:
            return True
        # Some state has been replaced. Looking it up copies it into the static buffers.
        if any(static_buffer_for(self.optimizer, parameter, key) is None for parameter, key in self._state_entries):
            return False
        return self._read_addresses() == self._addresses

    def is_unchanged(self) -> bool:
        """Return whether the optimizer has the recorded options, and its state is still in the recorded memory."""
        return self._read_configs() == self._configs and self._read_addresses() == self._addresses

    def load(self, groups: Sequence[ParamGroup] | None = None, *, counted: bool = False) -> None:
        """Copy the hyperparameters of `groups`, or of the optimizer, to the device. Call it before the operations run.

        With `counted`, they are for the step that the optimizer has just taken, and not for its next one.
        """
        param_groups = groups or self.optimizer.param_groups
        increment = 0 if counted else 1
        rows = [group.config.hyperparameter_row(param_groups[group.index]) for group in self._groups]
        steps = [[step.item() + increment for step in group.host_steps] for group in self._groups]
        if (rows, steps) == self._last_loaded:
            return
        values: list[float] = []
        for group, row, group_steps in zip(self._groups, rows, steps, strict=True):
            lr, _, beta1, beta2, *_ = row
            distinct_steps = set(group_steps)  # Usually there is only one.
            step_sizes = {step: lr / (1 - beta1**step) for step in distinct_steps}
            correction_roots = {step: (1 - beta2**step) ** 0.5 for step in distinct_steps}
            scalars = [*row, *map(step_sizes.__getitem__, group_steps), *map(correction_roots.__getitem__, group_steps)]
            values += scalars + [0.0] * (len(group.scalars) - len(scalars))
        # PyTorch keeps pinned memory alive until its copy has run, so the host may be many steps ahead.
        staged = torch.tensor(values, dtype=self._scalars.dtype, device="cpu")
        self._scalars.copy_(staged.pin_memory() if self._scalars.is_cuda else staged, non_blocking=True)
        self._last_loaded = rows, steps

    def count(self) -> None:
        """Do the bookkeeping that `optimizer.step()` does on the host."""
        for group in self._groups:
            for step in group.host_steps:
                step[()] = step.item() + 1
        torch.autograd.graph.increment_version(self._versioned)
        note_stepped(self.optimizer)

    def put(self, tape: Tape, position: int, gradients: Mapping[Tensor, View]) -> Tape:
        """Return the tape with the update's operations in place of the one at this position."""
        views = PersistentViews(tape)
        tensors = [views.update_tensors(group.parameters, gradients, group.state) for group in self._groups]
        scalars = [views.view(group.scalars) for group in self._groups]
        flow = Flow(views.tape)
        # While the operations are built, this placeholder tells the flow where the gradients are read.
        flow.put((position,), Operation(HOST_CALL, ([], list(gradients.values())), {}, (), (), UPDATE_ORIGIN))
        operations: list[Operation] = []
        for group, group_tensors, group_scalars in zip(self._groups, tensors, scalars, strict=True):
            operations += self._build_operations(flow, (position,), group.config, group_tensors, group_scalars)
        flow.put((position,), *operations)
        return flow.as_tape()

    def apply(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Run only the update's operations, on these gradients."""
        self.bound_to(gradients)()

    def bound_to(self, gradients: Mapping[Tensor, Tensor]) -> Callable[[], None]:
        """Return a function that runs only the update's operations, on the memory of these gradients."""
        views = PersistentViews(Tape(self._device, (), {}, {}, {}, {}))
        gradient_views = {parameter: views.view(gradients[parameter]) for parameter in self.stepped}
        tape = self.put(views.tape, 0, gradient_views)
        buffers = Buffers(tape)

        def run() -> None:
            for operation in tape.operations:
                buffers.run(operation)

        return run

    def _record_group(self, index: int, parameters: list[Tensor], scalars: Tensor) -> _RecordedGroup:
        config = self._configs[index]
        assert config
        state: dict[str, list[Any]] = {}
        for key in config.state_keys:
            state[key] = [static_buffer_for(self.optimizer, parameter, key) for parameter in parameters]
        host_steps = []
        if self._uses_triton and config.counts_steps_on_host:
            host_steps = [step.numpy() for step in state.pop("step")]
        return _RecordedGroup(index, config, parameters, state, host_steps, scalars)

    def _build_operations(
        self, flow: Flow, position: Position, config: GroupConfig, tensors: UpdateTensors, scalars: View
    ) -> list[Operation]:
        row = scalars.narrow(0, 0, ROW_LENGTH)
        if not self._uses_triton:
            return build_cpu_update(tensors, row, config, UPDATE_ORIGIN)
        count = len(tensors.weights)
        operations = []
        if config.is_sgd:
            corrections = None
        elif config.counts_steps_on_host:  # `load` writes them after the row.
            corrections = replace(scalars, offset=scalars.offset + ROW_LENGTH, sizes=(2, count), strides=(count, 1))
        else:
            corrections = flow.new_matrix(2, count)
            operations.append(
                call(
                    count_steps,
                    UPDATE_ORIGIN,
                    [corrections],
                    steps=tensors.steps,
                    hyperparameters=row,
                    powers=corrections,
                )
            )
        return operations + build_bucketed_update(
            flow, position, tensors, lr=row, settings=config.kernel_settings, corrections=corrections
        )

    def _read_configs(self) -> list[GroupConfig | None]:
        groups = self.optimizer.param_groups
        return [None if why_unsupported(group) else GroupConfig.of(self.optimizer, group) for group in groups]

    def _read_addresses(self) -> list[int] | None:
        """Return the address of each tensor of the state, or None if one is missing.

        This runs before every replay, and hashing a tensor calls into Python. So the parameters are looked up again
        only if `optimizer.state` holds other objects than last time.
        """
        state: Any = self.optimizer.state
        contents = [*state, *state.values()]
        if len(contents) != len(self._state_contents) or not all(map(operator.is_, contents, self._state_contents)):
            self._state_contents = contents
            self._entry_dicts = [state.get(parameter) for parameter, _ in self._state_entries]
        tensors: Any = map(dict.get, self._entry_dicts, self._entry_keys)
        try:
            return list(map(Tensor.data_ptr, tensors))
        except TypeError:  # The state has been cleared.
            return None


def _members_by_group_and_dtype(optimizer: Optimizer, stepped: Sequence[Tensor]) -> list[tuple[int, list[Tensor]]]:
    """Return a group's index and its stepped parameters, in the order of `stepped`, for each dtype in each group."""
    rank = {parameter: index for index, parameter in enumerate(stepped)}
    members = []
    for index, group in enumerate(optimizer.param_groups):
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in sorted(filter(rank.__contains__, group["params"]), key=rank.__getitem__):
            by_dtype.setdefault(parameter.dtype, []).append(parameter)
        members += [(index, parameters) for parameters in by_dtype.values()]
    return members
