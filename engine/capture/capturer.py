"""Captures a step function from the calls that are made of it, without taking any step of its own.

    call 1   traced     shows which code runs, and so what to guard
    call 2   recorded   gives the tape
    call 3   observed   is recorded again, and a replay of the tape must give its results

The three calls must be consecutive, unless their input signature has been seen before, as when several shapes take
turns or gradients accumulate over calls.
"""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..errors import GraphBreak
from ..runtime.snapshot import HOST
from .arguments import Arguments
from .data_dependent_reads import ExactValue, ValueGuard
from .observation import Observation
from .program import Program
from .recorded_call import RecordedCall, record_call
from .segment_step import StepContext, precision_of
from .specialization import Modes, Specialization, read_modes, trace_call
from .step_function import StepFunction

MAX_VALUE_COMBINATIONS = 16
BEING_CAPTURED = "it was being traced, recorded or checked"
OTHER_VALUE = "Python read another value from a tensor than the recorded one"

_MAX_UNPRODUCTIVE_CALLS = 20  # With no replay in between.
_TRACE_INTERVAL = 16  # After that many, only one call in so many is traced, since tracing is slow.
_MAX_CANDIDATES = 8
_SIGNATURES_REMEMBERED = 64


@dataclass(frozen=True)
class CapturedCall:
    """A Program, with the Python side of the call that it replays."""

    program: Program
    call: RecordedCall
    example: Arguments  # The arguments of one such call, on the static inputs.
    autocast_dtype: torch.dtype | None  # Of an autocast region around the call.
    recording_s: float


@dataclass(frozen=True)
class ObservedCall:
    """A recording, and a later real call to check it against."""

    call: RecordedCall
    observation: Observation
    example: Arguments
    batch: Sequence[torch.Tensor]  # Copies of that call's tensors, on the host.
    recording_s: float

    def finish(self) -> CapturedCall:
        """Build the Program. Raises UnreplayableError if its replay differs from the real call."""
        call, specialization = self.call, self.call.specialization
        step, device_type = specialization.step, specialization.device.type
        context = StepContext(
            model=specialization.model,
            precision=step.precision or precision_of(call.tape),
            description=step.description,
            parameters=specialization.parameters,
            optimizers=step.optimizers,
            inputs=specialization.inputs,
            sample_batches=[self.batch] if self.batch else (),
        )
        program = Program(
            call.tape, call.steppers, call.reads, context, self.observation, exact_updates=step.exact_updates
        )
        autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return CapturedCall(program, call, self.example, autocast_dtype, self.recording_s)


@dataclass(frozen=True)
class EagerCall:
    """What came of one call that really ran."""

    result: Any
    reason: str  # Why it was not replayed.
    graph_breaks: Sequence[GraphBreak] = ()
    observed: ObservedCall | None = None
    gave_up: bool = False  # So many calls have led to no replay that most are no longer traced.


@dataclass(eq=False)
class _Candidate:
    """A capture that is under way."""

    specialization: Specialization
    recurring: bool  # It is kept while other kinds of call come in between.
    recorded: RecordedCall | None = None

    def accepts(self, arguments: Arguments) -> bool:
        return not self.recorded or (self.recorded.gradients_match() and self.recorded.value_guards_hold(arguments))


