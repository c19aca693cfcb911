"""Recording one real call of a user's step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.guards.builder import StoredTensor
from ..capture.guards.code_tracer import CodeTracer
from ..capture.guards.guard_set import PLAIN, Guard
from ..capture.host_calls import SET_BY_HAND, HostCalls, Stepper, handed_to, parameters_of
from ..capture.recorder import Recording, record_once, run_extern_kernel, set_paused
from ..capture.replayable import differences, graph_breaks_in
from ..capture.segments import HOST_CALL
from ..capture.source_lines import line_that_names
from ..capture.watchers import HiddenWrites
from ..device import ranks
from ..device.torch_private import copy_all, tree_flatten
from ..errors import GraphBreak
from ..runs.run import LOSS
from ..runtime.asking import Questions
from ..tape.effects import persistent_writes
from ..tape.tape import Key, Origin, Tape, Tensors
from .answers import Answers, answers_in
from .arguments import Arguments
from .case import Case
from .effects import Effects, EffectsWatch
from .observation import Observation

_OUTSIDE_ANY_LAYER = str(Origin(LOSS, "loss"))


@dataclass(frozen=True)
class Call:
    tape: Tape  # Its outputs are the tensors of its effects, and the parameters' gradients as the call left them.
    steppers: tuple[Stepper, ...]
    effects: Effects
    answers: Answers
    without_gradient: list[Tensor]  # The parameters that had none when the call began.
    gradient_homes: dict[Tensor, Tensor]  # By parameter: the gradients that were there, and that the tape uses.
    graph_breaks: tuple[GraphBreak, ...] = ()

    @cached_property
    def written(self) -> set[int]:
        """The addresses of the lasting memory that it changes."""
        return {tensor.untyped_storage().data_ptr() for tensor in persistent_writes(self.tape)}

    @cached_property
    def _questions(self) -> Questions:
        return Questions(self.answers.value_guards)

    def fits(self, case: Case, arguments: Arguments) -> bool:
        """A gradient that it added to must be there, one that it made must be absent, and its guards must hold."""
        if any(p.grad is not None for p in self.without_gradient) or any(p.grad is None for p in self.gradient_homes):
            return False
        if not self.answers.value_guards:
            return True
        load_inputs(case, arguments)
        with ranks.alone():
            return self._questions.hold()

    def bring_gradients_home(self) -> None:
        """Gradients that an earlier call began to add up lie wherever that call made them."""
        moved = {
            p: home
            for p, home in self.gradient_homes.items()
            if p.grad is not None and p.grad.data_ptr() != home.data_ptr()
        }
        if moved:
            with torch.no_grad():
                copy_all(list(moved.values()), [p.grad for p in moved])  # type: ignore[misc]
        for parameter, home in moved.items():
            parameter.grad = home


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
    """Take the step, and give its result too. The Call's `graph_breaks` say why no replay could repeat it.

    With no `earlier` recording to compare with, this one looks more closely.
    """
    if earlier:
        earlier.bring_gradients_home()
    passed = on_own_tensors(case, arguments)
    found, effects_watch = {p: p.grad for p in case.parameters.values()}, EffectsWatch(passed, arguments)
    code = None if earlier else case.code
    hidden = None if earlier else HiddenWrites(t for t, _ in case.guards.tensors if t.device == case.device)
    host_calls = HostCalls(case.optimizers, partial(_around_host_call, case, code, observation))
    left: list[tuple[Effects, Tensors, list[Guard]]] = []

    def step() -> Tensors:
        args, kwargs = passed.given
        with case.guards.watching_iterators() as advanced, host_calls.watching():
            result = case.step(*args, **kwargs)
        set_paused(True)
        case.code.ignore(True)
        changed = [guard for guard in case.guards.changed() if not _take_as_stash(case, guard)]
        effects, made = effects_watch.after(result, case.stashes)
        left.append((effects, made, [*changed, *advanced]))
        return made | {Key("gradient", name): p.grad for name, p in case.parameters.items() if p.grad is not None}

    if observation:
        observation.begin_segment([])
    generators = earlier.tape.generators if earlier else case.guards.generators
    recording = record_once(
        step,
        case.model,
        case.inputs,
        case.device,
        generators=generators,
        watchers=list(filter(None, [hidden, observation.muting if observation else None])),
        code=code,
    )
    ((effects, made, changed),) = left
    answers, unanswered = answers_in(recording, case.parameters.values())
    used = {storage.data_ptr() for storage in recording.tape.persistent.values()}
    homes = {p: one for p, one in found.items() if one is not None and one.untyped_storage().data_ptr() in used}
    absent = [parameter for parameter, gradient in found.items() if gradient is None]
    call = Call(recording.tape, tuple(host_calls.steppers), effects, answers, absent, homes)
    if observation:
        observation.end(made | {Key("gradient", n): p.grad for n, p in case.parameters.items() if p.grad is not None})
    write_back(case, call, arguments)
    result = effects.apply(arguments, made.__getitem__)

    graph_breaks = [
        *_recording_blockers(unanswered),
        *(hidden.graph_breaks() if hidden else ()),
        *effects_watch.graph_breaks,
    ]
    graph_breaks += [
        replace(one, lines=line_that_names("param_groups", case.code.scopes)) if one.cause == SET_BY_HAND else one
        for one in host_calls.graph_breaks
    ]
    graph_breaks += [_python_change(case, guard) for guard in changed]
    if not call.steppers and not any(operation.origin.phase == "backward" for operation in call.tape.operations):
        graph_breaks.append(GraphBreak("it did not call optimizer.step() or backward(). Wrap the whole training step"))
    if arguments.overlap() and call.written & {own.untyped_storage().data_ptr() for own in case.inputs}:
        graph_breaks.append(GraphBreak("it changes an argument in place that shares memory with another. Pass a clone"))
    if earlier and not graph_breaks and earlier.answers.given == answers.given:
        graph_breaks += _differences(earlier, call)
    if not (earlier or graph_breaks):
        case.renew_guards(arguments, passed)
    named = (replace(one, subject=one.subject.replace(_OUTSIDE_ANY_LAYER, "the step")) for one in graph_breaks)
    return result, replace(call, graph_breaks=tuple(named))


def on_own_tensors(case: Case, arguments: Arguments) -> Arguments:
    """The step gets new views of the case's inputs, so that nothing it does to a tensor object outlasts the call."""
    case.inputs = case.inputs or [torch.empty_like(tensor, device=case.device) for tensor in arguments.tensors]
    load_inputs(case, arguments)
    views = {id(tensor): own.detach() for own, tensor in zip(case.inputs, arguments.tensors, strict=True)}
    for tensor in arguments.tensors:
        views[id(tensor)].requires_grad_(tensor.requires_grad).grad = views.get(id(tensor.grad))
    return arguments.with_tensors(list(views.values()))


