"""Turn the profiler's trace of a script's real step into a timeline."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..runs.run import BATCH, OPTIMIZER, Kernel, Phase
from .traces.events import HostEvent, Trace

NOT_REPLAYED = "(not replayed)"

# Ranges that PyTorch, and Lanework's replays, add to a trace. The replays' are followed by the module's name.
_REPLAY_RANGES: dict[str, Phase] = {"Lanework forward: ": "forward", "Lanework backward: ": "backward"}
_OTHER_RANGES: dict[str, tuple[str, Phase]] = {
    "autograd::engine::evaluate_function": (NOT_REPLAYED, "backward"),
    "enumerate(DataLoader)": (BATCH, "input"),
    "Optimizer.": (OPTIMIZER, "update"),
}


@dataclass(frozen=True)
class _Range:
    start_us: float
    end_us: float
    layer: str
    phase: Phase


def step_timeline(trace: Trace, *, on_gpu: bool) -> tuple[Kernel, ...]:
    """Return the GPU's kernels, or a CPU's operators. Lanes are numbered in the order of their first use."""
    ranges = _without_closures(list(_ranges(trace.activities)))
    starts_us = [item.start_us for item in ranges]
    lanes: dict[str, int] = {}

    def labels(launch_us: float | None, lane: str) -> dict[str, object]:
        begun = ranges[: bisect_right(starts_us, launch_us)] if launch_us is not None else []
        innermost = next((item for item in reversed(begun) if item.end_us >= (launch_us or 0.0)), None)
        layer, phase = (innermost.layer, innermost.phase) if innermost else (NOT_REPLAYED, "forward")
        return {"layer": layer, "phase": phase, "lane": lanes.setdefault(lane, len(lanes))}

    if on_gpu:
        return tuple(
            event.as_kernel(trace.events[0].start_us, **labels(event.launch and event.launch.start_us, event.stream))
            for event in trace.events
        )
    operators = list(_outermost_operators(trace.activities))
    return tuple(
        Kernel(
            name=operator.name.removeprefix("aten::"),
            start_us=round(operator.start_us - operators[0].start_us, 3),
            duration_us=round(operator.end_us - operator.start_us, 3),
            **labels(operator.start_us, operator.thread),
        )
        for operator in operators
    )


def _ranges(activities: Sequence[HostEvent]) -> Iterator[_Range]:
    for activity in activities:
        for prefix, phase in _REPLAY_RANGES.items():
            if activity.name.startswith(prefix):
                yield _Range(activity.start_us, activity.end_us, activity.name.removeprefix(prefix), phase)
        for prefix, (layer, phase) in _OTHER_RANGES.items():
            if activity.name.startswith(prefix):
                yield _Range(activity.start_us, activity.end_us, layer, phase)


def _without_closures(ranges: list[_Range]) -> list[_Range]:
    """Start each update after any backward pass inside it. Lightning runs its whole step in the optimizer's closure."""
    backward_ends_us = [item.end_us for item in ranges if item.phase == "backward"]

    def trimmed(update: _Range) -> _Range:
        inside = (end_us for end_us in backward_ends_us if update.start_us < end_us < update.end_us)
        return replace(update, start_us=max(inside, default=update.start_us))

    return sorted(
        (trimmed(item) if item.phase == "update" else item for item in ranges), key=lambda item: item.start_us
    )


def _outermost_operators(activities: Sequence[HostEvent]) -> Iterator[HostEvent]:
    busy_until_us: dict[str, float] = {}
    for activity in activities:
        if activity.name.startswith("aten::") and activity.start_us >= busy_until_us.get(
            activity.thread, -float("inf")
        ):
            busy_until_us[activity.thread] = activity.end_us
            yield activity
