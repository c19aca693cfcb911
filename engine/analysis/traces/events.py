"""The GPU's kernels, copies and fills in a PyTorch profiler trace."""

from dataclasses import dataclass
from typing import Any, Literal

from ...runs.run import Kernel

Kind = Literal["kernel", "memcpy", "memset"]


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
