"""All schedules side by side: the paired timing rounds, and after them the timelines."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch

from .analysis.overlap import overlap_of
from .errors import UnavailableError
from .hardware import peak_memory_mib, reset_memory_peak
from .measure import cpu_timeline, cuda_timeline
from .measure.neighbours import CpuWatch
from .measure.timing import Step, speedup_interval, time_rounds, typical_ms
from .preparation import Prepared
from .results import Kernel, Peer, ScheduleResult
from .runtime.executor import Executor
from .runtime.plain import EagerExecutor, PlainGraphExecutor
from .runtime.threads import ThreadExecutor
from .schedules import BASELINE
from .settings import Settings
from .trial import Progress, Trial, start, steady_step
from .workloads.trainer import Trainer

PLAIN_GRAPH = "plain graph"


@dataclass(frozen=True)
class Standings:
    results: tuple[ScheduleResult, ...]
    peers: tuple[Peer, ...] = ()
    disturbance: str | None = None


def run_contest(
    trainer: Trainer, trials: Sequence[Trial], settings: Settings, progress: Progress
) -> Iterator[Standings]:
    """Gives the standings after each part, so that a failure to trace costs no timing."""
    device = trainer.device
    progress(0.0, "timing")
    with ExitStack() as stack:
        executors: dict[str, Executor] = {}
        plain_memory_mib = plain_setup_s = None
        if settings.plain_graph and device.type == "cuda":
            reset_memory_peak(device)
            started = time.perf_counter()
            executors[PLAIN_GRAPH] = stack.enter_context(closing(PlainGraphExecutor(trainer)))
            plain_memory_mib, plain_setup_s = peak_memory_mib(device), time.perf_counter() - started
        for trial in trials:
            name = trial.result.schedule
            executors[name] = stack.enter_context(closing(start(trainer, trial.prepared)))
            if trial.prepared and name != BASELINE:
                executors[_one_lane(name)] = stack.enter_context(closing(trial.prepared.on_one_lane().start()))
        steps = {name: steady_step(trainer, executor) for name, executor in executors.items()}

        trainer.restore(trainer.start)
        watch = CpuWatch()
        rounds_ms = time_rounds(steps, device, lambda done: progress(0.6 * done, "timing"))
        crowded = watch.note(torch.get_num_threads()) if device.type == "cpu" else None
        results = []
        for trial in trials:
            alone_ms = rounds_ms.get(_one_lane(trial.result.schedule))
            timing = _timing(rounds_ms, trial.result.schedule)
            results.append(
                trial.result.model_copy(update=timing | {"one_lane_step_ms": alone_ms and typical_ms(alone_ms)})
            )
        peers: tuple[Peer, ...] = ()
        if PLAIN_GRAPH in rounds_ms:
            facts = {"name": PLAIN_GRAPH, "peak_memory_mib": plain_memory_mib, "setup_s": plain_setup_s}
            peers = (Peer.model_validate(facts | _timing(rounds_ms, PLAIN_GRAPH)),)
        yield Standings(tuple(results), peers, crowded)

        serial = next((trial for trial in trials if trial.result.schedule == BASELINE), None)
        for index, trial in enumerate(trials if settings.profile else ()):
            name = trial.result.schedule
            progress(0.6 + 0.4 * index / len(trials), f"tracing {name}")
            trainer.restore(trainer.start)
            guide = trial.prepared or (serial.prepared if serial else None)  # Eager runs serial's operations.
            try:
                timeline = _trace(trainer, executors[name], steps[name], guide, results[index].step_ms)
            except UnavailableError as error:
                update: dict[str, object] = {"timeline_note": str(error)}
            else:
                update = {
                    "timeline": timeline,
                    "timeline_note": None,
                    "overlap_share": overlap_of(timeline).share,
                }
                if serial and not trial.prepared:
                    update |= {"operations": serial.result.operations, "plan": serial.result.plan}
            results[index] = results[index].model_copy(update=update)
        yield Standings(tuple(results), peers, crowded)


def _one_lane(schedule: str) -> str:
    return f"{schedule} on one lane"


def _timing(rounds_ms: dict[str, list[float]], name: str) -> dict[str, object]:
    own_ms = rounds_ms[name]
    timing: dict[str, object] = {"step_ms": typical_ms(own_ms), "rounds_ms": tuple(own_ms)}
    if baseline_ms := rounds_ms.get(BASELINE):
        timing["speedup"] = typical_ms(baseline_ms) / typical_ms(own_ms)
        timing["speedup_interval"] = speedup_interval(baseline_ms, own_ms)
    return timing


def _trace(
    trainer: Trainer, executor: Executor, step: Step, guide: Prepared | None, step_ms: float
) -> tuple[Kernel, ...]:
    if trainer.device.type == "cpu":
        if isinstance(executor, ThreadExecutor) and guide:
            return cpu_timeline.planned_timeline(step, executor, guide.tape, guide.graph, guide.plan)
        return cpu_timeline.eager_timeline(executor.step, trainer.model, guide.tape if guide else None)
    if guide is None:
        raise UnavailableError(f"there is no {BASELINE} tape to name its kernels by")
    # Eager really is limited by its launches, so holding the GPU back would hide its gaps.
    hold_ms = 0.0 if isinstance(executor, EagerExecutor) else 3 * step_ms + 0.5
    events = cuda_timeline.trace_step(step, hold_ms, trainer.device)
    expected = cuda_timeline.kernels_by_operation(guide.tape)
    return cuda_timeline.label_events(events, expected, guide.tape, guide.plan, len(trainer.inputs))
