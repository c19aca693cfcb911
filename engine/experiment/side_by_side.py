"""All schedules side by side: the paired timing rounds, and after them the timelines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import torch

from ..analysis.overlap import overlap_of
from ..capture.step import Step
from ..compiler.compiled_step import CompiledStep
from ..device.hardware import describe_device, using_cores, versions
from ..errors import UnavailableError
from ..measure import cpu_timeline, cuda_timeline
from ..measure.costs import measure_costs_us
from ..measure.eager_timeline import untaped_timeline
from ..measure.neighbours import CpuWatch
from ..measure.peaks import measure_cores_worth, measure_peaks
from ..measure.timing import Work, paired_timing, time_rounds, typical_ms
from ..runs.run import ONE_THREAD, Kernel, Peer, Run, ScheduleResult
from ..runtime.executor import Executor
from ..runtime.processes import ProcessExecutor
from ..runtime.threads import ThreadExecutor
from ..spec.schedules import BASELINE
from ..spec.settings import Settings
from ..tape.tape import Tape
from .alone import Measured, start, steady_work
from .baselines import EagerExecutor
from .listener import Progress


@dataclass(frozen=True)
class StartedPeer:
    work: Work
    facts: dict[str, object] = field(default_factory=dict)  # Fields of its Peer.


@dataclass(frozen=True)
class Comparison:
    results: tuple[ScheduleResult, ...]
    peers: tuple[Peer, ...] = ()
    disturbance: str | None = None

    def as_run(self, step: Step, settings: Settings, notes: Sequence[str], **more: Any) -> Run:
        planned = any(result.operations for result in self.results)  # Planning has measured the peaks already.
        facts = {"network": settings.network, "settings": settings, "results": self.results, "peers": self.peers}
        facts |= {"device": describe_device(step.device), "versions": versions(step.device)}
        facts |= {
            "created": datetime.now(UTC).replace(microsecond=0),
            "peaks": measure_peaks(step.device, step.precision) if planned else None,
        }
        facts |= {"notes": (*notes, *filter(None, [self.disturbance])), "disturbed": self.disturbance is not None}
        return Run.model_validate(facts | more)


def compare(
    step: Step, schedules: Sequence[Measured], others: Mapping[str, StartedPeer], progress: Progress, *, profile: bool
) -> Iterator[Comparison]:
    """Gives the comparison after each part, so that a failure to trace costs no timing."""
    device, others = step.device, dict(others)
    with step.preserved() as at_start, ExitStack() as stack:
        progress(0.0, "timing")
        serial = next((one for one in schedules if one.result.schedule == BASELINE), None)
        sharded = any(one.compiled and one.compiled.plan.processes for one in schedules)
        if serial and serial.compiled and sharded and device.type == "cpu":
            with using_cores(1):
                work = steady_work(serial.compiled.step, stack.enter_context(serial.compiled.start()))
                work()  # The costs below are measured on the batch that this loads.
                others[ONE_THREAD] = StartedPeer(work, {"layers_us": _layers_us(serial.compiled.tape)})
            others[ONE_THREAD].facts["cores_worth"] = measure_cores_worth(torch.get_num_threads())
        executors: dict[str, Executor] = {}
        works = {name: peer.work for name, peer in others.items()}
        for one in schedules:
            name, guide = one.result.schedule, one.compiled or (serial.compiled if serial else None)
            own = guide.step if guide else step  # Its batches are those that the tape is right for.
            executors[name] = stack.enter_context(start(step, one.compiled))
            works[name] = steady_work(own, executors[name])
            if one.compiled and name != BASELINE:
                works[_one_lane(name)] = steady_work(own, stack.enter_context(one.compiled.on_one_lane().start()))

        step.restore(at_start)
        watch = CpuWatch()
        rounds_ms = time_rounds(works, device, lambda done: progress(0.6 * done, "timing"))
        crowded = watch.note(torch.get_num_threads()) if device.type == "cpu" else None
        results = []
        for one in schedules:
            alone_ms = rounds_ms.get(_one_lane(one.result.schedule))
            timing = paired_timing(rounds_ms[one.result.schedule], rounds_ms.get(BASELINE))
            if serial and not one.compiled:  # Ranks change eager's maths as they change serial's.
                timing |= serial.result.model_dump(include={"same_maths", "maths_note"})
            timing["one_lane_step_ms"] = alone_ms and typical_ms(alone_ms)
            results.append(one.result.model_copy(update=timing))
        peers = tuple(
            Peer.model_validate({"name": name} | peer.facts | paired_timing(rounds_ms[name], rounds_ms.get(BASELINE)))
            for name, peer in others.items()
        )
        yield Comparison(tuple(results), peers, crowded)

        for index, one in enumerate(schedules if profile else ()):
            name = one.result.schedule
            progress(0.6 + 0.4 * index / len(schedules), f"tracing {name}")
            step.restore(at_start)
            guide = one.compiled or (serial.compiled if serial else None)  # Eager runs serial's operations.
            try:
                timeline = _trace(guide.step if guide else step, guide, executors[name].unasked, results[index].step_ms)
            except UnavailableError as error:
                update: dict[str, object] = {"timeline_note": str(error)}
            else:
                update = {"timeline": timeline, "timeline_note": None, "overlap_share": overlap_of(timeline).share}
                if serial and not one.compiled:
                    update |= {"operations": serial.result.operations, "plan": serial.result.plan}
            results[index] = results[index].model_copy(update=update)
        yield Comparison(tuple(results), peers, crowded)


def _trace(step: Step, guide: CompiledStep | None, executor: Executor, step_ms: float) -> tuple[Kernel, ...]:
    """The kernels of `executor` are named after the operations of `guide`, if the step has a tape."""
    eager, work = isinstance(executor, EagerExecutor), steady_work(step, executor)
    if eager and step.device.type == "cpu":
        step.load(next(step.batches()))
        return cpu_timeline.eager_timeline(executor.step, step.model, guide.tape if guide else None)
    if guide is None:
        return untaped_timeline(step)
    if isinstance(executor, ThreadExecutor | ProcessExecutor):
        return cpu_timeline.planned_timeline(work, executor, guide.tape, guide.graph, guide.plan)
    # Eager really is limited by its launches, so holding the GPU back would hide its gaps.
    events = cuda_timeline.trace_step(work, 0.0 if eager else 3 * step_ms + 0.5, step.device)
    expected = cuda_timeline.kernels_by_operation(guide.tape, guide.without_overlap().plan)
    return cuda_timeline.label_events(events, expected, guide.tape, guide.plan, len(step.inputs))


def _one_lane(schedule: str) -> str:
    return f"{schedule} on one lane"


def _layers_us(tape: Tape) -> dict[str, float]:
    totals_us: dict[str, float] = defaultdict(float)
    for operation, cost_us in zip(tape.operations, measure_costs_us(tape), strict=True):
        totals_us[operation.origin.layer] += cost_us
    return totals_us
