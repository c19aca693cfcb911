"""Records one of a script's steps, between the boundaries that the hooks find."""

import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ...capture.data_dependent_reads import ClassifiedReads, classify_reads
from ...capture.guards.code_tracer import CodeTracer
from ...capture.host_calls import HostCallRecorder, Stepper
from ...capture.observation import Observation
from ...capture.origins import outside_update
from ...capture.recorded_call import gradients_of
from ...capture.recorder import recording, set_paused
from ...capture.replayable import unsupported_operations
from ...capture.segment_step import StepContext, precision_of
from ...capture.source_lines import current_source_lines
from ...errors import GraphBreak
from ...runtime.snapshot import Snapshot
from ...tape.tape import LOSS_KEY, Tape
from ..script.hooks import ScriptHooks, StepPart
from .held_state import values_at_start
from .network_calls import ScriptNetworkCall, watching_networks
from .python_state import StoredValue, carried_over

DESCRIPTION = "the script's real step"

_CLOSURE = (
    "it gives the optimizer a closure, as Lightning does. "
    "Write the step as a function that calls backward() and then optimizer.step()"
)


@dataclass(frozen=True)
class ScriptStep:
    tape: Tape
    steppers: list[Stepper]
    reads: ClassifiedReads
    graph_breaks: list[GraphBreak]
    omissions: tuple[GraphBreak, ...]  # The graph breaks that left work off the tape.
    calls: list[ScriptNetworkCall]
    context: StepContext
    # The next two are None unless the step was observed, and recorded whole.
    observation: Observation | None
    start: Snapshot | None  # The state that the step's values belong to.

    @cached_property
    def operators(self) -> tuple[str, ...]:
        return tuple(operation.kind for operation in self.tape.operations)


def record_step(
    hooks: ScriptHooks, model: nn.Module, stored: Sequence[StoredValue], *, observe: bool
) -> Generator[None, bool, ScriptStep]:
    """Record the step that the script takes at the `yield`. Only an observed step can become a Program."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    parameters = {names.get(tensor, f"parameter {n}"): tensor for n, tensor in enumerate(hooks.parameters)}
    held = {value: value.storages() for value in stored}
    tracer = CodeTracer()
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    observation = Observation(hooks.device, frozen) if observe else None
    parts = _PartRecorder(
        hooks, tracer, HostCallRecorder(tracer, {tensor: name for name, tensor in parameters.items()})
    )
    with (
        watching_networks(hooks) as calls,
        recording(model, (), hooks.device, watchers=[observation] if observation else [], code=tracer) as finish,
        hooks.around_parts(parts),
    ):
        if hooks.optimizers:
            tracer.ignore(True)  # The recording starts inside an update, and the tracer will see that update end.
        yield
    outputs = {key: tensor for key, tensor in gradients_of(parameters).items() if tensor.layout == torch.strided}
    if hooks.loss is not None:
        outputs[LOSS_KEY] = hooks.loss
    recorded = finish(outputs)
    tape = recorded.tape
    start = None
    if observation and not recorded.omissions:
        observation.finish(outputs)
        start = values_at_start(tape, observation, frozen)
    reads = [read for read in recorded.reads if read.origin.phase != "update"]
    # A batch that came from NumPy or from the host is a constant on this tape, but would be an input under accelerate.
    classified = classify_reads(tape, reads, tape.constants, hooks.parameters, recorded.draws)
    graph_breaks = [
        *parts.graph_breaks,
        *recorded.graph_breaks,
        *unsupported_operations(tape),
        *classified.graph_breaks,
        *carried_over(held, tape),
    ]
    context = StepContext(model, precision_of(tape), DESCRIPTION, parameters, tuple(hooks.optimizers))
    return ScriptStep(
        tape,
        parts.host_calls.steppers,
        classified,
        graph_breaks,
        recorded.omissions,
        calls,
        context,
        observation,
        start,
    )


class _PartRecorder:
    """Keeps fetching a batch off the tape, and makes a host call of each optimizer's step."""

    def __init__(self, hooks: ScriptHooks, tracer: CodeTracer, host_calls: HostCallRecorder) -> None:
        self.host_calls = host_calls
        self.graph_breaks: list[GraphBreak] = []
        self._hooks = hooks
        self._tracer = tracer
        self._in_host_call = False

    @contextmanager
    def __call__(self, part: StepPart) -> Iterator[None]:
        if part == "loader":
            with self._fetching():
                yield
        elif part == "closure":
            self.graph_breaks.append(GraphBreak(_CLOSURE, lines=current_source_lines()))
            self._tracer.ignore(False)
            with outside_update():
                yield
            self._tracer.ignore(True)
            if _calls_closure_once(self._hooks.current_optimizer):
                self._begin_host_call()
        elif part == "update":
            if not self._hooks.has_closure:
                self._begin_host_call()
            yield
            if self._in_host_call:
                self._in_host_call = False
                self.host_calls.end()
        else:
            yield

    def _begin_host_call(self) -> None:
        self._in_host_call = True
        self.host_calls.begin(self._hooks.current_optimizer)

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        """A replay fetches no batch. So undo the random draws that fetching makes, or dropout's masks would differ."""
        self._tracer.ignore(True)
        set_paused(True)
        torch_state = torch.get_rng_state()
        python_state = random.getstate()
        numpy_state = np.random.get_state(legacy=False)
        try:
            yield
        finally:
            torch.set_rng_state(torch_state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            set_paused(False)
            self._tracer.ignore(False)


def _calls_closure_once(optimizer: Optimizer) -> bool:
    """Return whether the optimizer only updates after its closure. The operators of any other are simply recorded."""
    return type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, LBFGS)
