"""A Run for the workbench, from the replay of a user's own step."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import UTC, datetime

from ..device.hardware import describe_device, versions
from ..errors import UnavailableError
from ..experiment.timeline import timeline_facts, trace_prepared
from ..measure import nvml
from ..measure.peaks import measure_peaks
from ..measure.timing import paired_timing, time_rounds, typical_ms
from ..runs.run import Check, Run, ScheduleResult, WorkloadFacts
from ..spec.schedules import BASELINE
from ..spec.settings import Settings
from .replay import Replay

_NOTE = "This is a step wrapped by accelerate. Its optimizer runs outside the schedule, so the times leave it out."


def measure_replay(replay: Replay, settings: Settings, losses: Sequence[float | None]) -> Run:
    """It shows the largest segment, and leaves the weights and the random state as they were."""
    every = [one for one in replay.scheduled if one]
    shown, name = max(every, key=lambda one: len(one.prepared.tape.operations)), settings.schedules[-1]
    tape, results = shown.serial.tape, []
    with replay.trying_out(), ExitStack() as stack:
        serial, alone = (
            stack.enter_context(closing(one.start())) for one in (shown.serial, shown.prepared.on_one_lane())
        )
        own_check = Check(
            passed=True, bit_identical=True, reference="itself", message="This is the recorded step itself."
        )
        entrants = {BASELINE: (shown.serial, serial, own_check)} | {name: (shown.prepared, shown.executor, shown.check)}
        steps = {schedule: executor.step for schedule, (_, executor, _) in entrants.items()}
        rounds_ms = time_rounds(steps | {"": alone.step}, tape.device, lambda done: None)
        for schedule, (prepared, executor, check) in entrants.items():
            facts = prepared.facts() | paired_timing(rounds_ms[schedule], rounds_ms[BASELINE])
            facts |= {"schedule": schedule, "check": check, "nvml": nvml.watch(executor.step, tape.device)}
            if schedule == name:
                facts |= {"losses": losses, "setup_s": shown.setup_s}
            if schedule != BASELINE:
                facts["one_lane_step_ms"] = typical_ms(rounds_ms[""])
            try:
                facts |= timeline_facts(
                    trace_prepared(prepared, executor, executor.step, typical_ms(rounds_ms[schedule]))
                )
            except UnavailableError as error:
                facts["timeline_note"] = str(error)
            results.append(ScheduleResult.model_validate(facts))
    others = [f"It has {len(every)} stretches between optimizer steps, and this is the largest."] * (len(every) > 1)
    return Run(
        network=settings.network,
        created=datetime.now(UTC).replace(microsecond=0),
        notes=(_NOTE, *others),
        device=describe_device(tape.device),
        settings=settings,
        versions=versions(tape.device),
        workload=WorkloadFacts(
            parameters=sum(layer.parameters for layer in tape.layers),
            input_shapes=tuple(tuple(tensor.shape[1:]) for tensor in replay.inputs if tensor.dim() > 1),
            data="the program's own",
            synthetic=False,
            held_out_samples=0,
            layers=tape.layers,
        ),
        results=tuple(results),
        peaks=measure_peaks(tape.device, settings.precision),
        wrapped=True,
    )
