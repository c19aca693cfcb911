"""Recording one real call of a user's step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..device.torch_private import tree_flatten
from ..errors import Blocker, UnreplayableError
from ..recording.code_watch import CodeWatch
from ..recording.crawler import Stash
from ..recording.guards import PLAIN, Guard
from ..recording.program import HOST_CALL
from ..recording.recorder import Recording, record_once, run_routine, set_paused
from ..recording.replayable import blockers_in, differences
from ..recording.source_lines import line_naming
from ..recording.watchers import HiddenWrites
from ..runs.run import LOSS
from ..tape.effects import lasting_writes
from ..tape.tape import Key, Origin, Tape, Tensors
from .arguments import Arguments
from .case import Case
from .effects import Effects, EffectsWatch
from .host_calls import SET_BY_HAND, HostCalls, Stepper, parameters_of
from .observation import Observation

_OUTSIDE_ANY_LAYER = str(Origin(LOSS, "loss"))


@dataclass(frozen=True)
class Call:
    tape: Tape  # Its outputs are the tensors of its effects, and the parameters' gradients as the call left them.
    steppers: tuple[Stepper, ...]
    effects: Effects
    found_gradients: tuple[int | None, ...]  # Each parameter's gradient's address when the call began.

    @cached_property
    def written(self) -> set[int]:
        """The addresses of the lasting memory that it changes."""
        return {tensor.untyped_storage().data_ptr() for tensor in lasting_writes(self.tape)}


def gradient_addresses(parameters: Iterable[Tensor]) -> tuple[int | None, ...]:
    return tuple(None if (gradient := p.grad) is None else gradient.untyped_storage().data_ptr() for p in parameters)


@torch.no_grad()
def load_inputs(case: Case, arguments: Arguments) -> None:
    for own, tensor in zip(case.inputs, arguments.tensors, strict=True):
        own.copy_(tensor)


@torch.no_grad()
def write_back(case: Case, call: Call, arguments: Arguments) -> None:
    """What the step changed in place in its own copies, it would have changed in the caller's tensors."""
    for own, tensor in zip(case.inputs, arguments.tensors, strict=True):
        if own.untyped_storage().data_ptr() in call.written:
            tensor.copy_(own)


def record_call(
    case: Case, arguments: Arguments, earlier: Call | None, observation: Observation | None = None
) -> tuple[Any, Call]:
    """Take the step, and give its result too. Raises UnreplayableError, afterwards, if no replay could repeat it.

    With no `earlier` recording to compare with, this one looks more closely.
    """
    passed = _on_own_tensors(case, arguments)
    found, effects_watch = gradient_addresses(case.parameters.values()), EffectsWatch(passed, arguments)
    code = None if earlier else case.code
    hidden = None if earlier else HiddenWrites(t for t, _ in case.guards.tensors if t.device == case.device)
    host_calls = HostCalls(case.optimizers, partial(_around_host_call, case, code, observation))
    left: list[tuple[Effects, Tensors, list[Guard]]] = []

    def step() -> Tensors:
        args, kwargs = passed.given
        with case.guards.watching_streams() as advanced, host_calls.watching():
            result = case.step(*args, **kwargs)
        set_paused(True)
        case.code.ignore(True)
        changed = [guard for guard in case.guards.changed() if not _take_as_stash(case, guard)]
        effects, made = effects_watch.after(result, case.stashes)
        left.append((effects, made, [*changed, *advanced]))
        return made | {Key("gradient", name): p.grad for name, p in case.parameters.items() if p.grad is not None}

    if observation:
        observation.begin_stretch([])
    generators = earlier.tape.generators if earlier else case.guards.generators
    recording = record_once(
        step,
        case.model,
        case.inputs,
        case.device,
        generators=generators,
        watchers=[hidden] if hidden else [],
        code=code,
    )
    ((effects, made, changed),) = left
    call = Call(recording.tape, tuple(host_calls.steppers), effects, found)
    if observation:
        observation.end(made | {Key("gradient", n): p.grad for n, p in case.parameters.items() if p.grad is not None})
    write_back(case, call, arguments)
    result = effects.apply(arguments, made.__getitem__)

    blockers = [*_recording_blockers(recording), *(hidden.blockers() if hidden else ()), *effects_watch.blockers]
    blockers += [
        replace(one, lines=line_naming("param_groups", case.code.scopes)) if one.cause == SET_BY_HAND else one
        for one in host_calls.blockers
    ]
    blockers += [_python_change(case, guard) for guard in changed]
    if not set(case.optimizers) <= set(call.steppers):
        blockers.append(Blocker("it did not call optimizer.step(). Every call must take one whole step"))
    if arguments.overlap() and call.written & {own.untyped_storage().data_ptr() for own in case.inputs}:
        blockers.append(Blocker("it changes an argument in place that shares memory with another. Pass a clone"))
    if blockers := blockers or list(_differences(earlier, call) if earlier else ()):
        raise UnreplayableError(
            replace(one, subject=one.subject.replace(_OUTSIDE_ANY_LAYER, "the step")) for one in blockers
        )
    if not earlier:
        case.renew_guards(arguments, passed)
    return result, call


