"""All schedules side by side: the paired timing rounds, and after them the timelines."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import torch

from ..compiler.compiled_step import Prepared
from ..errors import UnavailableError
from ..measure import cpu_timeline
from ..measure.costs import measure_costs_us
from ..measure.neighbours import CpuWatch
from ..measure.peaks import measure_cores_worth
from ..measure.timing import Step, paired_timing, time_rounds, typical_ms
from ..runs.run import ONE_THREAD, Kernel, Peer, ScheduleResult
from ..runtime.executor import Executor
from ..runtime.threads import using_cores
from ..spec.schedules import BASELINE
from ..spec.settings import Settings
from ..tape.tape import Tape
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload
from .alone import Progress, Trial, start, steady_step
from .baselines import EagerExecutor
from .peers import start_peers
from .timeline import timeline_facts, trace_prepared


@dataclass(frozen=True)
class Standings:
    results: tuple[ScheduleResult, ...]
    peers: tuple[Peer, ...] = ()
    disturbance: str | None = None


def run_contest(
    trainer: Trainer, workload: Workload, trials: Sequence[Trial], settings: Settings, progress: Progress
) -> Iterator[Standings]:
    """Gives the standings after each part, so that a failure to trace costs no timing."""
    device = trainer.device
    with ExitStack() as stack:
        executors: dict[str, Executor] = {}
        others = start_peers(trainer, workload, settings, stack, partial(progress, 0.0))
        steps = {name: step for name, (step, _) in others.items()}
        peer_facts = {name: facts for name, (_, facts) in others.items()}
        progress(0.0, "timing")
        serial = next((trial for trial in trials if trial.result.schedule == BASELINE), None)
        sharded = any(trial.prepared and trial.prepared.plan.processes for trial in trials)
        if serial and serial.prepared and sharded and device.type == "cpu":
            with using_cores(1):
                executors[ONE_THREAD] = stack.enter_context(closing(serial.prepared.start()))
                peer_facts[ONE_THREAD] = {"layers_us": _layers_us(serial.prepared.tape)}
            peer_facts[ONE_THREAD]["cores_worth"] = measure_cores_worth(torch.get_num_threads())
        for trial in trials:
            name = trial.result.schedule
            executors[name] = stack.enter_context(closing(start(trainer, trial.prepared)))
            if trial.prepared and name != BASELINE:
                executors[_one_lane(name)] = stack.enter_context(closing(trial.prepared.on_one_lane().start()))
        steps |= {name: steady_step(trainer, executor) for name, executor in executors.items()}

        trainer.restore(trainer.start)
        watch = CpuWatch()
        rounds_ms = time_rounds(steps, device, lambda done: progress(0.6 * done, "timing"))
        crowded = watch.note(torch.get_num_threads()) if device.type == "cpu" else None
        results = []
        for trial in trials:
            alone_ms = rounds_ms.get(_one_lane(trial.result.schedule))
            timing = paired_timing(rounds_ms[trial.result.schedule], rounds_ms.get(BASELINE))
            if serial and not trial.prepared:  # Ranks change eager's maths as they change serial's.
                timing |= serial.result.model_dump(include={"same_maths", "maths_note"})
            results.append(
                trial.result.model_copy(update=timing | {"one_lane_step_ms": alone_ms and typical_ms(alone_ms)})
            )
        peers = tuple(
            Peer.model_validate({"name": name} | facts | paired_timing(rounds_ms[name], rounds_ms.get(BASELINE)))
            for name, facts in peer_facts.items()
        )
        yield Standings(tuple(results), peers, crowded)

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
                update = timeline_facts(timeline)
                if serial and not trial.prepared:
                    update |= {"operations": serial.result.operations, "plan": serial.result.plan}
            results[index] = results[index].model_copy(update=update)
        yield Standings(tuple(results), peers, crowded)


def _one_lane(schedule: str) -> str:
    return f"{schedule} on one lane"


def _layers_us(tape: Tape) -> dict[str, float]:
    totals_us: dict[str, float] = defaultdict(float)
    for operation, cost_us in zip(tape.operations, measure_costs_us(tape), strict=True):
        totals_us[operation.origin.layer] += cost_us
    return totals_us


def _trace(
    trainer: Trainer, executor: Executor, step: Step, guide: Prepared | None, step_ms: float
) -> tuple[Kernel, ...]:
    if trainer.device.type == "cpu" and isinstance(executor, EagerExecutor):
        return cpu_timeline.eager_timeline(executor.step, trainer.model, guide.tape if guide else None)
    if guide is None:
        raise UnavailableError(f"there is no {BASELINE} tape to name its kernels by")
    return trace_prepared(guide, executor, step, step_ms, len(trainer.inputs))
