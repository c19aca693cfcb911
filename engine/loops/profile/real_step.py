"""One real step of a script, recorded with its start and its outcome, so that a replay can be compared with it."""

import random
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from ...capture.guards.code_tracer import CodeTracer
from ...capture.origins import outside_update
from ...capture.random_draws import default_generators
from ...capture.recorder import Recording, recording, set_paused
from ...capture.source_lines import current_source_lines
from ...capture.step import Snapshot, Step
from ...capture.watchers import Undo
from ...checks.agreement import check_outcome
from ...checks.distances import minus
from ...checks.outcome import Runner
from ...errors import GraphBreak
from ...runs.run import Check
from ...tape.tape import LOSS_KEY, Key, Tensors
from ..answers import answers_in
from ..segment_step import SegmentStep
from .hooks import Part, ScriptHooks
from .script_updates import ScriptUpdates, without_marks

REFERENCE = "the script's real step"
_HOST = torch.device("cpu")
_CLOSURE = (
    "it gives the optimizer a closure, as Lightning does. "
    "Write the step as a function that calls backward() and then optimizer.step()"
)


@dataclass(frozen=True)
class RealStep:
    step: Step  # Its tape, with the optimizer on it.
    recording: Recording
    start: Snapshot
    outcome: Tensors  # On the host, since the script goes on for a while.
    as_accelerated: Step | None  # The same with the updates that `accelerate` would record, if there are any.

    def check(self, run: Runner) -> Check:
        def replay() -> Tensors:
            self.step.restore(self.start)
            return _outcome(self.step, self.start, run())

        with self.step.preserved():
            return check_outcome(self.outcome, replay, self.step.precision, REFERENCE)


def record_step(hooks: ScriptHooks, model: nn.Module, *, exact: bool) -> Generator[None, None, RealStep]:
    """The script takes the step at the `yield`. `exact` is as for `why_host_call`."""
    device, undo, code = hooks.device, Undo([]), CodeTracer()
    random_before = {generator: generator.get_state() for generator in default_generators(device)}
    closures: list[GraphBreak] = []
    updates, names = ScriptUpdates(), {parameter: name for name, parameter in model.named_parameters()}

    @contextmanager
    def around(part: Part) -> Iterator[None]:
        if part == "loader":
            with _off_the_tape(code):
                yield
        elif part == "closure":
            closures.append(GraphBreak(_CLOSURE, lines=current_source_lines()))
            code.ignore(False)
            with outside_update():
                yield
            code.ignore(True)
        else:
            yield
            if part == "update":
                updates.mark(hooks.stepping)

    with recording(model, (), device, watchers=[undo], code=code) as finish, hooks.around_parts(around):
        code.ignore(True)  # It starts within an update, and will see that one end.
        yield
    outputs = {} if hooks.loss is None else {LOSS_KEY: hooks.loss}
    for number, parameter in enumerate(hooks.parameters):
        if parameter.grad is not None and parameter.grad.layout == torch.strided:
            outputs[Key("gradient", names.get(parameter, f"parameter {number}"))] = parameter.grad  # type: ignore[call-overload]
    marked = finish(outputs)
    recorded = without_marks(marked)
    step = SegmentStep(recorded.tape, model)
    with step.preserved():
        undo.undo()
        start = replace(step.snapshot(_HOST), random=random_before | recorded.first_states)
    guesses = answers_in(recorded, hooks.parameters)[0].guesses
    faster = None if guesses else updates.step_from(marked.tape, model, exact=exact)
    recorded = replace(recorded, graph_breaks=(*closures, *recorded.graph_breaks))
    return RealStep(step, recorded, start, _outcome(step, start, outputs), faster)


@contextmanager
def _off_the_tape(code: CodeTracer) -> Iterator[None]:
    """A replay fetches no batch. So the random numbers that fetching drew are given back, or dropout would differ."""
    code.ignore(True)
    set_paused(True)
    ours, pythons, numpys = torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        torch.set_rng_state(ours)
        random.setstate(pythons)
        np.random.set_state(numpys)
        set_paused(False)
        code.ignore(False)


@torch.no_grad()
def _outcome(step: Step, start: Snapshot, outputs: Tensors) -> Tensors:
    """The change in a weight is filed as a buffer's, as `check_outcome` compares no updates."""
    outcome = {key: tensor.detach().to(_HOST, copy=True) for key, tensor in outputs.items()}
    for key, tensor in step.state().items():
        outcome[Key("buffer", key.name)] = minus(tensor.to(_HOST), start.tensors[key])
    for number, generator in enumerate(start.random):
        if generator.device.type == step.device.type:  # What a GPU step draws on the host is held fixed.
            outcome[Key("random state", f"generator {number}")] = generator.get_state()
    return outcome
