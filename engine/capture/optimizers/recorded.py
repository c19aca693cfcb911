"""One `optimizer.step()` as operations, a bucket of tensors each, which start as soon as their gradients exist.

    host     param_groups ─ load(), count() ─┐
    device                                   └▶ settings ··· forward ··· backward ─┬──────┬──────┐
                                                                                 update update update

The optimizer keeps its own weights, state and `param_groups`, so it may step for real at any time in between.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from ...device.torch_private import add_to_all, has_step_hooks, note_stepped
from ...kernels import availability, updates
from ...kernels.flow import Flow, Position
from ...kernels.rule import call, kernel
from ...runs.run import OPTIMIZER
from ...runtime.buffers import Buffers
from ...tape.tape import Operation, Origin, Tape, View
from ..segments import HOST_CALL
from .forms import ROW, Form, Group, adam_step, form_of, row_of, sgd_step
from .static_state import home_of

_ORIGIN = Origin(OPTIMIZER, "update")


class Lasting:
    """Numbers further tensors as a tape's persistent buffers."""

    def __init__(self, tape: Tape) -> None:
        self._persistent, self._bytes = dict(tape.persistent), dict(tape.buffer_bytes)
        self._numbers = {storage.data_ptr(): buffer for buffer, storage in tape.persistent.items()}
        self._next = max(self._bytes, default=0) + 1
        self.tape = replace(tape, persistent=self._persistent, buffer_bytes=self._bytes)

    def view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        if (buffer := self._numbers.setdefault(storage.data_ptr(), self._next)) == self._next:
            self._persistent[buffer], self._bytes[buffer], self._next = storage, storage.nbytes(), buffer + 1
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)


@kernel("steps", "powers")
def count_steps(steps: list[Tensor], rate: Tensor, powers: Tensor) -> None:
    """Add one to each, and give each beta to the power of each."""
    add_to_all(steps, 1)
    torch.pow(rate[2:4, None], torch.stack(steps), out=powers)


@dataclass(frozen=True)
class _Part:
    """Those of one group's parameters that have a gradient."""

    index: int  # Of the group.
    form: Form
    parameters: list[Tensor]
    state: dict[str, list[Tensor]]
    numbers: Tensor  # The row of settings, and after it two numbers for each parameter.
    counts: list[Any]  # Adam's, as NumPy arrays, if it is the host that counts.


