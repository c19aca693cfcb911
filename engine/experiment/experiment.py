"""A Workload and Settings in, a Run out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial

import torch

from ..compiler.compiler import Compiler, Untimed
from ..device import ranks
from ..device.hardware import choose_device, device_notes, is_out_of_memory
from ..errors import InputError, LaneworkError, RunError, TapeError, first_line
from ..kernels.registry import faults_in
from ..runs.run import Check, Run, ScheduleResult, Sweep, WorkloadFacts
from ..spec.schedules import BASELINE, EAGER, ScheduleSpec
from ..spec.settings import Settings
from ..spec.sweeps import check_sweeps
from ..workloads.as_given import weights_put_back
from ..workloads.trainer import MAX_HELD_OUT, Trainer
from ..workloads.user_code import describe
from ..workloads.weights import require_savable
from ..workloads.workload import Workload, detailed
from .alone import Measured, measure_alone
from .curves import with_honest_curves
from .listener import Listener, Progress
from .peers import start_peers
from .side_by_side import Comparison, compare
from .sweeps import Knobs, Sweeper

_ALONE_SHARE = 0.75  # Of the progress bar.
_SWEEP_WEIGHT = 4  # A sweep takes about as long as so many schedules.
_FAILURES = (LaneworkError, RuntimeError, MemoryError)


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
    device and ends with the weights that it started with, after a failure too.
    """
    return run_with_knobs(workload, settings, {}, Listener(on_progress, on_partial))


def run_with_knobs(workload: Workload, settings: Settings, knobs: Knobs, listener: Listener) -> Run:
    """`run_experiment`, for a network whose own settings may be swept too."""
    settings = settings.checked()
    device = choose_device(settings.device, settings.precision)
    _require_runnable(settings, device, knobs)
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        stack.enter_context(weights_put_back(*detailed(workload).modules().values()))
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.deterministic = cudnn.deterministic or settings.deterministic
        cudnn.benchmark = False  # Each thread would choose for itself, and a replay would not run eager's kernels.
        return _Experiment(workload, settings, device, listener).run(knobs)


