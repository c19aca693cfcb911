"""The GPU's kernels, copies and fills in a PyTorch profiler trace."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..results import Kernel

Kind = Literal["kernel", "memcpy", "memset"]
_KINDS: dict[str, Kind] = {"kernel": "kernel", "gpu_memcpy": "memcpy", "gpu_memset": "memset"}


@dataclass(frozen=True, slots=True)
class DeviceEvent:
    name: str
    kind: Kind
    start_us: float
    duration_us: float
    stream: int
    correlation: int | None = None  # Shared with the call that launched it: one for a whole graph.
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us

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


def device_events(trace_events: Iterable[dict[str, Any]]) -> list[DeviceEvent]:
    """In order of start."""
    events = []
    for event in trace_events:
        if kind := _KINDS.get(event.get("cat", "")):
            args = event.get("args", {})
            events.append(
                DeviceEvent(
                    name=event["name"],
                    kind=kind,
                    start_us=event["ts"],
                    duration_us=event["dur"],
                    stream=args.get("stream", 0),
                    correlation=args.get("correlation"),
                    grid=tuple(args["grid"]) if "grid" in args else None,
                    block=tuple(args["block"]) if "block" in args else None,
                    registers=args.get("registers per thread"),
                    shared_bytes=args.get("shared memory"),
                )
            )
    return sorted(events, key=lambda event: event.start_us)