class RecordedUpdate:
    gradients: Mapping[Tensor, View]  # On the call's tape, once it is there.

    def __init__(self, optimizer: Optimizer, stepped: Sequence[Tensor]) -> None:
        """`stepped` starts with the parameter whose gradient comes last. `why_host_call` must have found no reason."""
        self.optimizer, self.stepped, self._device = optimizer, list(stepped), stepped[0].device
        self._by_kernels, self._forms = availability.covers(self._device), self._read_forms()
        rank = {parameter: number for number, parameter in enumerate(stepped)}
        groups = [sorted(filter(rank.__contains__, g["params"]), key=rank.__getitem__) for g in optimizer.param_groups]
        sizes = [ROW * (1 + (2 * len(members) + ROW - 1) // ROW) for members in groups if members]  # Rows stay aligned.
        dtype = torch.float32 if self._by_kernels else torch.float64
        self._numbers = torch.zeros(sum(sizes), dtype=dtype, device=self._device)
        self._loaded: object = None
        pieces = iter(self._numbers.split(sizes))
        self._parts = [self._part(index, members, next(pieces)) for index, members in enumerate(groups) if members]
        self._kept = [(p, name) for x in self._parts for name in x.form.state_names.values() for p in x.parameters]
        self._names = [name for _, name in self._kept]
        self._held: list[object] = []
        self._holders: list[Any] = []
        self._addresses = self._read_addresses()

    def fits(self) -> bool:
        """Would the optimizer still do what the operations do?"""
        if has_step_hooks(self.optimizer) or self._read_forms() != self._forms:
            return False
        return self._read_addresses() == self._addresses or (
            all(home_of(self.optimizer, *one) is not None for one in self._kept)
            and self._read_addresses() == self._addresses
        )

    def load(self, groups: Sequence[Group] | None = None, *, counted: bool = False) -> None:
        """Before the operations run. With `counted`, it is for the step that the optimizer has just taken."""
        rows = [row_of(part.form, (groups or self.optimizer.param_groups)[part.index]) for part in self._parts]
        steps = [[count.item() + (not counted) for count in part.counts] for part in self._parts]
        if (rows, steps) == self._loaded:
            return
        values: list[float] = []
        for part, row, counts in zip(self._parts, rows, steps, strict=True):
            rate, _, beta1, beta2, *_ = row
            own = [*row, *(rate / (1 - beta1**n) for n in counts), *((1 - beta2**n) ** 0.5 for n in counts)]
            values += own + [0.0] * (len(part.numbers) - len(own))
        # PyTorch keeps pinned memory until the copy has run, so the host may be many steps ahead.
        staged = torch.tensor(values, dtype=self._numbers.dtype, device="cpu")
        self._numbers.copy_(staged.pin_memory() if self._numbers.is_cuda else staged, non_blocking=True)
        self._loaded = rows, steps

    def count(self) -> None:
        """Do what `step()` does on the host."""
        for part in self._parts:
            for count in part.counts:
                count[()] = count.item() + 1
        torch.autograd.graph.increment_version(self.stepped)
        note_stepped(self.optimizer)

    def put(self, tape: Tape, position: int, gradients: Mapping[Tensor, View]) -> Tape:
        """In place of the operation at that position."""
        lasting = Lasting(tape)
        lists = [
            {"weights": list(map(lasting.view, part.parameters)), "gradients": [gradients[p] for p in part.parameters]}
            | {name: list(map(lasting.view, tensors)) for name, tensors in part.state.items()}
            for part in self._parts
        ]
        numbers = [lasting.view(part.numbers) for part in self._parts]
        flow, at = Flow(lasting.tape), (position,)
        flow.put(at, Operation(HOST_CALL, ([], list(gradients.values())), {}, (), (), _ORIGIN))
        every = [self._operations(flow, at, *one) for one in zip(self._parts, lists, numbers, strict=True)]
        flow.put(at, *(operation for operations in every for operation in operations))
        return flow.as_tape()

    def apply(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Run the operations alone, on these gradients."""
        lasting = Lasting(Tape(self._device, (), {}, {}, {}, {}))
        views = {parameter: lasting.view(gradients[parameter]) for parameter in self.stepped}
        buffers = Buffers(tape := self.put(lasting.tape, 0, views))
        for operation in tape.operations:
            buffers.run(operation)

    def _part(self, index: int, parameters: list[Tensor], numbers: Tensor) -> _Part:
        form = self._forms[index]
        assert isinstance(form, Form)
        state: dict[str, list[Any]] = {
            ours: [home_of(self.optimizer, parameter, theirs) for parameter in parameters]
            for ours, theirs in form.state_names.items()
        }
        counts = state.pop("steps") if self._by_kernels and form.counts_on_host else []
        return _Part(index, form, parameters, state, numbers, [count.numpy() for count in counts])

    def _operations(
        self, flow: Flow, at: Position, part: _Part, lists: dict[str, list[View]], numbers: View
    ) -> list[Operation]:
        is_sgd, count, row = part.form.kind is SGD, len(part.parameters), numbers.narrow(0, 0, ROW)
        buckets = updates.in_buckets(flow, at, lists, range(count), take_casts=self._by_kernels)
        operations: list[Operation] = []
        if not self._by_kernels:
            for own in reversed(buckets):
                del own["cast"]
                operations.append(call(sgd_step if is_sgd else adam_step, _ORIGIN, (), **own, rate=row, form=part.form))
            return operations
        powers, done = replace(numbers, offset=numbers.offset + ROW, sizes=(2, count), strides=(count, 1)), 0
        if "steps" in lists:
            powers = flow.new_view(powers.sizes, powers.strides, powers.dtype)
        for own in buckets:
            own.pop("steps", None)
            if not is_sgd:
                own["powers"], done = powers.narrow(1, done, len(own["weights"])), done + len(own["weights"])
            routine = updates.sgd_update if is_sgd else updates.adam_update
            operations.append(call(routine, _ORIGIN, own["cast"], **own, rate=row, settings=part.form.for_kernel))
        if "steps" in lists:
            operations.append(call(count_steps, _ORIGIN, [powers], steps=lists["steps"], rate=row, powers=powers))
        return operations[::-1]

    def _read_forms(self) -> list[Form | str]:
        return [form_of(self.optimizer, group) for group in self.optimizer.param_groups]

    def _read_addresses(self) -> list[int] | None:
        """It runs before every replay, and a tensor hashes in Python, so it goes by identity."""
        state: Any = self.optimizer.state
        if len(held := [*state, *state.values()]) != len(self._held) or not all(map(is_, held, self._held)):
            self._held = held
            self._holders = [state.get(parameter) for parameter, _ in self._kept]
        try:
            return list(map(Tensor.data_ptr, map(dict.get, self._holders, self._names)))  # type: ignore[arg-type]
        except TypeError:  # The state has been cleared.
            return None
