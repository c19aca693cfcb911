"""Describe how much faster a profiled script could run."""

import shlex

from ..runs.run import LineToChange, Run, ScheduleResult, StepSplit, TrainEstimate
from ..spec.schedules import AUTO, EAGER
from .figures import count, three_digits
from .speedup import clear_winner, factors, title_of


def split_step(run: Run, other_code_ms: float) -> StepSplit:
    """Split the script's step into data, Python, launches and the device's work.

    `other_code_ms` is the time per step outside the script's modules, backward passes, updates and DataLoader. The
    host runs ahead of a GPU, so time in which both are busy counts as the GPU's.
    """
    eager, serial = run.result(EAGER), run.baseline
    assert eager
    rest_ms = max(eager.step_ms - (eager.data_wait_ms or 0.0), 0.0)
    python_ms = min(max(other_code_ms, 0.0), rest_ms)
    launch_ms = device_ms = None
    if serial and not serial.failed_check:
        if run.device.type == "cuda":
            python_ms = min(python_ms, max(rest_ms - serial.step_ms, 0.0))
        device_ms = min(serial.step_ms, rest_ms - python_ms)
        launch_ms = max(rest_ms - python_ms - device_ms, 0.0)
    return StepSplit(data_ms=eager.data_wait_ms, python_ms=python_ms, launch_ms=launch_ms, device_ms=device_ms)


def loop_speedups(script: ScheduleResult, fastest: ScheduleResult, split: StepSplit) -> tuple[float, float]:
    """Predict the whole loop's speedup under `fastest`: with the code outside the network, and without any of it."""
    replayed_ms = fastest.step_ms + (split.data_ms or 0.0)
    return script.step_ms / (replayed_ms + split.python_ms), script.step_ms / replayed_ms


def estimate_train(run: Run, split: StepSplit) -> TrainEstimate | None:
    """Predict `train`'s step without a trial: its launches go, its other code stays, and its kernels overlap."""
    if split.device_ms is None or not run.baseline:
        return None
    device_ms = min((clear_winner(run) or run.baseline).step_ms, split.device_ms)
    launch_ms = 0.0 if run.device.type == "cuda" else split.launch_ms or 0.0  # CPU lanes launch from Python too.
    step_ms = (split.data_ms or 0.0) + split.python_ms + launch_ms + device_ms
    return TrainEstimate(step_ms=step_ms, trial_steps=0) if step_ms else None


def train_command(run: Run) -> str:
    """Return the `train` command for the script of a Run that `train` or `profile` saved."""
    facts, schedule = run.training or run.script, run.settings.schedules[-1]
    words = ["lanework", "train"]
    if run.settings.fuse:
        words.append("--fuse")
    if run.training and schedule != AUTO:
        words += ["--schedule", schedule]
    return shlex.join([*words, run.network, *(facts.arguments if facts else ())])


def predicted_train_speedup(run: Run) -> float | None:
    eager = run.result(EAGER)
    return eager.step_ms / run.script.train.step_ms if eager and run.script and run.script.train else None


def train_prediction(run: Run) -> str | None:
    """Return a sentence or two on what `train` would give a profiled script."""
    speedup = predicted_train_speedup(run)
    if not (speedup and run.script and (estimate := run.script.train)):
        return None
    if not estimate.has_replays:
        return "Predicted for lanework train: no gain. In a trial, no replay was both possible and faster."
    text = f"Predicted for lanework train: {three_digits(estimate.step_ms)} ms per step, {speedup:.2f}× as fast"
    if not estimate.trial_steps:
        return f"{text}. That is rough, as a trial of the replays needs more steps or more memory."
    busy = " The machine was busy, so do not rely on that." if run.disturbed else ""
    return (
        f"{text}, as measured in a trial of {count(estimate.trial_steps, 'step')}. "
        f"Its set-up took {three_digits(estimate.setup_s or 0.0)} s.{busy}"
    )


def script_notes(run: Run) -> tuple[str, ...]:
    """Return `run.script` as paragraphs of text: the findings, the gain, and the lines to change."""
    if run.script is None:
        return ()
    paragraphs = [run.script.findings, _gain(run, run.script.split), _advice(run.script.lines_to_change)]
    return tuple("\n".join(lines) for lines in paragraphs if lines)


def quoted_changes(lines_to_change: tuple[LineToChange, ...]) -> list[str]:
    """Return a paragraph for each cause: the lines that have it, and then the cause."""
    places: dict[str, list[str]] = {}
    for item in lines_to_change:
        quoted = [f"{line.path}, line {line.number}: {line.text}" for line in item.lines]
        places.setdefault(item.cause, []).extend(quoted or [f"In {item.subject}:"])
    return ["\n".join(dict.fromkeys(quoted)) + f"\n  {cause}" for cause, quoted in places.items()]


def _advice(lines_to_change: tuple[LineToChange, ...]) -> list[str]:
    if not lines_to_change:
        return ["No graph break was seen in the steps that were watched."]
    return [
        "Lanework's accelerate() would refuse these lines. Change each, or leave it outside the wrapped function:",
        *quoted_changes(lines_to_change),
    ]


def _gain(run: Run, split: StepSplit) -> list[str]:
    """Return notes on where the script's step goes, the measured speedup, and the speedup predicted for its loop."""
    eager, serial = run.result(EAGER), run.baseline
    assert eager
    wait_ms = split.data_ms or 0.0
    between_ms = split.python_ms
    if eager.data_wait_ms is None:
        data = "It reads no DataLoader, so its wait for data is not measured separately. About"
        basis = "with fetching the batch counted as Python"
    else:
        data = (
            f"Of that, {three_digits(wait_ms)} ms ({wait_ms / eager.step_ms:.0%}) is waiting for data, "
            "which no schedule fixes. About another"
        )
        basis = "data aside"
    notes = [
        f"The script's own step takes {three_digits(eager.step_ms)} ms. {data} {three_digits(between_ms)} ms "
        "is spent in code outside the network and the optimizer."
    ]
    if not (serial and not serial.failed_check):
        return notes

    fastest = clear_winner(run) or serial
    gains = factors(run, fastest)
    notes.append(
        f"Measured, {basis}: {title_of(fastest)} takes {three_digits(fastest.step_ms)} ms, and so runs at "
        f"{(eager.step_ms - wait_ms) / fastest.step_ms:.2f}× the script's speed: {gains.launch or 0:.2f}× from launch "
        f"overhead and Python, {gains.rewrites or 1:.2f}× from kernels and {gains.overlap or 1:.2f}× from overlap."
    )
    lowest_speedup, highest_speedup = loop_speedups(eager, fastest, split)
    notes.append(
        f"Predicted for the whole loop under accelerate(): {lowest_speedup:.2f}× "
        "if all the code outside the network stays as it is, "
        f"and {highest_speedup:.2f}× if all of it goes."
    )
    return notes
