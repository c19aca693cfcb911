"""How figures are written, the same in the terminal, on the page and in reports."""

import re

from lanework.engine.analysis.figures import count
from lanework.engine.analysis.speedup import best
from lanework.engine.runs.run import Check, Run, RunHeader, ScheduleResult, Timing
from lanework.engine.spec.schedules import OWN_KERNELS

NOT_AVAILABLE = "not available"
DASH = "–"
ABLATE_HELP = "Also run branch-parallel without each of its four parts, to see what each adds."


def number(value: float | None, unit: str = "") -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return DASH
    digits = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2 if abs(value) >= 0.9995 else 3
    return f"{value:,.{digits}f} {unit}".rstrip()


def times(value: float | None) -> str:
    return DASH if value is None else f"{value:.2f}×"


def percent(share: float | None, digits: int = 0) -> str:
    return DASH if share is None else f"{share:.{digits}%}"


def interval(timing: Timing) -> str:
    if timing.speedup_interval is None or timing.speedup_interval == (1, 1):
        return DASH
    low, high = timing.speedup_interval
    digits = 3 if high - low < 0.02 else 2
    return f"{low:.{digits}f}–{high:.{digits}f}"


def rewrites(result: ScheduleResult) -> str:
    return "fusion" if result.fused else "own kernels" if OWN_KERNELS in result.spec_run else "rewrites"


def check_word(check: Check) -> str:
    return "FAILED" if not check.passed else "bit-identical" if check.bit_identical else "within rounding"


def shape(sizes: tuple[int, ...] | None) -> str:
    return DASH if sizes is None else "×".join(map(str, sizes)) or "scalar"


def hardware(run: RunHeader) -> str:
    device = run.device
    return device.name if device.type == "cuda" else f"CPU threads, {count(device.cores or 1, 'core')} of {device.name}"


def name(run: RunHeader) -> str:
    """Its title, or its network without the folders of a file."""
    return run.title or network_name(run.network)


def network_name(network: str) -> str:
    return re.split(r"[/\\]", network)[-1]


def ordinal(number: int) -> str:
    ending = "th" if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{ending}"


def setup(run: Run) -> str:
    settings, workload = run.settings, run.workload
    data = "synthetic data (random numbers)" if workload.synthetic else f"{workload.data} data"
    words = [f"batch {settings.batch}", settings.precision, *[settings.optimizer] * (not run.wrapped), data]
    if settings.accumulate > 1:
        words[0] += f" in {settings.accumulate} micro-batches, {min(settings.in_flight, settings.accumulate)} in flight"
    words += ["trimmed"] * settings.trimmed + ["deterministic"] * settings.deterministic
    return ", ".join([*words, f"shared among {count(run.ranks, 'rank')}"] if run.ranks else words)


def command(run: Run) -> str:
    """The command line that repeats the run."""
    if run.profiled:
        fuse = " --fuse" * run.settings.fuse
        return f"lanework profile --schedules {','.join(run.settings.schedules)}{fuse} {run.network} ..."
    if run.wrapped:
        return "step = accelerate(step, optimizer=optimizer); ...; step.save_run()"
    launcher = f"torchrun --nproc-per-node {run.ranks} -m lanework.workbench" if run.ranks else "lanework"
    return launcher + run.settings.command().removeprefix("lanework")


def unit_of_work(run: Run) -> str:
    return "kernels" if run.device.type == "cuda" else "operations"


def piece(run: Run) -> str:
    return "micro-batch" if run.settings.accumulate > 1 else "fragment"


def provenance(run: Run, recorded: bool) -> str:
    """Where the figures come from. It stands beside them wherever they are shown."""
    return f"{'Recorded' if recorded else 'Measured'} on {hardware(run)}, {run.created:%Y-%m-%d}"


def subject(run: RunHeader) -> str:
    """The network and the card, for an exported picture and its file's name."""
    return f"{name(run.model_copy(update={'title': None}))} on {run.device.name}"


def samples(run: Run) -> str:
    shapes = run.workload.input_shapes
    return "images" if shapes and len(shapes[0]) == 3 else "samples"


def check_sentence(check: Check) -> str:
    if not (check.passed and check.worst and check.worst[0].error):
        return check.message
    worst = check.worst[0]
    return (
        f"{check.message} Nearest to its limit is the {worst.kind} of {worst.name}: "
        f"off by {worst.error:.1e} of its norm, where {worst.allowed:.1e} is allowed."
    )


def utilization_line(run: Run) -> str:
    line = (
        "Utilization only says that some kernel was running, however small; "
        "SM activity says how much of the GPU was at work."
    )
    serial, leader = run.baseline, best(run)
    if not (serial and leader):
        return line
    readings = [(r.nvml.utilization_percent, r.nvml.sm_activity_percent) for r in (serial, leader)]
    (serial_use, serial_sm), (leader_use, leader_sm) = readings
    if any(value is None for pair in readings for value in pair):
        return line
    return (
        f"{line} From serial to {leader.schedule}, the first goes from {serial_use:.0f}% to {leader_use:.0f}%, "
        f"the second from {serial_sm:.0f}% to {leader_sm:.0f}%."
    )


def method(run: Run) -> list[str]:
    rounds = len(run.baseline.rounds_ms) if run.baseline else 0
    on_gpu = run.device.type == "cuda"
    lanes = (
        "A lane is a CUDA stream. Each schedule but eager replays as one CUDA graph."
        if on_gpu
        else f"No GPU was used: a lane is a CPU thread, and every schedule had the same {run.device.cores} cores."
    )
    if forked := [result.schedule for result in run.results if result.processes]:
        lanes += f" Under {' and '.join(forked)}, a lane is a process with one core."
    if run.ranks:
        lanes += " The step includes its all-reduces. Every figure is rank 0's."
    timing = (
        f"Step times are geometric means over {rounds} interleaved rounds, without the profiler, and the interval "
        "comes from the paired rounds."
        if rounds
        else "The run ended before the timing rounds, so each step time is one short reading."
    )
    step = "A step is the copy of a batch on the device, forward, loss, backward and update."
    check = "the loss and every gradient, update and buffer with eager PyTorch over two steps"
    if run.wrapped:
        step = "A step is one call of the wrapped function."
        check = "every result, gradient and buffer with the recorded step on one lane,"
    if run.profiled:
        step = "A step runs from one update of the script's to the next. eager is the mean of its own steps."
        check = "the loss and every gradient and changed tensor with the script's real step,"
    if any(result.fused for result in run.results):
        step += " serial is never fused, so a fused schedule's speedup is its fusion's times its overlap's."
    return [
        f"{step} {lanes} {timing}",
        f"Each timeline is one typical traced step. The check compares {check} from the same start."
        + (" Memory is the peak reserved by one schedule alone." if on_gpu else ""),
    ]
