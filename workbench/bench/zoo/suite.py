"""Decides which of the zoo's trials to run, runs them, and records each result as it arrives."""

import math
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from filelock import FileLock

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.run import COMPILED_IN_GRAPH, REDUCE_OVERHEAD
from lanework.engine.spec.schedules import ScheduleSpec

from ...present import terminal, wording
from ..baseline_tables import AUTO_FUSED
from .catalogue import GROUPS, NETWORKS, TINY_MEMBERS, Group, ZooNetwork, select_networks
from .comparison import ZooComparison, compare
from .kernel_report import print_kernel_report
from .process_pool import Death, EndedJob, PoolJob, PoolLimits, ProcessPool
from .results import (
    BASELINES,
    COMPILED,
    FailureKind,
    Machine,
    ResultsFile,
    Trial,
    TrialFailure,
    TrialFigures,
    TrialResult,
)
from .summary import print_summary
from .turns import Turns

_DEFAULT_BUDGET_S = 5.0
_LIBRARIES = ("triton", "torchvision", "timm", "transformers", "peft", "nvidia-cudnn-frontend")
_PROCESSES_PER_CORE = 0.875  # Each has Triton's compilers beside it.
_HOST_GIB_PER_PROCESS = 5
_SHARE_OF_GPU_MEMORY = 0.85  # On a full card, auto would choose otherwise than it does for a user.
_CANCELLED = 130

TrialOutcome = TrialFigures | TrialFailure


@dataclass(frozen=True)
class TrialJob:
    """What a worker process is given to call."""

    trial: Trial
    device: str
    home: Path  # An empty data folder, so that auto searches, and does not recall what older code chose.
    compile_threads: int

    def __call__(self, turns: Turns) -> TrialOutcome:
        os.environ["LANEWORK_HOME"] = str(self.home)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(self.compile_threads))
        turns.set_host_only(True)  # Until it has imported its libraries.
        from .worker import measure_trial

        return measure_trial(self.trial, self.device, turns, self.compile_threads)


def run_zoo(names: Sequence[str], device: str, out: Path | None, schedules: str | None, budget_s: float | None) -> int:
    """Run the trials that have no current result, print the tables, and return the exit status."""
    networks = select_networks(names)
    specs = [ScheduleSpec.parse(name).checked() for name in (schedules or AUTO_FUSED).split(",")]
    file = ResultsFile(_results_path(out))
    machine, limits = _inspect_machine(device)
    for spec in specs:
        spec.require_device("cuda" if machine.is_gpu else "cpu")
    networks = networks or select_networks(list(NETWORKS if machine.is_gpu else TINY_MEMBERS.values()))
    budget_s = budget_s or _DEFAULT_BUDGET_S
    trials = []
    for network in networks:
        trials += [Trial(network, str(spec), budget_s) for spec in specs]
        trials.append(Trial(network, COMPILED_IN_GRAPH if machine.is_gpu else COMPILED))
    folders.make_folder(folders.home())
    is_cancelled = False
    try:
        with (
            FileLock(folders.device_lock()),
            _cancelling_on_sigterm(),
            TemporaryDirectory(prefix="lanework-") as scratch,
        ):
            _TrialRunner(file, machine, limits, device if machine.is_gpu else "cpu", Path(scratch)).run(trials)
    except KeyboardInterrupt:
        is_cancelled = True

    def current(network: ZooNetwork, method: str) -> TrialResult | None:
        return file.find_current(Trial(network, method, budget_s), machine)

    comparisons = [_print_summary(networks, str(spec), machine, current) for spec in specs]
    terminal.say(f"\nThe results are in {file.path}. --suite zoo-report compares the two sides' kernels.")
    if is_cancelled:
        terminal.say("The benchmark was cancelled. The same command resumes it.", style="red", stderr=True)
        return _CANCELLED
    return 0 if all(row.speedup for rows in comparisons for row in rows) else 1


def report_zoo(names: Sequence[str], out: Path | None, schedules: str | None) -> None:
    """Print the results of the machine that was measured last, and both sides' kernel times. It needs no GPU."""
    file = ResultsFile(_results_path(out))
    if not file.results:
        raise InputError(f"{file.path} has no results. Run --suite zoo first, with the same --out.")
    machine = file.results[-1].machine
    networks = select_networks(names or list(NETWORKS))
    for name in (schedules or AUTO_FUSED).split(","):
        schedule = str(ScheduleSpec.parse(name).checked())
        rows = _print_summary(networks, schedule, machine, lambda item, method: file.find(item.name, method, machine))
        outdated = [
            row.network.name
            for row in rows
            if row.lanework and not file.find_current(Trial(row.network, schedule, row.lanework.budget_s), machine)
        ]
        if outdated:
            terminal.say(f"The code has changed since these were measured: {', '.join(outdated)}.")
        asked_for_set_aside = Group.SET_ASIDE in names
        print_kernel_report(
            [
                row
                for row in rows
                if row.network not in GROUPS[Group.SET_ASIDE] or asked_for_set_aside or row.network.name in names
            ]
        )


