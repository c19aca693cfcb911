"""Formats numbers and standard phrases, so that they read the same in the terminal, on the pages and in reports."""

import re
import shlex

from lanework.engine.analysis.figures import count
from lanework.engine.analysis.script_gain import train_command
from lanework.engine.analysis.speedup import best, reasons_to_distrust
from lanework.engine.runs.run import Check, Run, RunHeader, ScheduleResult, Sweep, Timing
from lanework.engine.spec.settings import Settings

from . import prediction_wording

NOT_AVAILABLE = "not available"
DASH = "–"
ABLATE_HELP = "Also run branch-parallel without each of its four parts, to see what each adds."
_TRAINING_METHOD = (
    "A step is one turn of the script's cycle of optimizer updates, and includes loading data and "
    "logging. The time without replays is the mean of a few of its first steps, and the time with them is the mean of "
    "some later ones, without any that had set-up. They were not timed in paired rounds, so the speedup has no "
    "interval.",
    "Each replay was checked against its module's own forward and backward pass before its first use.",
)


def number(value: float | None, unit: str = "") -> str:
    """Format a number to about three significant digits, without an exponent."""
    if value is None:
        return DASH
    # The thresholds allow for rounding: 9.996 is written as 10.0, not 10.00.
    if abs(value) >= 99.95:
        decimals = 0
    elif abs(value) >= 9.995:
        decimals = 1
    elif abs(value) >= 0.9995:
        decimals = 2
    else:
        decimals = 3
    return f"{value:,.{decimals}f} {unit}".rstrip()


def step_time(run: RunHeader, step_ms: float) -> str:
    """Format one of a run's step times, such as `0.540 ms`, or `≈ 0.540 ms` if it is predicted."""
    return f"{'≈ ' if run.predicted else ''}{number(step_ms, 'ms')}"


def times(value: float | None) -> str:
    """Format a ratio, such as `1.59×`."""
    return DASH if value is None else f"{value:.2f}×"


def percent(share: float | None, digits: int = 0) -> str:
    """Format a share between 0 and 1 as a percentage."""
    return DASH if share is None else f"{share:.{digits}%}"


def interval(timing: Timing) -> str:
    """Format the 95% confidence interval of a speedup. Serial, which is compared with itself, has none."""
    if timing.speedup_interval is None or timing.speedup_interval == (1, 1):
        return DASH
    low, high = timing.speedup_interval
    decimals = 3 if high - low < 0.02 else 2
    return f"{low:.{decimals}f}–{high:.{decimals}f}"


def shape(sizes: tuple[int, ...] | None) -> str:
    """Format a tensor's shape, such as `32×3×224×224`."""
    if sizes is None:
        return DASH
    return "×".join(map(str, sizes)) if sizes else "scalar"


def ordinal(position: int) -> str:
    """Return `1st`, `2nd`, `11th` and so on."""
    if 10 <= position % 100 <= 20:
        return f"{position}th"
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(position % 10, "th")
    return f"{position}{suffix}"


def time_left(seconds: float | None) -> str:
    """Format an estimate of the time left."""
    if seconds is None:
        return "estimating the time left"
    return f"{rough_duration(seconds)} left"


def rough_duration(seconds: float) -> str:
    """Format an estimated duration, such as "about 3 min", no more finely than it can be trusted."""
    if seconds < 55:
        return f"about {max(5 * round(seconds / 5), 5)} s"
    if seconds < 90 * 60:
        return f"about {round(seconds / 60)} min"
    return f"about {seconds / 3600:.1f} h"


def lane_noun(run: RunHeader, result: ScheduleResult | None = None) -> str:
    """Return what a lane was in this run: a stream, a thread, or (under some CPU schedules) a process."""
    if run.device.type == "cuda":
        return "stream"
    return "process" if result and result.processes else "thread"


def lane_count(run: RunHeader, result: ScheduleResult) -> str:
    """Return how many lanes a schedule used, such as `4 streams`."""
    if result.processes and result.lanes != 1:
        return f"{result.lanes} processes"
    return count(result.lanes, lane_noun(run, result))


def swept_name(run: RunHeader, sweep: Sweep) -> str:
    """Return what a sweep varied. Its lanes are streams or threads."""
    return f"{lane_noun(run)}s" if sweep.over == "lanes" else sweep.over


