"""The Run that `AcceleratedStep.save_run` saves. Each time in it is that of a whole call."""

from collections.abc import Sequence
from dataclasses import replace

from ..capture.gradients import gradients_on_host
from ..capture.segment_step import replay_modes
from ..compiler.cache_entry import CacheEntry
from ..compiler.compiler import Compiler
from ..experiment.listener import Listener
from ..experiment.measurement import Measurement, Subject
from ..runs.run import Run, WorkloadFacts
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, EAGER
from ..spec.settings import MAX_BATCH, Settings
from .eager_call import EagerFunctionStep

_NOTE = (
    "This is a step wrapped by Lanework's accelerate(). The times include its optimizer. "
    "Those of the replays leave out the guards, "
    "and copying the results."
)


def measure_entry(entry: CacheEntry, settings: Settings, losses: Sequence[float | None]) -> Run:
    """Measure a cache entry beside eager and serial. The weights, optimizers and random state end as they were."""
    program = entry.captured.program
    batch = next((len(tensor) for tensor in program.inputs if tensor.dim()), 1)
    settings = settings.model_copy(
        update={"precision": program.precision, "batch": min(max(batch, 1), MAX_BATCH), "steps": len(losses) or 1}
    )
    workload = WorkloadFacts(
        parameters=sum(layer.parameters for layer in program.tape.layers),
        input_shapes=tuple(tuple(tensor.shape[1:]) for tensor in program.inputs if tensor.dim() > 1),
        data="the program's own",
        synthetic=False,
        held_out_samples=0,
    )
    eager = EagerFunctionStep(entry.captured)
    listener = Listener()
    schedule = settings.schedules[-1]
    program.updates_are_valid()  # This moves optimizer state that was loaded since into the replay's buffers.
    without_gradients = gradients_on_host(program.context.parameters.values(), program.tape)
    with replay_modes(program.device), program.alone(), eager.as_recorded(), without_gradients:
        options = Options.of(settings, program.device)
        subject = Subject(eager, Compiler.for_program(program), options, compiled={schedule: entry.compiled})
        measurement = Measurement(program.device, settings, workload, listener, wrapped=True)
        measurement.notes.append(_NOTE)
        if program.communicates:
            measurement.notes.append("It was timed on this rank alone, so the times leave out its all-reduces.")
        names = list(dict.fromkeys([EAGER, BASELINE, schedule]))
        if reason := eager.why_unavailable():
            measurement.notes.append(f"{EAGER} was not timed, because {reason}.")
            names.remove(EAGER)
        measurement.measure_each(subject, names, listener.on_progress)
        measurement.schedules = [
            replace(measured, result=measured.result.model_copy(update={"losses": tuple(losses)}))
            if measured.result.schedule == schedule
            else measured
            for measured in measurement.schedules
        ]
        measurement.compare(subject, listener.on_progress)
        return measurement.to_run()
