"""A Workload and Settings in, a Run out."""

from collections.abc import Callable
from datetime import UTC, datetime

import torch

from .contest import Standings, run_contest
from .errors import LaneworkError, RunError, first_line
from .hardware import choose_device, describe_device, versions
from .results import Run, ScheduleResult, WorkloadFacts
from .schedules import BASELINE
from .settings import Settings
from .trial import Progress, Trial, run_trial
from .workloads.trainer import MAX_HELD_OUT, Trainer
from .workloads.user_code import describe, is_out_of_memory
from .workloads.workload import Workload

_TRIALS_SHARE = 0.75  # Of the progress bar.


def run_experiment(
    workload: Workload,
    settings: Settings,
    *,
    on_progress: Progress = lambda done, doing: None,
    on_partial: Callable[[Run], None] = lambda run: None,
) -> Run:
    """Train, check, time and trace the workload under each schedule.

    Raises InputError or RunError if nothing could start. A later failure, a failed check included,
    gives a Run whose status is "failed", with the schedules that finished. The model is moved to the
    device and ends with the weights that it started with.
    """
    settings = settings.checked()
    device = choose_device(settings.device)
    on_progress(0.0, "loading the network and data")
    try:
        trainer = Trainer(workload, settings, device)
    except (RuntimeError, MemoryError) as error:
        raise RunError(explain(error)) from error
    created = datetime.now(UTC).replace(microsecond=0)
    trials: list[Trial] = []
    standings = Standings(())
    failures: list[str] = []

    def current(status: str) -> Run:
        return Run.model_validate(
            {
                "network": settings.network,
                "created": created,
                "status": status,
                "error": "\n".join(failures) or None,
                "notes": (*trainer.notes, *filter(None, [standings.disturbance]), *_notes(standings.results)),
                "device": described,
                "settings": settings,
                "versions": software,
                "workload": _facts(trainer, trials),
                "results": standings.results,
                "peers": standings.peers,
                "disturbed": standings.disturbance is not None,
            }
        )

    described, software = describe_device(device), versions(device)
    try:
        for index, schedule in enumerate(settings.schedules):
            share = _TRIALS_SHARE / len(settings.schedules)
            try:
                trials.append(
                    run_trial(trainer, schedule, settings, _part(on_progress, index * share, share, schedule))
                )
            except (LaneworkError, RuntimeError, MemoryError) as error:
                if isinstance(error, torch.AcceleratorError):
                    raise
                failures.append(f"{schedule}: {explain(error)}")
                if schedule == BASELINE:
                    break
                continue
            failures += _failures(trials[-1].result)
            standings = Standings(tuple(trial.result for trial in trials))
            on_partial(current("incomplete"))
        progress = _part(on_progress, _TRIALS_SHARE, 1 - _TRIALS_SHARE, "all schedules")
        for standings in run_contest(trainer, trials, settings, progress) if trials else ():  # noqa: B007
            on_partial(current("incomplete"))
        trainer.restore(trainer.start)
    except (LaneworkError, RuntimeError, MemoryError) as error:
        failures.append(explain(error))
    return current("failed" if failures else "complete")


def explain(error: BaseException) -> str:
    if isinstance(error, LaneworkError):
        return str(error)
    if is_out_of_memory(error):
        return "The device ran out of memory. Try a smaller batch, fewer lanes or fewer schedules."
    if isinstance(error, torch.AcceleratorError):
        return f"The GPU faulted, which ends this run but not the next: {first_line(error)}"
    return describe(error)


def _part(progress: Progress, start: float, share: float, subject: str) -> Progress:
    return lambda done, doing: progress(start + share * done, f"{subject}: {doing}")


def _failures(result: ScheduleResult) -> list[str]:
    if None in result.losses:
        return [f"{result.schedule}: The loss diverged at step {len(result.losses)}. Try a lower learning rate."]
    return [] if result.check.passed else [f"{result.schedule}: The numerical check failed. {result.check.message}"]


def _notes(results: tuple[ScheduleResult, ...]) -> list[str]:
    notes = []
    if others := max((result.nvml.other_processes or 0 for result in results), default=0):
        notes.append(f"Other programs were using this GPU ({others}), which can distort every timing.")
    waits = [r for r in results if r.data_wait_ms and r.data_wait_ms > max(0.25 * r.step_ms, 1.0)]
    if waits:
        worst = max(waits, key=lambda result: result.data_wait_ms or 0)
        notes.append(
            f"Training waited for data: {worst.data_wait_ms:.1f} ms a step under {worst.schedule}. "
            "Step times leave that wait out."
        )
    return notes


def _facts(trainer: Trainer, trials: list[Trial]) -> WorkloadFacts:
    data = trainer.feed.data
    return WorkloadFacts(
        parameters=sum(parameter.numel() for parameter in trainer.model.parameters()),
        input_shapes=trainer.input_shapes,
        data=data.name,
        synthetic=data.synthetic,
        held_out_samples=min(len(data.held_out), MAX_HELD_OUT),
        layers=next((trial.prepared.tape.layers for trial in trials if trial.prepared), ()),
    )
