"""Eager's GPU timeline for a step that has no tape. A second trace, with markers, gives each kernel its layer."""

from difflib import SequenceMatcher
from typing import Any

from ..analysis.traces.events import DeviceEvent
from ..capture.origins import OriginTracker
from ..device.torch_private import Operator, TorchDispatchMode, spin
from ..runs.run import Kernel
from ..runtime.step import Step
from ..tape.tape import Origin
from .cuda_timeline import cut_at_markers, trace_events, trace_step


def eager_gpu_timeline(step: Step) -> tuple[Kernel, ...]:
    """Trace the step. Every trace starts from the same state, since the kernels may depend on values."""
    step.load(next(step.batches()))
    start = step.snapshot()
    tracker = OriginTracker(step.model)
    markers = _MarkerLauncher(tracker)

    def run_with_markers() -> None:
        with tracker.following(), markers:
            step.run()

    groups = cut_at_markers(trace_events(run_with_markers, step.device))
    attributed = []
    if len(groups) == len(markers.origins):  # Otherwise the profiler lost events, and no attribution can be trusted.
        attributed = [
            (event.name, origin) for group, origin in zip(groups, markers.origins, strict=True) for event in group
        ]
    return _label(trace_step(step.run, 0.0, step.device, start.restore), attributed)


def _label(events: list[DeviceEvent], attributed: list[tuple[str, Origin]]) -> tuple[Kernel, ...]:
    """Return the events as kernels, each with the origin of the attributed kernel that it lines up with."""
    matcher = SequenceMatcher(None, [event.name for event in events], [name for name, _ in attributed], autojunk=False)
    labels = {}
    for block in matcher.get_matching_blocks():
        for offset in range(block.size):
            _, origin = attributed[block.b + offset]
            labels[block.a + offset] = {"layer": origin.layer, "phase": origin.phase, "fragment": origin.fragment}
    zero_us = events[0].start_us
    return tuple(event.as_kernel(zero_us, lane=0, **labels.get(index, {})) for index, event in enumerate(events))


class _MarkerLauncher(TorchDispatchMode):
    """Launches a marker kernel before each operator, and notes the operator's origin."""

    def __init__(self, tracker: OriginTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.origins: list[Origin] = []

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.origins.append(self._tracker.current())
            spin(1)
        return func(*args, **(kwargs or {}))