def _on_own_tensors(case: Case, arguments: Arguments) -> Arguments:
    """The step gets new views of the case's inputs, so that nothing it does to a tensor object outlasts the call."""
    case.inputs = case.inputs or [torch.empty_like(tensor, device=case.device) for tensor in arguments.tensors]
    load_inputs(case, arguments)
    views = {id(tensor): own.detach() for own, tensor in zip(case.inputs, arguments.tensors, strict=True)}
    for tensor in arguments.tensors:
        views[id(tensor)].requires_grad_(tensor.requires_grad).grad = views.get(id(tensor.grad))
    return arguments.with_tensors(list(views.values()))


def _around_host_call(
    case: Case, code: CodeWatch | None, observation: Observation | None, stepper: Stepper, starting: bool
) -> None:
    gradients = [parameter.grad for parameter in parameters_of(stepper)]
    if starting:
        names = {parameter: name for name, parameter in case.parameters.items()}
        run_routine(
            HOST_CALL, ([names.get(parameter, "a parameter") for parameter in parameters_of(stepper)], gradients)
        )
        set_paused(True)
    if code:
        code.ignore(starting)
    if observation:
        observation.end_stretch(gradients) if starting else observation.begin_stretch(gradients)
    set_paused(starting)


def _take_as_stash(case: Case, guard: Guard) -> bool:
    """A replay can store new tensors there too. If the step also reads the old ones, its two recordings will differ."""
    leaves = tree_flatten(guard.read())[0]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)]
    if guard.holder is None or not tensors or len(tensors) + sum(isinstance(x, PLAIN) for x in leaves) < len(leaves):
        return False
    if any(tensor.device != case.device for tensor in tensors):
        return False
    case.stashes.append(Stash(guard.holder, guard.name))
    return True


def _recording_blockers(recording: Recording) -> Iterator[Blocker]:
    tape = recording.tape
    changeable = frozenset(tape.persistent) - set(tape.constants)  # Between calls, the user may change any tensor.
    peeks = {peek.lines for peek in recording.peeks}
    for blocker in blockers_in(replace(recording, input_buffers=changeable)):
        hint = ". To log a value, return the tensor and read it outside the step" * (blocker.lines in peeks)
        yield replace(blocker, cause=blocker.cause + hint)


def _python_change(case: Case, guard: Guard) -> Blocker:
    advice = "Change that outside the step, or keep it in a tensor that is changed in place"
    codes = case.code.scopes
    lines = line_naming(guard.name, codes) or line_naming("data", codes)
    return Blocker(f"it changes '{guard.label}' in Python, and a replay would not. {advice}", lines=lines)


def _differences(first: Call, second: Call) -> Iterator[Blocker]:
    yield from differences(first.tape, second.tape)

    def lasting(call: Call) -> list[int]:
        return [call.tape.persistent[b].data_ptr() for b in sorted(call.tape.kept) if b in call.tape.persistent]

    ours, theirs = ((call.steppers, call.effects, call.tape.outputs, lasting(call)) for call in (first, second))
    if ours != theirs:
        yield Blocker("what it returns or stores, or which optimizers it steps, changes from one call to the next")
