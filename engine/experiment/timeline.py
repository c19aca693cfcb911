"""The measured timeline of a prepared step, on either kind of device."""

from ..analysis.overlap import overlap_of
from ..compiler.compiled_step import Prepared
from ..measure import cpu_timeline, cuda_timeline
from ..measure.timing import Step
from ..runs.run import Kernel
from ..runtime.executor import Executor
from ..runtime.processes import ProcessExecutor
from ..runtime.threads import ThreadExecutor
from .baselines import EagerExecutor


def trace_prepared(
    guide: Prepared, executor: Executor, step: Step, step_ms: float, inputs: int = 0
) -> tuple[Kernel, ...]:
    """`step` copies so many `inputs` and runs the executor, whose operations are those of `guide`."""
    if isinstance(executor, ThreadExecutor | ProcessExecutor):
        return cpu_timeline.planned_timeline(step, executor, guide.tape, guide.graph, guide.plan)
    # Eager really is limited by its launches, so holding the GPU back would hide its gaps.
    hold_ms = 0.0 if isinstance(executor, EagerExecutor) else 3 * step_ms + 0.5
    events = cuda_timeline.trace_step(step, hold_ms, guide.tape.device)
    expected = cuda_timeline.kernels_by_operation(guide.tape, guide.without_overlap().plan)
    return cuda_timeline.label_events(events, expected, guide.tape, guide.plan, inputs)


def timeline_facts(timeline: tuple[Kernel, ...]) -> dict[str, object]:
    """The fields of a ScheduleResult."""
    return {"timeline": timeline, "timeline_note": None, "overlap_share": overlap_of(timeline).share}