class Capturer:
    def __init__(self, step: StepFunction) -> None:
        self.step = step
        self.used_names: set[str] = set()  # The attribute names that the step's code is known to use.
        self._ddp_modules: list[DistributedDataParallel] = []
        self._candidates: list[_Candidate] = []
        self._signatures: deque[object] = deque(maxlen=_SIGNATURES_REMEMBERED)
        self._unproductive_calls = 0
        self._values_seen: set[tuple[ExactValue, ...]] = set()

    def read_modes(self) -> Modes:
        return read_modes(self.step, self._ddp_modules)

    def adopt(self, specialization: Specialization) -> None:
        """Take over what another Capturer has learnt of the same step."""
        self.used_names |= specialization.used_names
        self._ddp_modules += [module for module in specialization.ddp_modules if module not in self._ddp_modules]

    def note_replay(self) -> None:
        self._unproductive_calls = 0
        self._candidates = [candidate for candidate in self._candidates if candidate.recurring]

    def call(
        self, arguments: Arguments, captured: Iterable[Specialization] = (), *, has_room: bool = True
    ) -> EagerCall:
        """Take the step for real, and advance the capture of calls like this one.

        `captured` are the specializations that have a replay. If there is no room for another, only consecutive calls
        lead to a capture.
        """
        modes = self.read_modes()
        captured = list(captured)
        known = [*captured, *(candidate.specialization for candidate in self._candidates)]
        valid = [
            item for item in known if item.matches(arguments, modes) and item.can_be_recorded and item.guards.hold()
        ]
        candidate = next(
            (item for item in self._candidates if item.specialization in valid and item.accepts(arguments)), None
        )
        if candidate is None and valid:
            if captured and len(self._values_seen) > MAX_VALUE_COMBINATIONS:
                return self._call_eagerly(arguments, OTHER_VALUE)
            candidate = _Candidate(valid[-1].copy(), recurring=has_room)
        kept = [other for other in self._candidates if other.recurring and other is not candidate]
        self._candidates = kept[1 - _MAX_CANDIDATES :]
        if candidate is None:
            return self._trace(arguments, modes, _why_no_match(known, arguments, modes), has_room)
        if candidate.recorded is None:
            return self._record(candidate, arguments, may_refuse=not captured)
        return self._observe(candidate, candidate.recorded, arguments)

    def _call_eagerly(self, arguments: Arguments, reason: str) -> EagerCall:
        return EagerCall(self.step.function(*arguments.args, **arguments.kwargs), reason)

    def _trace(self, arguments: Arguments, modes: Modes, reason: str, has_room: bool) -> EagerCall:
        self._unproductive_calls += 1
        if self._unproductive_calls > _MAX_UNPRODUCTIVE_CALLS and self._unproductive_calls % _TRACE_INTERVAL:
            return self._call_eagerly(arguments, reason)
        signature = arguments.signature(used_names=()), modes
        result, specialization, graph_breaks = trace_call(self.step, arguments, modes)
        self.adopt(specialization)
        if not graph_breaks:
            self._candidates.append(_Candidate(specialization, recurring=has_room and signature in self._signatures))
        self._signatures.append(signature)
        return EagerCall(result, reason, graph_breaks, gave_up=self._unproductive_calls == _MAX_UNPRODUCTIVE_CALLS)

    def _record(self, candidate: _Candidate, arguments: Arguments, *, may_refuse: bool) -> EagerCall:
        result, call = record_call(candidate.specialization, arguments)
        graph_breaks = list(call.graph_breaks)
        self._values_seen.add(tuple(guard.expected for guard in call.reads.value_guards))
        if may_refuse and len(self._values_seen) > MAX_VALUE_COMBINATIONS:
            graph_breaks += too_many_values(call.reads.value_guards)
        if not graph_breaks:
            candidate.recorded = call
            self._candidates.append(candidate)
        return EagerCall(result, BEING_CAPTURED, graph_breaks)

    def _observe(self, candidate: _Candidate, first: RecordedCall, arguments: Arguments) -> EagerCall:
        example = candidate.specialization.on_static_inputs(arguments)  # Before the step can change the containers.
        batch = [static.to(HOST, copy=True) for static in candidate.specialization.inputs]
        observation = Observation(candidate.specialization.device)
        started = time.perf_counter()
        result, second = record_call(candidate.specialization, arguments, first, observation)
        recording_s = time.perf_counter() - started - observation.overhead_s
        if second.reads.values != first.reads.values:  # Either may have taken the rare path, so start again.
            self._candidates.append(_Candidate(candidate.specialization, candidate.recurring))
            return EagerCall(result, OTHER_VALUE, second.graph_breaks)
        observed = None if second.graph_breaks else ObservedCall(first, observation, example, batch, recording_s)
        return EagerCall(result, BEING_CAPTURED, second.graph_breaks, observed)


def too_many_values(value_guards: Iterable[ValueGuard]) -> list[GraphBreak]:
    cause = (
        f"it reads a tensor's value in Python, which has taken more than {MAX_VALUE_COMBINATIONS} values. Each would "
        "need a replay of its own. Keep the choice in tensors, as torch.where(mask, a, b) does. To log a value, "
        "return the tensor and read it outside the step"
    )
    return [GraphBreak(cause, str(guard.origin), guard.lines) for guard in value_guards]


def _why_no_match(known: Sequence[Specialization], arguments: Arguments, modes: Modes) -> str:
    """Explain a cache miss by the specialization that comes closest to the call."""
    matching = [specialization for specialization in known if specialization.matches(arguments, modes)]
    closest = (matching or known)[-1] if known else None
    return (closest and closest.why_no_match(arguments, modes)) or BEING_CAPTURED
