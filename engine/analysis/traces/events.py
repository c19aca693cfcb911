"""The contents of a PyTorch profiler trace: the GPU's kernels, copies and memsets, and what the host did meanwhile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...errors import InputError
from ...runs.run import Kernel
from ..kernel_names import is_communication_kernel

EventKind = Literal["kernel", "memcpy", "memset"]

# The usual upper limit on the time from a launch, or from the end of a dependency, to a kernel's start.
LAUNCH_LATENCY_US = 20.0
# The name of the window that holds the work from before the first recorded step.
BEFORE_FIRST_STEP = "before"


@dataclass(frozen=True, slots=True)
class HostEvent:
    """An operator, an annotation, or a CUDA API call."""

    name: str
    start_us: float
    end_us: float
    thread: str
    rank: str = ""  # Set only in a file that merges the traces of several ranks.
    operator: str | None = None  # For a CUDA API call, the operator that made it.


@dataclass(frozen=True, slots=True)
class DeviceEvent:
    """A kernel, copy or memset that ran on a GPU."""

    name: str
    kind: EventKind
    start_us: float
    duration_us: float
    stream: str
    correlation: int | None = None  # Shared with the launching call, so all of a CUDA graph's events have the same.
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    gpu: str = "0"
    step: str | None = None  # The ProfilerStep that launched it.
    launch: HostEvent | None = None
    carried_over: bool = False  # This is the remainder of an event that started in an earlier step's window.

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us

    @property
    def in_graph(self) -> bool:
        return self.launch is not None and "GraphLaunch" in self.launch.name

    @property
    def operator(self) -> str | None:
        if self.in_graph:
            return "a CUDA graph"
        return self.launch.operator if self.launch else None

    @property
    def is_communication(self) -> bool:
        """Whether this is a collective's kernel or a copy from one GPU to another."""
        return is_communication_kernel(self.name)

    @property
    def is_compute(self) -> bool:
        return self.kind == "kernel" and not self.is_communication

    def as_kernel(self, zero_us: float, **labels: Any) -> Kernel:
        """Return this event as a Run stores it, timed from `zero_us`."""
        return Kernel(
            name=self.name,
            start_us=round(self.start_us - zero_us, 3),
            duration_us=self.duration_us,
            grid=self.grid,
            block=self.block,
            registers=self.registers,
            shared_bytes=self.shared_bytes,
            **labels,
        )


@dataclass(frozen=True, slots=True)
class TimeWindow:
    start_us: float
    end_us: float

    @property
    def duration_us(self) -> float:
        return round(self.end_us - self.start_us, 3)


@dataclass(frozen=True)
class GpuProperties:
    name: str | None = None
    sm_count: int | None = None


@dataclass(frozen=True)
class Trace:
    """A whole trace, or one step of it.

    Every list is sorted by start. Times count from the whole trace's first GPU event, so the host's may be negative.
    """

    events: list[DeviceEvent]
    window: TimeWindow  # The time that is analysed, including any in which the GPU had not started or had finished.
    gpus: Mapping[str, GpuProperties]  # Every GPU that has an event anywhere in the whole trace.
    step_windows: Mapping[str, TimeWindow] = field(default_factory=dict)  # They tile the whole trace's window.
    activities: Sequence[HostEvent] = ()  # Operators and annotations.
    blocking_calls: Sequence[HostEvent] = ()  # The calls in which the host waited for a GPU.
    notes: tuple[str, ...] = ()
    cuda_was_profiled: bool = True
    step: str | None = None  # For one step: its name,
    whole: "Trace | None" = None  # and the trace that it was cut from.

    @property
    def steps(self) -> list[str]:
        return list(self.step_windows)

    def launched_by_other_step(self, event: DeviceEvent) -> bool:
        """Return whether `event` ran in this step's window although this step did not launch it."""
        return self.step is not None and (event.step or BEFORE_FIRST_STEP) != self.step

    def only_step(self, step: str) -> "Trace":
        """Return everything that ran in one step's window, whichever step launched it, clipped to that window."""
        if step not in self.step_windows:
            raise InputError(f"The trace has no step {step}. Its steps: {', '.join(self.steps) or 'none'}.")
        window = self.step_windows[step]
        is_last = step == self.steps[-1]  # An event of no duration may lie exactly at the end of the trace.
        events = []
        for event in self.events:
            if event.start_us >= window.end_us and not is_last:
                break
            end_us = round(event.end_us, 3)
            carried_over = event.start_us < window.start_us
            if carried_over and end_us <= window.start_us:
                continue
            start_us = max(event.start_us, window.start_us)
            duration_us = round(min(end_us, window.end_us) - start_us, 3)
            events.append(replace(event, start_us=start_us, duration_us=duration_us, carried_over=carried_over))
        return replace(self, events=events, window=window, step=step, whole=self)

    def events_by_gpu(self) -> dict[str, list[DeviceEvent]]:
        """Return each GPU's events, with the GPUs in numerical order. A GPU that ran nothing has an empty list."""
        groups: dict[str, list[DeviceEvent]] = {gpu: [] for gpu in sorted(self.gpus, key=lambda gpu: (len(gpu), gpu))}
        for event in self.events:
            groups[event.gpu].append(event)
        return groups
