"""A measured GPU timeline: trace some steps, keep a typical one, and match its kernels to operations."""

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
_CYCLES_PER_MS = 2_000_000  # Roughly; it only sets how long the GPU is held back.


def kernels_by_operation(tape: Tape, plan: Plan) -> list[list[DeviceEvent]]:
    """Trace a plan that overlaps nothing, with a marker kernel before each operation, and cut at the markers."""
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
    """One step's events. The first traced step is stretched, so this is the median of the later ones.

    Traced, a large graph takes longer to launch than to run, which would leave a false gap in it.
    So the marker before each step holds the GPU back for `hold_ms`, while the host queues the step.
    `reset` runs before each step, and its events are left out.
    """

    def steps() -> None:
        for _ in range(_TRACED_STEPS):
            if reset:
                spin(1)
                reset()
                torch.cuda.synchronize(device)
            spin(1 + int(hold_ms * _CYCLES_PER_MS))
            step()

    groups = cut_at_markers(trace_events(steps, device))
    later = [events for events in (groups[1::2] if reset else groups) if events][1:]
    if not later:
        raise UnavailableError("the profiler recorded no GPU kernel")
    later.sort(key=lambda events: max(event.end_us for event in events) - events[0].start_us)
    return later[len(later) // 2]


def label_events(
    events: list[DeviceEvent], expected: list[list[DeviceEvent]], tape: Tape, plan: Plan, inputs: int
) -> tuple[Kernel, ...]:
    """`inputs` events copy the batch. A graph that draws random numbers adds some to set their offset."""
    launch = events[-1].correlation
    in_graph = sum(event.correlation == launch for event in events) > len(events) / 2
    lead = sum(event.correlation != launch for event in events) if in_graph else inputs
    lane_of = {launch.operation: launch.lane for launch in plan.launches}
    zero_us = events[0].start_us
    kernels = [event.as_kernel(zero_us, layer=BATCH, phase="input", lane=0) for event in events[:lead]]
    for event, match in zip(events[lead:], match_events(events[lead:], expected, plan), strict=True):
        if match is None:
            kernels.append(event.as_kernel(zero_us))
            continue
        origin = tape.operations[match.operation].origin
        kernels.append(
            event.as_kernel(
                zero_us,
                layer=origin.layer,
                phase=origin.phase,
                fragment=origin.fragment,
                lane=lane_of[match.operation],
                operation=match.operation,
                alone_us=expected[match.operation][match.kernel].duration_us,
            )
        )
    return tuple(kernels)


def trace_events(work: Callable[[], None], device: torch.device) -> list[DeviceEvent]:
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
    groups: list[list[DeviceEvent]] = []
    for event in events:
        if SPIN_KERNEL in event.name:
            groups.append([])
        elif groups:
            groups[-1].append(event)
    return groups
