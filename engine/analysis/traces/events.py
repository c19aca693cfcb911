"""What a PyTorch profiler trace holds: the GPU's kernels, copies and fills, and what the host did meanwhile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...errors import InputError
from ...runs.run import Kernel

Kind = Literal["kernel", "memcpy", "memset"]


@dataclass(frozen=True, slots=True)
class HostEvent:
    """An operator, an annotation, or a call into CUDA."""

    name: str
    start_us: float
    end_us: float
    thread: str
    rank: str = ""  # Only in a file that merges several ranks' traces.
    operator: str | None = None  # For a call into CUDA: the operator that made it.


@dataclass(frozen=True, slots=True)
class DeviceEvent:
    name: str
    kind: Kind
    start_us: float
    duration_us: float
    stream: str
    correlation: int | None = None  # Shared with the call that launched it: one for a whole graph.
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    gpu: str = "0"
    step: str | None = None
    launch: HostEvent | None = None

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us

    @property
    def in_graph(self) -> bool:
        return self.launch is not None and "GraphLaunch" in self.launch.name

    @property
    def operator(self) -> str | None:
        return "a CUDA graph" if self.in_graph else self.launch.operator if self.launch else None

    def as_kernel(self, zero_us: float, **labels: Any) -> Kernel:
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


@dataclass(frozen=True)
class Card:
    name: str
    sm_count: int | None = None


@dataclass(frozen=True)
class Trace:
    """Every list is in order of start, and every time counts from the whole trace's first GPU event."""

    events: list[DeviceEvent]
    cards: Mapping[str, Card] = field(default_factory=dict)
    activities: Sequence[HostEvent] = ()  # Operators and annotations.
    waits: Sequence[HostEvent] = ()  # The calls in which the host waited for a GPU.
    notes: tuple[str, ...] = ()
    step: str | None = None  # Set if it is one step's window.

    @property
    def steps(self) -> list[str]:
        return list(dict.fromkeys(event.step for event in self.events if event.step is not None))

    def is_own(self, event: DeviceEvent) -> bool:
        return self.step is None or event.step == self.step

    def only_step(self, step: str) -> "Trace":
        """The window from the first to the last thing that the step launched.

        Other steps' work in that window stays, cut to fit: left out, it would count as idle time.
        """
        if not (own := [event for event in self.events if event.step == step]):
            raise InputError(
                f"The trace has no step {step} with GPU work. Its steps: {', '.join(self.steps) or 'none'}."
            )
        start_us, end_us = own[0].start_us, max(event.end_us for event in own)

        def cut(event: DeviceEvent) -> DeviceEvent:
            if event.step == step:
                return event
            begins_us = max(event.start_us, start_us)
            return replace(event, start_us=begins_us, duration_us=round(min(event.end_us, end_us) - begins_us, 3))

        inside = (e for e in self.events if e.step == step or (e.start_us < end_us and e.end_us > start_us + 1e-4))
        return replace(self, events=list(map(cut, inside)), step=step)