def _around_host_call(
    case: Case, code: CodeTracer | None, observation: Observation | None, stepper: Stepper, starting: bool
) -> None:
    gradients = [*(parameter.grad for parameter in parameters_of(stepper)), *handed_to(stepper).values()]
    if starting:
        names = {parameter: name for name, parameter in case.parameters.items()}
        named = [*(names.get(parameter, "a parameter") for parameter in parameters_of(stepper)), *handed_to(stepper)]
        run_extern_kernel(HOST_CALL, (named, gradients))
        set_paused(True)
    if code:
        code.ignore(starting)
    if observation:
        observation.end_segment(gradients) if starting else observation.begin_segment(gradients)
    set_paused(starting)


def _take_as_stash(case: Case, guard: Guard) -> bool:
    """A replay can store new tensors there too. If the step also reads the old ones, its two recordings will differ."""
    leaves = tree_flatten(guard.read())[0]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)]
    if guard.holder is None or not tensors or len(tensors) + sum(isinstance(x, PLAIN) for x in leaves) < len(leaves):
        return False
    if any(tensor.device != case.device for tensor in tensors):
        return False
    case.stashes.append(StoredTensor(guard.holder, guard.name))
    return True


def _recording_blockers(recording: Recording) -> Iterator[GraphBreak]:
    peeks = {peek.lines for peek in recording.reads}
    for blocker in graph_breaks_in(recording):
        hint = ". To log a value, return the tensor and read it outside the step" * (blocker.lines in peeks)
        yield replace(blocker, cause=blocker.cause + hint)


def _python_change(case: Case, guard: Guard) -> GraphBreak:
    advice = "Change that outside the step, or keep it in a tensor that is changed in place"
    codes = case.code.scopes
    lines = line_that_names(guard.name, codes) or line_that_names("data", codes)
    return GraphBreak(f"it changes '{guard.label}' in Python, and a replay would not. {advice}", lines=lines)


def _differences(first: Call, second: Call) -> Iterator[GraphBreak]:
    yield from differences(first.tape, second.tape)

    def lasting(call: Call) -> list[int]:
        return [call.tape.persistent[b].data_ptr() for b in sorted(call.tape.kept) if b in call.tape.persistent]

    ours, theirs = ((call.steppers, call.effects, call.tape.outputs, lasting(call)) for call in (first, second))
    if ours != theirs:
        yield GraphBreak("what it returns or stores, or which optimizers it steps, changes from one call to the next")
