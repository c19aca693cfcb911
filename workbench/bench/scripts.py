"""`lanework bench --suite scripts`: the sample scripts under `lanework train`, beside `python` and torch.compile.

Each script and method has a process of its own. They warm up a few at a time, and are timed one at a time, by the
script's own clock, while the others wait. Each is also profiled, to compare the prediction with what `train` gave.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

from filelock import FileLock

from lanework.engine import load_run
from lanework.engine.errors import unknown_name
from lanework.engine.runs import folders
from lanework.engine.runs.output_files import write_atomically

from ..present import terminal
from .phases import max_parallel_jobs
from .script_processes import AS_WRITTEN, COMPILE_MODES, PROFILE, TRAIN, TRAIN_FUSED, PacedScript

# Those that take longest to compile come first, so that they do not start last.
SCRIPTS = (
    "lora_llama",
    "hf_trainer_padding",
    "resnet_mixup_ema",
    "moe_mixtral",
    "gpt_accumulate",
    "lightning_metrics",
    "simclr",
    "dcgan",
    "ctc_packed",
    "gcn",
    "lstm_language_model",
    "ppo",
    "vae",
)
UNFUSED_METHODS = (AS_WRITTEN, TRAIN)
COMPILING_METHODS = (TRAIN_FUSED, *COMPILE_MODES)

_MIB_PER_PROCESS = 3500  # On average.
_MAX_PROCESSES_PER_CORE = 2.5  # Most of them only wait.
_UNFUSED_AT_ONCE = 4  # Their warm-up is timed too, and each slows the others.


@dataclass(frozen=True)
class ScriptResult:
    script: str
    method: str
    warm_up_steps: int
    warm_up_s: float
    step_ms: float
    allocated_bytes: int
    reserved_bytes: int


def run_scripts(scripts: Sequence[str], device: str, out: Path | None) -> int:
    """Run the suite, and return the exit status. A mode of torch.compile may fail, but no other method."""
    if unknown := [script for script in scripts if script not in SCRIPTS]:
        raise unknown_name("script", unknown[0], SCRIPTS)
    scripts = scripts or SCRIPTS
    results: list[ScriptResult] = []
    folders.make_folder(folders.home())
    with TemporaryDirectory() as scratch, FileLock(folders.device_lock()):
        logs = out or Path(scratch)
        folders.make_folder(logs)
        for methods, at_once in ((UNFUSED_METHODS, _UNFUSED_AT_ONCE), (COMPILING_METHODS, os.cpu_count() or 1)):
            for result in time_scripts(scripts, methods, device, logs, at_once):
                results.append(result)
                write_atomically(logs / "scripts.json", json.dumps(list(map(asdict, results))).encode())
        predicted_ms = dict(profile_scripts(scripts, device, logs))
    print_script_results(results, predicted_ms)
    required = sum(result.method not in COMPILE_MODES for result in results) + len(predicted_ms)
    return 0 if required == len(scripts) * len((AS_WRITTEN, TRAIN, TRAIN_FUSED, PROFILE)) else 1


def time_scripts(
    scripts: Sequence[str], methods: Sequence[str], device: str, logs: Path, at_once: int
) -> Iterator[ScriptResult]:
    """Yield the results of the runs that succeed. `at_once` of them warm up at a time."""
    for group in _groups_of(scripts, methods, device):
        with _started(group, methods, device, logs) as runs, ThreadPoolExecutor(at_once) as pool:
            for run in runs:
                run.wait_for_stage()
            list(pool.map(PacedScript.run_stage, runs))
            for run in runs:
                run.run_stage()
            list(pool.map(PacedScript.run_stage, runs))  # They end, and `train` prints its summary.
            yield from filter(None, map(_result_of, runs))


def profile_scripts(scripts: Sequence[str], device: str, logs: Path) -> Iterator[tuple[str, float]]:
    """Yield each script's name, with the ms per step that `profile` predicts for `train`. They take turns."""
    for group in _groups_of(scripts, [PROFILE], device):
        with _started(group, [PROFILE], device, logs) as runs, ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(PacedScript.suspend_at_first_step, runs))
            for run in runs:
                run.run_file.unlink(missing_ok=True)
                run.resume_to_end()
                facts = load_run(run.run_file).script if run.run_file.exists() else None
                if facts and facts.train:
                    yield run.script, facts.train.step_ms
                else:
                    _report_failure(run)


