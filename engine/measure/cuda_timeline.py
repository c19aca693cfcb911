"""Measures a GPU timeline: profiles some steps, keeps a typical one, and matches its kernels to operations.

A marker is a spin kernel, launched only so that the trace can be split where it appears.
"""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from ..analysis.matching import match_events
from ..analysis.traces.events import DeviceEvent
from ..analysis.traces.reader import read_trace
from ..device.torch_private import SPIN_KERNEL, spin
from ..errors import UnavailableError, first_line
from ..planning.plan import Plan
from ..runs.run import BATCH, Kernel
from ..runtime.cuda_graph import CudaGraphExecutor
from ..tape.tape import Tape
from .timing import Work

_TRACED_STEPS = 6
_CYCLES_PER_MS = 2_000_000  # A rough figure is enough, as it only sets how long the GPU is held back.


def kernels_by_operation(tape: Tape, plan: Plan) -> list[list[DeviceEvent]]:
    """Return the kernels that each operation launches, found with a marker before each. `plan` must not overlap any."""
    with CudaGraphExecutor(tape, plan, lambda _: spin(1)) as executor:
        executor.step()
        groups = cut_at_markers(trace_events(executor.step, tape.device))
    if len(groups) != len(tape.operations):
        raise UnavailableError(f"the profiler saw {len(groups)} of {len(tape.operations)} operations")
    by_operation = {launch.operation: group for launch, group in zip(plan.launches, groups, strict=True)}
    return [by_operation[index] for index in range(len(groups))]


def trace_step(
    step: Callable[[], object], hold_ms: float, device: torch.device, reset: Work | None = None
) -> list[DeviceEvent]:
    """Return the events of a step of median length. The first profiled step is left out, because it is slower.

    Under the profiler, a large graph takes longer to launch than to run, which would leave false gaps in the timeline.
    So the marker before each step holds the GPU back for `hold_ms`, while the host queues the step. `reset` runs before
    each step, and its events are left out.
    """

    def run_steps() -> None:
        for _ in range(_TRACED_STEPS):
            if reset:
                spin(1)
                reset()
                torch.cuda.synchronize(device)
            spin(1 + int(hold_ms * _CYCLES_PER_MS))
            step()

    groups = cut_at_markers(trace_events(run_steps, device))
    if reset:
        groups = groups[1::2]  # Resets and steps alternate.
    later_steps = [events for events in groups if events][1:]
    if not later_steps:
        raise UnavailableError("the profiler recorded no GPU kernel")
    later_steps.sort(key=lambda events: max(event.end_us for event in events) - events[0].start_us)
    return later_steps[len(later_steps) // 2]


def label_events(
    events: list[DeviceEvent], expected: list[list[DeviceEvent]], tape: Tape, plan: Plan, inputs: int
) -> tuple[Kernel, ...]:
    """Return one step's events as Kernels, each labelled with its operation's layer, phase and lane.

    `expected` comes from `kernels_by_operation`. `inputs` is the number of events that copy the batch.
    """
    setup_count = _count_events_before_graph(events, inputs)
    lane_of = {launch.operation: launch.lane for launch in plan.launches}
    step_start_us = events[0].start_us
    kernels = [event.as_kernel(step_start_us, layer=BATCH, phase="input", lane=0) for event in events[:setup_count]]
    for event, match in zip(events[setup_count:], match_events(events[setup_count:], expected, plan), strict=True):
        if match is None:
            kernels.append(event.as_kernel(step_start_us))
            continue
        origin = tape.operations[match.operation].origin
        kernels.append(
            event.as_kernel(
                step_start_us,
                layer=origin.layer,
                phase=origin.phase,
                fragment=origin.fragment,
                lane=lane_of[match.operation],
                operation=match.operation,
                alone_us=expected[match.operation][match.kernel].duration_us,
            )
        )
    return tuple(kernels)


def _count_events_before_graph(events: list[DeviceEvent], inputs: int) -> int:
    """Return how many events copy the batch or, for a graph that draws random numbers, set its generator's offset."""
    # A graph's kernels share the correlation id of its launch. If the trace does not show that, assume only copies.
    in_graph = sum(event.correlation == events[-1].correlation for event in events)
    return len(events) - in_graph if in_graph > len(events) / 2 else inputs


def trace_events(work: Callable[[], None], device: torch.device) -> list[DeviceEvent]:
    """Run `work` under PyTorch's profiler, and return the GPU's events."""
    if ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        raise UnavailableError("this build of PyTorch cannot profile CUDA kernels")
    torch.cuda.synchronize(device)
    with tempfile.TemporaryDirectory(prefix="lanework-") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*clears events at the end of each cycle")
        path = Path(folder, "trace.json")
        try:
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                work()
                torch.cuda.synchronize(device)
            profiler.export_chrome_trace(str(path))
            content = path.read_bytes()
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, OSError) as error:
            raise UnavailableError(f"the profiler failed: {first_line(error)}") from error
    events = read_trace(content, "The profiler's trace").events
    if not events:
        raise UnavailableError("the profiler recorded no GPU kernel; CUPTI may be missing or in use")
    return events


def cut_at_markers(events: list[DeviceEvent]) -> list[list[DeviceEvent]]:
    """Return the events that follow each marker. Those before the first marker are dropped."""
    groups: list[list[DeviceEvent]] = []
    for event in events:
        if SPIN_KERNEL in event.name:
            groups.append([])
        elif groups:
            groups[-1].append(event)
    return groups
