"""A Run for the workbench, from the replay of a user's own step."""

from collections.abc import Sequence

from ..device import ranks
from ..experiment.alone import Measured, watch_steadily
from ..experiment.side_by_side import compare
from ..recording.collectives import is_collective
from ..runs.run import Run, ScheduleResult, WorkloadFacts
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import Settings
from .replay import Replay, bare

_NOTE = "This is a step wrapped by accelerate. Its optimizer runs outside the schedule, so the times leave it out."


def measure_replay(replay: Replay, settings: Settings, losses: Sequence[float | None]) -> Run:
    """It shows the largest segment, and leaves the weights and the random state as they were."""
    every = [one for one in replay.scheduled if one]
    shown, name = max(every, key=lambda one: len(one.compiled.tape.operations)), settings.schedules[-1]
    step, tape = shown.compiled.step, shown.compiled.tape
    schedules = []
    with bare(step.device), ranks.alone():
        serial = shown.compiler.compile(ScheduleSpec((BASELINE,)), Options.of(settings, step.device))
        for schedule, compiled in ({BASELINE: serial} | {name: shown.compiled}).items():
            with compiled.start() as executor:
                facts = compiled.facts() | watch_steadily(step, executor, profile=True) | {"schedule": schedule}
                if schedule == name:
                    facts |= {"losses": losses, "setup_s": shown.setup_s, "check": replay.check}
                else:
                    facts["check"] = compiled.check(executor)
            schedules.append(Measured(ScheduleResult.model_validate(facts), compiled))
        *_, comparison = compare(step, schedules, {}, lambda done, doing: None, profile=True)
    others = [f"It has {len(every)} stretches between optimizer steps, and this is the largest."] * (len(every) > 1)
    if any(is_collective(operation.operator) for operation in replay.call.tape.operations):
        others.append("It was timed on this rank alone, so the times leave out its all-reduces too.")
    workload = WorkloadFacts(
        parameters=sum(layer.parameters for layer in tape.layers),
        input_shapes=tuple(tuple(tensor.shape[1:]) for tensor in replay.case.inputs if tensor.dim() > 1),
        data="the program's own",
        synthetic=False,
        held_out_samples=0,
        layers=tape.layers,
    )
    with ranks.alone():
        return comparison.as_run(step, settings, (_NOTE, *others), workload=workload, wrapped=True)