def work_noun(run: Run) -> str:
    """Return what the bars of the run's timelines are."""
    return "kernels" if run.device.type == "cuda" and not run.predicted else "operations"


def fragment_noun(run: Run) -> str:
    """Return what a part of the batch is called in this run."""
    return "micro-batch" if run.settings.accumulate > 1 else "fragment"


def samples_noun(run: Run) -> str:
    """Return what the run's throughput counts."""
    shapes = run.workload.input_shapes
    return "images" if shapes and len(shapes[0]) == 3 else "samples"


def timeline_guide(run: Run) -> str:
    """Return the line that says how to read a run's timelines."""
    bar = "a kernel, one job for the GPU" if work_noun(run) == "kernels" else "an operation"
    step = "predicted training step" if run.predicted else "training step"
    guide = f"One {step}, from left to right. Each bar is {bar}, and each row is a {lane_noun(run)}."
    if any(result.lanes > 1 for result in run.results):
        guide += " Bars above one another overlap in time."
    if run.training:
        guide += " It is a real step under PyTorch's profiler, which slows Python, so the gaps are exaggerated."
    return guide


def check_word(check: Check | None) -> str:
    """Return the outcome of a numerical check in a word or two."""
    if check is None:
        return DASH
    if not check.passed:
        return "FAILED"
    return "bit-identical" if check.bit_identical else "within rounding"


def check_sentence(check: Check) -> str:
    """Return a check's message and, if it passed inexactly, the tensor that came closest to failing."""
    if not (check.passed and check.worst and check.worst[0].error):
        return check.message
    worst = check.worst[0]
    return (
        f"{check.message} The {worst.kind} of {worst.name} is closest to its tolerance, "
        f"with a relative error of {worst.error:.1e} where {worst.allowed:.1e} is allowed."
    )


def hardware(run: RunHeader) -> str:
    """Return the name of the GPU, or the CPU's name and core count."""
    device = run.device
    if device.type == "cuda":
        return device.name
    return f"CPU threads, {count(device.cores or 1, 'core')} of {device.name}"


def name(run: RunHeader) -> str:
    """Return the run's title, or else the name of its network."""
    return run.title or network_name(run.network)


def network_name(network: str) -> str:
    """Return a network's name without any directories."""
    return re.split(r"[/\\]", network)[-1]


def subject(run: RunHeader) -> str:
    """Return the network and the device, which label an exported picture and name its file."""
    relation = ", predicted for" if run.predicted else " on"
    return f"{network_name(run.network)}{relation} {run.device.name}"


def figures_are(run: RunHeader) -> str:
    """Return the label of a run's figures."""
    return "predicted" if run.predicted else "measured"


def provenance(run: Run, recorded: bool) -> str:
    """Return where and when the run's figures come from. `recorded` is true for a run that ships with Lanework."""
    if run.predicted:
        return f"Predicted for {hardware(run)}, {run.created:%Y-%m-%d}"
    return f"{'Recorded' if recorded else 'Measured'} on {hardware(run)}, {run.created:%Y-%m-%d}"


def setup(run: Run) -> str:
    """Return the run's main settings, such as `batch 32, bf16, sgd, digits data`."""
    settings = run.settings
    if run.training:  # Its batch is only the first dimension of the first input.
        ranks = [count(run.ranks, "rank")] if run.ranks else []
        return ", ".join([count(run.training.steps, "step"), settings.precision, *ranks])
    batch = f"batch {settings.batch}"
    if settings.accumulate > 1:
        batch += f" in {settings.accumulate} micro-batches, {min(settings.in_flight, settings.accumulate)} in flight"
    parts = [batch, settings.precision]
    if not run.wrapped:  # A user's own step function brings its own optimizer.
        parts.append(settings.optimizer)
    if not run.predicted:
        parts.append("synthetic data (random numbers)" if run.workload.synthetic else f"{run.workload.data} data")
    if settings.trimmed:
        parts.append("trimmed")
    if settings.deterministic:
        parts.append("deterministic")
    if run.ranks:
        parts.append(f"shared among {count(run.ranks, 'rank')}")
    return ", ".join(parts)