def _require_runnable(settings: Settings, device: torch.device, knobs: Knobs) -> None:
    check_sweeps(settings, knobs)
    if settings.save_weights:
        require_savable(settings.save_weights)
    if settings.batch < ranks.count():
        raise InputError(f"A batch of {settings.batch} cannot be shared among {ranks.count()} ranks.")
    settings.require_samples(settings.batch // ranks.count())
    for schedule in settings.schedules:
        ScheduleSpec.parse(schedule).require_device(device.type)


class _Experiment:
    def __init__(self, workload: Workload, settings: Settings, device: torch.device, listener: Listener) -> None:
        listener.on_progress(0.0, Untimed("loading the network and data"))
        try:
            self._trainer = Trainer(workload, settings, device)
        except (RuntimeError, MemoryError) as error:
            raise RunError(explain(error)) from error
        self._compiler = Compiler(self._trainer)
        self._trainer.notes += device_notes(settings.device, device)
        self._workload, self._settings = workload, settings
        self._listener = listener
        self._created = datetime.now(UTC).replace(microsecond=0)
        self._share = _ALONE_SHARE / (len(settings.schedules) + _SWEEP_WEIGHT * len(settings.over))
        self._measured: list[Measured] = []
        self._sweeps: list[Sweep] = []
        self._comparison = Comparison(())
        self._failures: list[str] = []
        self._refused = False  # The last failure was a step that cannot be replayed.

    def run(self, knobs: Knobs) -> Run:
        try:
            self._measure_each()
            if any(one.compiled for one in self._measured):
                self._run_sweeps(knobs)
            if self._measured:
                self._compare()
        except _FAILURES as error:
            self._failures.append(explain(error))
        return self._current("failed" if self._failures else "complete")

    def _measure_each(self) -> None:
        for index, schedule in enumerate(self._settings.schedules):
            if not self._measure(schedule, index) and schedule == BASELINE:
                if self._refused and EAGER not in self._settings.schedules:  # Eager can still show where time goes.
                    self._measure(EAGER, index)
                return

    def _measure(self, schedule: str, index: int) -> bool:
        progress = _part(self._listener.on_progress, index * self._share, self._share, schedule)
        one = None
        with self._surviving(schedule):
            one = measure_alone(self._trainer, self._compiler, schedule, self._settings, progress, self._listener)
        if one:
            self._measured.append(one)
            self._failures += [*_failures(one.result), *filter(None, [one.accuracy_error])]
            self._comparison = Comparison(tuple(done.result for done in self._measured))
            self._listener.on_partial(self._current("incomplete"))
        return one is not None

    def _run_sweeps(self, knobs: Knobs) -> None:
        sweeper = Sweeper(self._compiler, self._workload, self._settings, knobs)
        for index, over in enumerate(self._settings.over):
            start = self._share * (len(self._settings.schedules) + _SWEEP_WEIGHT * index)
            progress = _part(self._listener.on_progress, start, self._share * _SWEEP_WEIGHT, f"sweeping {over}")
            with self._surviving(f"The sweep over {over}"):
                earlier = self._sweeps
                for sweep in sweeper.sweep(over, progress):
                    self._sweeps, point = [*earlier, sweep], sweep.points[-1]
                    if not point.check.passed:
                        self._failures.append(f"{over} {point.value}: {_check_failure(point.check)}")
                    self._listener.on_partial(self._current("incomplete"))

    def _compare(self) -> None:
        progress = _part(self._listener.on_progress, _ALONE_SHARE, 1 - _ALONE_SHARE, "all schedules")
        trainer, settings = self._trainer, self._settings
        with ExitStack() as stack:
            with trainer.preserved():
                peers = start_peers(trainer, self._workload, settings, stack, partial(progress, 0.0))
            for comparison in compare(trainer, self._measured, peers, progress, profile=settings.profile):
                self._comparison = comparison
                self._listener.on_partial(self._current("incomplete"))

    @contextmanager
    def _surviving(self, subject: str) -> Iterator[None]:
        """Note a failure and go on, unless it has poisoned the GPU, or other ranks cannot know of it."""
        try:
            yield
        except _FAILURES as error:
            if isinstance(error, torch.AcceleratorError) or ranks.count() > 1:
                raise
            self._refused = isinstance(error, TapeError)
            self._failures.append(f"{subject}: {explain(error)}")

    def _current(self, status: str) -> Run:
        notes = (*self._trainer.notes, *_notes(self._comparison.results, self._measured))
        facts = {"created": self._created, "status": status, "error": "\n".join(dict.fromkeys(self._failures)) or None}
        facts |= {"workload": _facts(self._trainer, self._measured), "sweeps": self._sweeps}
        facts["ranks"] = ranks.count() if ranks.active() else None
        return with_honest_curves(self._comparison.as_run(self._trainer, self._settings, notes, **facts))


def explain(error: BaseException) -> str:
    if isinstance(error, LaneworkError):
        return str(error)
    if is_out_of_memory(error):
        return "The device ran out of memory. Try a smaller batch, fewer lanes or fewer schedules."
    if isinstance(error, torch.AcceleratorError):
        return f"The GPU faulted, which ends this run but not the next: {first_line(error)}"
    return describe(error)


def _part(progress: Progress, start: float, share: float, subject: str) -> Progress:
    return lambda done, doing: progress(start + share * done, type(doing)(f"{subject}: {doing}"))


def _failures(result: ScheduleResult) -> list[str]:
    if None in result.losses:
        return [f"{result.schedule}: The loss diverged at step {len(result.losses)}. Try a lower learning rate."]
    return [] if result.check.passed else [f"{result.schedule}: {_check_failure(result.check)}"]


def _check_failure(check: Check) -> str:
    return f"The numerical check failed. {check.message}"


def _notes(results: tuple[ScheduleResult, ...], measured: list[Measured]) -> list[str]:
    unfused = dict.fromkeys(result.fusion_note for result in results if result.fusion_note)
    notes = [f"Fusion is not available, so the schedules ran unfused: {reason}." for reason in unfused]
    notes += {fault.note: None for one in measured if one.compiled for fault in faults_in(one.compiled.tape)}
    notes += [
        f"In {one.result.schedule}, +{modifier} changes nothing: the operations and the plan are the same without it."
        for one in measured
        if one.compiled
        for modifier in one.compiled.idle_modifiers
    ]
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


def _facts(trainer: Trainer, measured: list[Measured]) -> WorkloadFacts:
    data = trainer.feed.data
    return WorkloadFacts(
        parameters=sum(parameter.numel() for parameter in trainer.model.parameters()),
        input_shapes=trainer.input_shapes,
        data=data.name,
        reading=data.reading,
        synthetic=data.synthetic,
        held_out_samples=min(len(data.held_out), MAX_HELD_OUT),
        layers=next((one.compiled.tape.layers for one in measured if one.compiled), ()),
    )
