"""Name the parts of a profiled script's step, and say what would shrink each."""

from dataclasses import dataclass
from typing import Literal

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import EAGER
from .figures import three_digits
from .speedup import clear_winner, title_of

PartKind = Literal["data", "python", "launches", "device", "network"]
_CONTENTS: dict[PartKind, str] = {
    "data": "waiting for the DataLoader",
    "python": "logging and other code",
    "launches": "starting each operation from Python",
    "device": "the computation itself",
    "network": "launches and computation",
}


@dataclass(frozen=True)
class StepPart:
    kind: PartKind
    title: str
    description: str  # It completes "The largest part of the step is".
    time_ms: float
    share: float
    advice: str

    @property
    def contents(self) -> str:
        """What the time is spent on, for a legend."""
        return _CONTENTS[self.kind]


def step_parts(run: Run) -> list[StepPart]:
    """Return the parts of the script's own step, which add up to all of it. Any other run has none."""
    eager = run.result(EAGER)
    if not (run.script and eager):
        return []
    split = run.script.split
    parts = []

    def add(kind: PartKind, title: str, description: str, time_ms: float, advice: str) -> None:
        parts.append(StepPart(kind, title, description, time_ms, time_ms / eager.step_ms, advice))

    python_advice = "Log and compute metrics less often, and keep .item() and .cpu() out of most steps."
    if split.data_ms is None:
        python_advice += " If the script prepares its batches here, move that into a DataLoader with workers."
    else:
        advice = (
            "No schedule shortens this. Raise the DataLoader's num_workers, set persistent_workers=True, "
            "or decode and resize the samples once, before training."
        )
        add("data", "Data", "waiting for data", split.data_ms, advice)
    add("python", "Python", "Python code outside the network and the optimizer", split.python_ms, python_advice)

    first = "Change the lines that are listed, then wrap" if run.script.lines_to_change else "Wrap"
    if split.launch_ms is None or split.device_ms is None:
        rest_ms = max(eager.step_ms - sum(part.time_ms for part in parts), 0.0)
        advice = "Lanework can time its launches and its work separately only once the step can be replayed."
        add("network", "Network and optimizer", "the network and the optimizer", rest_ms, advice)
        return parts
    advice = f"{first} the step in Lanework's accelerate(), which replays it with no launches from Python."
    add("launches", "Launches", "launch overhead", split.launch_ms, advice)
    device = "GPU" if run.device.type == "cuda" else "CPU"
    add("device", f"{device} work", f"the {device}'s own work", split.device_ms, _device_advice(run, first))
    return parts


def faster_schedule(run: Run) -> ScheduleResult | None:
    """Return the schedule that clearly shortens the device's work. On a CPU, the script itself can beat serial."""
    winner = clear_winner(run)
    device_ms = run.script.split.device_ms if run.script else None
    return winner if winner and device_ms and winner.step_ms < device_ms else None


def _device_advice(run: Run, first: str) -> str:
    if winner := faster_schedule(run):
        time = f"{three_digits(winner.step_ms)} ms"
        return f"{first} the step in Lanework's accelerate(): {title_of(winner)} does this work in {time}."
    if run.device.type == "cpu":
        return "No schedule clearly shortened it. Train on a GPU, or make the costliest layers cheaper."
    ideas = []
    if run.settings.precision == "fp32":
        ideas.append("train under bf16 autocast")
    if not run.settings.fuse:
        ideas.append("profile again with fused kernels")
    ideas.append("make the costliest layers cheaper")
    return f"No schedule clearly shortened it. To do less work, {', or '.join(ideas)}."
