"""Captures a step function from the calls that are made of it, without taking any step of its own.

    call 1   traced     shows which code runs, and so what to guard
    call 2   recorded   gives the tape
    call 3   observed   is recorded again, and a replay of the tape must give its results

Other calls may come in between. A further shape of a captured step needs a single call: if its recording runs the same
code and the same kernels, the first shape's checks hold for it too.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.parallel import DistributedDataParallel

from ..errors import GraphBreak
from ..runs.run import Check
from ..runtime.snapshot import HOST
from .arguments import Arguments, InputSignature, without_sizes
from .data_dependent_reads import ExactValue, ValueGuard
from .likeness import calls_are_alike
from .observation import Observation, frozen_weights
from .program import Program
from .recorded_call import RecordedCall, record_call
from .segment_step import StepContext, precision_of
from .source_lines import STEP_OWNERS, owner_of
from .specialization import Modes, Specialization, read_modes, trace_call
from .step_function import StepFunction

MAX_VALUE_COMBINATIONS = 16
BEING_CAPTURED = "it was being traced, recorded or checked"
OTHER_VALUE = "Python read another value from a tensor than the recorded one"

_MAX_CANDIDATES = 16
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
    observation: Observation | Check  # Or the Check that the same kernels passed on other shapes.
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
        if isinstance(self.observation, Observation):
            self.observation.drop_log()
        autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return CapturedCall(program, call, self.example, autocast_dtype, self.recording_s)


@dataclass(frozen=True)
class EagerCall:
    """What came of one call that really ran."""

    result: Any
    reason: str  # Why it was not replayed.
    graph_breaks: Sequence[GraphBreak] = ()
    observed: ObservedCall | None = None


# Given a call's recording and the time that it took, this advances the capture. It leaves `result` empty.
Conclusion = Callable[[RecordedCall, float], EagerCall]


@dataclass(eq=False)
class CaptureCandidate:
    """A capture that has begun."""

    specialization: Specialization
    recorded: RecordedCall | None = None
    was_restarted: bool = False

    def accepts(self, arguments: Arguments) -> bool:
        return not self.recorded or (self.recorded.gradients_match() and self.recorded.value_guards_hold(arguments))


class Capturer:
    def __init__(self, step: StepFunction) -> None:
        self.step = step
        self.device = HOST  # Known after the first call.
        self.used_names: set[str] = set()  # The attribute names that the step's code is known to use.
        self._ddp_modules: list[DistributedDataParallel] = []
        self._candidates: deque[CaptureCandidate] = deque(maxlen=_MAX_CANDIDATES)
        self._unlike_others: deque[InputSignature] = deque(maxlen=_SIGNATURES_REMEMBERED)
        self._values_seen: dict[object, set[tuple[ExactValue, ...]]] = defaultdict(set)  # By the arguments' shapes.
        self._code_sizes: WeakKeyDictionary[Specialization, object] = WeakKeyDictionary()  # As their guards saw it.

    def read_modes(self) -> Modes:
        return read_modes(self.step, self._ddp_modules)

    def adopt(self, specialization: Specialization) -> None:
        """Take over what another Capturer has learnt of the same step."""
        self.device = specialization.device
        self.used_names |= specialization.used_names
        self._ddp_modules += [module for module in specialization.ddp_modules if module not in self._ddp_modules]

    @property
    def latest_recording(self) -> RecordedCall | None:
        """That of the capture which advanced last, if it awaits its second."""
        return self._candidates[-1].recorded if self._candidates else None

    def forget_candidates(self) -> None:
        self._candidates.clear()

    def is_capturing(self, arguments: Arguments, *, has_replays: bool) -> bool:
        """Return whether this call would continue a capture, and not begin one.

        Until there is a replay, each new value that Python reads continues it, as too many are a graph break.
        """
        specializations = (item.specialization for item in self._candidates)
        if not any(item.signature == arguments.signature(item.used_names) for item in specializations):
            return False  # This spares most misses the cost of reading the modes.
        modes = self.read_modes()
        if candidate := self._find_candidate(arguments, modes):
            return not candidate.was_restarted
        return not has_replays and any(
            item.recorded and item.recorded.reads.value_guards and _is_valid(item.specialization, arguments, modes)
            for item in self._candidates
        )

    def why_no_match(self, arguments: Arguments, captured: Sequence[CapturedCall]) -> str | None:
        """Explain a cache miss by the specialization that comes closest to the call."""
        modes = self.read_modes()
        known = self._known(captured)
        matching = [specialization for specialization in known if specialization.matches(arguments, modes)]
        closest = (matching or known)[-1] if known else None
        return closest.why_no_match(arguments, modes) if closest else None

    def call(self, arguments: Arguments, captured: Sequence[CapturedCall] = ()) -> EagerCall:
        """Take the step for real, and advance the capture of calls like this one. `captured` have a replay."""
        modes = self.read_modes()
        valid = [item for item in self._known(captured) if _is_valid(item, arguments, modes)]
        has_replay = any(other.call.specialization in valid for other in captured)
        candidate = self._find_candidate(arguments, modes)
        if candidate:
            self._candidates.remove(candidate)
        if not has_replay and (relative := self._find_relative(arguments, modes, captured)):
            return self._record_further_shape(relative, arguments, captured)
        if candidate is None and valid:
            if captured and len(self._values_seen[arguments.shapes]) > MAX_VALUE_COMBINATIONS:
                return EagerCall(self.step.function(*arguments.args, **arguments.kwargs), OTHER_VALUE)
            candidate = CaptureCandidate(valid[-1].copy())
        if candidate is None:
            return self._trace(arguments, modes, self.why_no_match(arguments, captured) or BEING_CAPTURED)
        if candidate.recorded is None:
            return self._record(candidate.specialization, arguments, may_refuse=not captured)
        return self._observe(candidate.recorded, arguments)

    def _note_code_size(self, specialization: Specialization) -> None:
        self._code_sizes[specialization] = _code_size(specialization)

    def _known(self, captured: Sequence[CapturedCall]) -> list[Specialization]:
        return [*(other.call.specialization for other in captured), *(item.specialization for item in self._candidates)]

    def _find_candidate(self, arguments: Arguments, modes: Modes) -> CaptureCandidate | None:
        for candidate in reversed(self._candidates):
            if candidate.recorded and not candidate.recorded.draws_hold(arguments):  # The cheapest way to tell most.
                continue
            if _is_valid(candidate.specialization, arguments, modes) and candidate.accepts(arguments):
                return candidate
        return None

    def _find_relative(
        self, arguments: Arguments, modes: Modes, captured: Sequence[CapturedCall]
    ) -> Specialization | None:
        """Return a captured specialization that would match the call but for its shapes."""
        if self.step.static_inputs or arguments.signature(self.used_names) in self._unlike_others:
            return None
        for other in reversed(captured):
            relative = other.call.specialization
            if (
                relative.modes == modes
                and without_sizes(relative.signature) == without_sizes(arguments.signature(relative.used_names))
                and self._code_sizes.get(relative) == _code_size(relative)
                and relative.guards.hold()
            ):
                return relative
        return None

    def _trace(self, arguments: Arguments, modes: Modes, reason: str) -> EagerCall:
        result, specialization, graph_breaks = trace_call(self.step, arguments, modes)
        if specialization:
            self.adopt(specialization)
        if specialization and not graph_breaks:
            self._candidates.append(CaptureCandidate(specialization))
        return EagerCall(result, reason, graph_breaks)

    def _record(self, specialization: Specialization, arguments: Arguments, *, may_refuse: bool) -> EagerCall:
        values_seen = self._values_seen[arguments.shapes]

        def conclude(call: RecordedCall, _recording_s: float) -> EagerCall:
            self._note_code_size(specialization)
            graph_breaks = list(call.graph_breaks)
            values_seen.add(tuple(guard.expected for guard in call.reads.value_guards))
            if may_refuse and len(values_seen) > MAX_VALUE_COMBINATIONS:
                graph_breaks += too_many_values(call.reads.value_guards)
            if not graph_breaks:
                self._candidates.append(CaptureCandidate(specialization, call))
            return EagerCall(None, BEING_CAPTURED, graph_breaks)

        return self._take_recorded(specialization, arguments, conclude)

    def _record_further_shape(
        self, relative: Specialization, arguments: Arguments, captured: Sequence[CapturedCall]
    ) -> EagerCall:
        """Record a call under its relative's guards. If those do not cover it, it will be captured from the start."""
        signature = arguments.signature(self.used_names)
        specialization = replace(
            relative.copy(), inputs=[], signature=arguments.signature(relative.used_names), may_hide_writes=False
        )
        example, batch = self._example_of(specialization, arguments)

        def conclude(call: RecordedCall, recording_s: float) -> EagerCall:
            self._note_code_size(specialization)
            if call.graph_breaks or self._code_sizes[specialization] != self._code_sizes[relative]:
                self._unlike_others.append(signature)
                return EagerCall(None, BEING_CAPTURED)
            for other in captured:
                if other.call.specialization.tracer is specialization.tracer and calls_are_alike(other.call, call):
                    observed = ObservedCall(call, other.program.recording_check, example, batch, recording_s)
                    return EagerCall(None, BEING_CAPTURED, observed=observed)
            self._unlike_others.append(signature)
            self._candidates.append(CaptureCandidate(replace(specialization, may_hide_writes=True)))
            return EagerCall(None, BEING_CAPTURED)

        return self._take_recorded(specialization, arguments, conclude)

    def _observe(self, first: RecordedCall, arguments: Arguments) -> EagerCall:
        first = first.with_current_gradients()
        example, batch = self._example_of(first.specialization, arguments)

        def conclude(second: RecordedCall, recording_s: float) -> EagerCall:
            if second.reads.values != first.reads.values:  # Either may have taken the rare path, so start again.
                self._candidates.append(CaptureCandidate(first.specialization, was_restarted=True))
                return EagerCall(None, OTHER_VALUE, second.graph_breaks)
            if second.graph_breaks:
                return EagerCall(None, BEING_CAPTURED, second.graph_breaks)
            assert second.observation
            observed = ObservedCall(first, second.observation, example, batch, recording_s)
            return EagerCall(None, BEING_CAPTURED, observed=observed)

        return self._take_recorded(first.specialization, arguments, conclude, earlier=first)

    def _take_recorded(
        self,
        specialization: Specialization,
        arguments: Arguments,
        conclude: Conclusion,
        earlier: RecordedCall | None = None,
    ) -> EagerCall:
        """Take the step under the recorder. With an `earlier` recording to check, the step is observed too."""
        observation = None
        if earlier:
            observation = Observation(specialization.device, frozen_weights(specialization.model, self.step.optimizers))
        started = time.perf_counter()
        result, call = record_call(specialization, arguments, earlier, observation)
        recording_s = time.perf_counter() - started - (observation.overhead_s if observation else 0.0)
        return replace(conclude(replace(call, observation=observation), recording_s), result=result)

    def _example_of(
        self, specialization: Specialization, arguments: Arguments
    ) -> tuple[Arguments, Sequence[torch.Tensor]]:
        """Return the arguments on the static inputs, and their tensors on the host, before the step can change them."""
        example = specialization.on_static_inputs(arguments)
        return example, [static.to(HOST, copy=True) for static in specialization.inputs]


def too_many_values(value_guards: Iterable[ValueGuard]) -> list[GraphBreak]:
    cause = (
        f"it reads a tensor's value in Python, which has taken more than {MAX_VALUE_COMBINATIONS} values. Each would "
        "need a replay of its own. Keep the choice in tensors, as torch.where(mask, a, b) does. To log a value, "
        "return the tensor and read it outside the step"
    )
    return [GraphBreak(cause, str(guard.origin), guard.lines) for guard in value_guards]


def _is_valid(specialization: Specialization, arguments: Arguments, modes: Modes) -> bool:
    return specialization.matches(arguments, modes) and specialization.can_be_recorded and specialization.guards.hold()


def _code_size(specialization: Specialization) -> tuple[int, int]:
    """Count the step's functions and names that a tracer has seen. The count grows if a call runs other code."""
    tracer = specialization.tracer
    functions = sum(owner_of(code.co_filename) in STEP_OWNERS for code in tracer.scopes)
    return functions, len(tracer.names(*STEP_OWNERS))