def marks(run: Run) -> list[str]:
    """Return a short label for each reason to distrust a run."""
    return ["machine was busy" if reason == "disturbed" else reason for reason in reasons_to_distrust(run)]


def command(run: Run) -> str:
    """Return the command line, or the Python code, that repeats the run."""
    if run.training:
        if not run.ranks:
            return train_command(run)
        return f"torchrun --nproc-per-node {run.ranks} --no-python {train_command(run)}"
    if run.profiled:
        fuse = " --fuse" if run.settings.fuse else ""
        script = shlex.join([run.network, *run.script.arguments]) if run.script else f"{run.network} ..."
        return f"lanework profile --schedules {','.join(run.settings.schedules)}{fuse} {script}"
    if run.wrapped:
        return "step = accelerate(step, optimizer=optimizer); ...; step.save_run()"
    if run.predicted:
        return run.settings.model_copy(update={"steps": Settings(network="").steps}).command("predict")
    launcher = f"torchrun --nproc-per-node {run.ranks} -m lanework.workbench" if run.ranks else "lanework"
    return launcher + run.settings.command().removeprefix("lanework")


def utilization_line(run: Run) -> str:
    """Explain NVML's two activity metrics, and compare them between serial and the fastest schedule."""
    explanation = (
        "Utilization only says that some kernel was running, however small. "
        "SM activity says how much of the GPU was at work."
    )
    serial = run.baseline
    fastest = best(run)
    if not (serial and fastest):
        return explanation
    for nvml in (serial.nvml, fastest.nvml):
        if nvml.utilization_percent is None or nvml.sm_activity_percent is None:
            return explanation
    return (
        f"{explanation} From serial to {fastest.schedule}, utilization goes from "
        f"{serial.nvml.utilization_percent:.0f}% to {fastest.nvml.utilization_percent:.0f}%, and SM activity from "
        f"{serial.nvml.sm_activity_percent:.0f}% to {fastest.nvml.sm_activity_percent:.0f}%."
    )


def method(run: Run) -> list[str]:
    """Return the paragraphs that say how the run was measured, or predicted."""
    if run.predicted:
        return prediction_wording.method(run)
    if run.training:
        return list(_TRAINING_METHOD)
    if run.profiled:
        step = (
            "A step runs from one of the script's optimizer updates to the next. "
            "The time for eager is the mean of the script's own steps."
        )
        compared = "the loss, every gradient and every changed tensor with the script's real step"
    elif run.wrapped:
        step = "A step is one call of the wrapped function."
        compared = f"every result, gradient and buffer with the recorded step on one {lane_noun(run)}"
    else:
        step = "A step copies a batch on the device, then runs the forward pass, loss, backward pass and update."
        compared = "the loss and every gradient, update and buffer with eager PyTorch over two steps"
    if any(result.fused for result in run.results):
        step += " serial is never fused, so a fused schedule's speedup includes both fusion and overlap."

    evidence = f"Each timeline is one typical traced step. The check compares {compared}, starting from the same state."
    if run.baseline is None and len(run.results) == 1 and run.results[0].rounds_ms:
        return [f"{step} Only eager ran, so nothing was compared."]
    if run.device.type == "cuda":
        evidence += " Memory is the peak that each schedule reserves when it runs alone."
    return [f"{step} {_execution_method(run)} {_timing_method(run)}", evidence]


def _execution_method(run: Run) -> str:
    if run.device.type == "cuda":
        text = "Work overlaps on CUDA streams. Every schedule except eager replays as one CUDA graph."
    else:
        cores = count(run.device.cores or 1, "core")
        text = f"No GPU was used: work overlaps on CPU threads, and each schedule had the same {cores}."
    using_processes = [result.schedule for result in run.results if result.processes]
    if using_processes:
        text += f" Under {' and '.join(using_processes)}, each worker is a process with one core."
    if run.ranks:
        text += " The step includes its all-reduces. All figures are from rank 0."
    return text


def _timing_method(run: Run) -> str:
    rounds = len(run.baseline.rounds_ms) if run.baseline else 0
    if not rounds:
        return "The run ended before the timing rounds, so each step time is a single short measurement."
    return (
        f"Step times are geometric means over {rounds} interleaved rounds, with the profiler off. "
        "The 95% interval comes from comparing each round with serial's."
    )
