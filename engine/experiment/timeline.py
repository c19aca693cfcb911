"""The measured timeline of a step, on either kind of device."""

from ..compiler.compiled_step import CompiledStep
from ..errors import UnavailableError
from ..measure import cpu_timeline, cuda_timeline
from ..measure.timing import Work
from ..recording.step import Step
from ..runs.run import Kernel
from ..runtime.executor import Executor
from ..runtime.processes import ProcessExecutor
from ..runtime.threads import ThreadExecutor
from ..spec.schedules import BASELINE
from .baselines import EagerExecutor


def trace(step: Step, guide: CompiledStep | None, executor: Executor, work: Work, step_ms: float) -> tuple[Kernel, ...]:
    """`work` loads a batch and steps `executor`, whose kernels are named after the operations of `guide`."""
    eager = isinstance(executor, EagerExecutor)
    if eager and step.device.type == "cpu":
        return cpu_timeline.eager_timeline(executor.step, step.model, guide.tape if guide else None)
    if guide is None:
        raise UnavailableError(f"there is no {BASELINE} tape to name its kernels by")
    if isinstance(executor, ThreadExecutor | ProcessExecutor):
        return cpu_timeline.planned_timeline(work, executor, guide.tape, guide.graph, guide.plan)
    # Eager really is limited by its launches, so holding the GPU back would hide its gaps.
    events = cuda_timeline.trace_step(work, 0.0 if eager else 3 * step_ms + 0.5, step.device)
    expected = cuda_timeline.kernels_by_operation(guide.tape, guide.without_overlap().plan)
    return cuda_timeline.label_events(events, expected, guide.tape, guide.plan, len(step.inputs))