def _groups_of(scripts: Sequence[str], methods: Sequence[str], device: str) -> list[Sequence[str]]:
    """A script's methods stay in one group, so that they are timed within seconds of each other."""
    size = max(max_parallel_jobs(device, _MIB_PER_PROCESS, 1 / _MAX_PROCESSES_PER_CORE) // len(methods), 1)
    return [scripts[start : start + size] for start in range(0, len(scripts), size)]


@contextmanager
def _started(scripts: Sequence[str], methods: Sequence[str], device: str, logs: Path) -> Iterator[list[PacedScript]]:
    from lanework.engine.device.hardware import choose_device

    on_gpu = choose_device(device).type == "cuda"
    with ExitStack() as stack:
        homes = Path(stack.enter_context(TemporaryDirectory()))  # So that no search is remembered.
        runs = []
        for script in scripts:
            for method in methods:
                name = f"{script}-{folders.slug(method)}"
                environment = {"LANEWORK_HOME": str(homes / name)}
                log = logs / f"{name}.log"
                runs.append(PacedScript(script, method, on_gpu=on_gpu, log=log, environment=environment))
                stack.callback(runs[-1].kill)
        yield runs


def steps_to_repay(plain: ScriptResult, faster: ScriptResult) -> float | None:
    """Return the step by which `faster` has caught up, set-up included. Within the warm-up, that is its length."""
    deficit_ms = 1e3 * (faster.warm_up_s - plain.warm_up_s)
    if deficit_ms <= 0:
        return plain.warm_up_steps
    saving_ms = plain.step_ms - faster.step_ms
    return plain.warm_up_steps + deficit_ms / saving_ms if saving_ms > 0 else None


def print_script_results(results: Sequence[ScriptResult], predicted_ms: Mapping[str, float]) -> None:
    rows = []
    train_speedups = []
    fused_speedups = []
    memory_ratios = []
    prediction_errors = []
    for script in dict.fromkeys(result.script for result in results):
        by_method = {result.method: result for result in results if result.script == script}
        plain, train, fused = map(by_method.get, (AS_WRITTEN, TRAIN, TRAIN_FUSED))
        compiled_ms = min((by_method[mode].step_ms for mode in COMPILE_MODES if mode in by_method), default=None)
        row = [script, *(f"{value:.2f}" if value else "" for value in _times_ms(plain, train, fused)), ""]
        speedup = fused_speedup = memory = repaid = prediction = ""
        if compiled_ms:
            row[-1] = f"{compiled_ms:.2f}"
        if plain and train:
            train_speedups.append(plain.step_ms / train.step_ms)
            speedup = f"{train_speedups[-1]:.2f}×"
            steps = steps_to_repay(plain, train)
            repaid = f"{steps:,.0f}" if steps else "never"
        if plain and train and plain.allocated_bytes:
            memory_ratios.append(train.allocated_bytes / plain.allocated_bytes)
            memory = f"{memory_ratios[-1]:.2f}× ({train.reserved_bytes / plain.reserved_bytes:.2f}×)"
        if fused and compiled_ms:
            fused_speedups.append(compiled_ms / fused.step_ms)
            fused_speedup = f"{fused_speedups[-1]:.2f}×"
        if train and script in predicted_ms:
            prediction_errors.append(predicted_ms[script] / train.step_ms - 1)
            prediction = f"{prediction_errors[-1]:+.0%}"
        rows.append([*row, speedup, fused_speedup, memory, repaid, prediction])
    terminal.say("\nMeasured ms per step, and train's peak memory in use (and reserved) over python's", style="bold")
    methods = [AS_WRITTEN, TRAIN, TRAIN_FUSED, "compile"]
    comparisons = ["over python", "fused over compile", "memory", "repaid by step", "profile's error"]
    terminal.print_table(["script", *methods, *comparisons], rows)
    for name, speedups in (("train over python", train_speedups), ("train --fuse over torch.compile", fused_speedups)):
        if speedups:
            mean = geometric_mean(speedups)
            terminal.say(f"{name}: geometric mean {mean:.2f}×, worst {min(speedups):.2f}×, {len(speedups)} scripts")
    if memory_ratios:
        terminal.say(f"train's memory: geometric mean {geometric_mean(memory_ratios):.2f}× of python's")
    if errors := list(map(abs, prediction_errors)):
        terminal.say(f"profile's prediction of train: median error {median(errors):.0%}, worst {max(errors):.0%}")


def _times_ms(*results: ScriptResult | None) -> list[float | None]:
    return [result.step_ms if result else None for result in results]


def _result_of(run: PacedScript) -> ScriptResult | None:
    figures = run.figures
    if "step_ms" not in figures:
        _report_failure(run)
        return None
    return ScriptResult(
        run.script,
        run.method,
        warm_up_steps=int(figures["steps"]),
        warm_up_s=figures["total_s"],
        step_ms=figures["step_ms"],
        allocated_bytes=int(figures["allocated_bytes"]),
        reserved_bytes=int(figures["reserved_bytes"]),
    )


def _report_failure(run: PacedScript) -> None:
    last_lines = run.log.read_text(encoding="utf-8").strip().splitlines()[-1:]
    terminal.say(f"{run.script} failed under {run.method}. {''.join(last_lines)}", style="red", stderr=True)
