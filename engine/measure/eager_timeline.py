"""Eager's GPU timeline for a step that has no tape, with each kernel's layer taken from a second, marked trace."""

from difflib import SequenceMatcher
from typing import Any

from ..analysis.traces.events import DeviceEvent
from ..capture.origins import OriginTracker
from ..capture.step import Step
from ..device.torch_private import Operator, TorchDispatchMode, spin
from ..runs.run import Kernel
from ..tape.tape import Origin
from .cuda_timeline import cut_at_markers, trace_events, trace_step


def untaped_timeline(step: Step) -> tuple[Kernel, ...]:
    """Every step starts from the same state, so that one whose kernels depend on values launches the same ones."""
    step.load(next(step.batches()))
    start, tracker = step.snapshot(), OriginTracker(step.model)
    marker = _Marker(tracker)

    def marked() -> None:
        with tracker.following(), marker:
            step.run()

    groups = cut_at_markers(trace_events(marked, step.device))
    complete = len(groups) == len(marker.origins)  # Else the profiler lost some, and no name can be trusted.
    known = [(e.name, origin) for group, origin in zip(groups, marker.origins, strict=False) for e in group if complete]
    events = trace_step(step.run, 0.0, step.device, lambda: step.restore(start))
    return _labelled(events, known)


def _labelled(events: list[DeviceEvent], known: list[tuple[str, Origin]]) -> tuple[Kernel, ...]:
    matcher = SequenceMatcher(None, [event.name for event in events], [name for name, _ in known], autojunk=False)
    origins = {at + n: known[other + n][1] for at, other, size in matcher.get_matching_blocks() for n in range(size)}
    labels = {at: {"layer": o.layer, "phase": o.phase, "fragment": o.fragment} for at, o in origins.items()}
    return tuple(e.as_kernel(events[0].start_us, lane=0, **labels.get(at, {})) for at, e in enumerate(events))


class _Marker(TorchDispatchMode):
    def __init__(self, tracker: OriginTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.origins: list[Origin] = []

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.origins.append(self._tracker.current())
            spin(1)
        return func(*args, **(kwargs or {}))