def _print_summary(
    networks: Sequence[ZooNetwork],
    schedule: str,
    machine: Machine,
    find: Callable[[ZooNetwork, str], TrialResult | None],
) -> list[ZooComparison]:
    rows = [compare(item, find(item, schedule), [find(item, method) for method in BASELINES]) for item in networks]
    print_summary(rows, schedule, machine)
    return rows


class _TrialRunner:
    def __init__(self, file: ResultsFile, machine: Machine, limits: PoolLimits, device: str, scratch: Path) -> None:
        self._file = file
        self._machine = machine
        self._limits = limits
        self._device = device
        self._scratch = scratch
        self._pool: ProcessPool[TrialOutcome] = ProcessPool(limits)
        self._compile_threads = 1
        self._submitted = 0
        self._ended = 0

    def run(self, trials: Sequence[Trial]) -> None:
        """Run the trials without a current result. Those that failed before go last, in case they hang again."""
        missing = [needed for trial in trials for needed in self._still_needed(trial)]
        if missing:
            cores = os.cpu_count() or 1
            self._compile_threads = min(cores, 2 * math.ceil(cores / min(len(missing), self._limits.processes)))
        for trial in sorted(missing, key=lambda trial: self._file.find_current(trial, self._machine) is not None):
            self._submit(trial, trial.network.memory_gib)
        terminal.say(f"{len(missing)} trials to run, up to {self._limits.processes} at a time.", stderr=True)
        self._pool.run(self._record)

    def _still_needed(self, trial: Trial) -> list[Trial]:
        result = self._file.find_current(trial, self._machine)
        if result and result.is_uncapturable:
            others = [Trial(trial.network, method) for method in (COMPILED, REDUCE_OVERHEAD)]
            return [needed for other in others for needed in self._still_needed(other)]
        return [] if result and result.figures else [trial]

    def _submit(self, trial: Trial, memory_gib: float) -> None:
        self._submitted += 1
        job = TrialJob(trial, self._device, self._scratch / str(self._submitted), self._compile_threads)
        self._pool.submit(PoolJob(job, memory_gib))

    def _record(self, ended: EndedJob[TrialOutcome]) -> None:
        assert isinstance(ended.job.function, TrialJob)
        trial, outcome = ended.job.function.trial, ended.outcome
        if isinstance(outcome, Death):
            outcome = TrialFailure(message=outcome.cause, details=outcome.log_tail)
        result = TrialResult(
            network=trial.network.name,
            method=trial.method,
            machine=self._machine,
            fingerprint=trial.fingerprint(),
            budget_s=trial.budget_s,
            most_neighbours=ended.most_neighbours,
            figures=outcome if isinstance(outcome, TrialFigures) else None,
            failure=outcome if isinstance(outcome, TrialFailure) else None,
        )
        self._file.add(result)
        self._ended += 1
        text = wording.number(outcome.step_ms, "ms") if isinstance(outcome, TrialFigures) else outcome.message
        terminal.say(f"[{self._ended}/{self._submitted}] {result.network}, {result.method}: {text}", stderr=True)
        if result.is_uncapturable:
            for other in self._still_needed(trial):
                self._submit(other, ended.job.memory_gib)
        elif result.failure and result.failure.kind is FailureKind.OUT_OF_MEMORY and ended.most_neighbours:
            self._submit(trial, math.inf)  # The others may have been to blame, so it gets another try alone.


def _results_path(out: Path | None) -> Path:
    return (out or folders.home() / "benchmarks") / "zoo.json"


def _inspect_machine(device_name: str) -> tuple[Machine, PoolLimits]:
    from lanework.engine.device.hardware import choose_device, describe_device, versions

    device = choose_device(device_name)
    described = describe_device(device)
    software = {name: version for name, version in versions(device).items() if name != "lanework"}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            software[library] = metadata.version(library)
    by_cores = max(_PROCESSES_PER_CORE * (os.cpu_count() or 1), 2)
    by_host_memory = max(psutil.virtual_memory().available / 2**30 / _HOST_GIB_PER_PROCESS, 1)
    memory_gib = _SHARE_OF_GPU_MEMORY * (described.memory_mib or psutil.virtual_memory().total / 2**20) / 1024
    limits = PoolLimits(processes=int(min(by_cores, by_host_memory)), memory_gib=memory_gib)
    return Machine(device=described.name, is_gpu=device.type == "cuda", versions=software), limits


@contextmanager
def _cancelling_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that a time limit leaves no suspended process behind, and still gets the tables."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
