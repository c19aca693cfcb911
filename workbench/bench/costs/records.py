"""What one case measured, and the file that holds it."""

import lzma
from collections.abc import Iterator
from pathlib import Path

from lanework.engine.prediction.signatures import OperationSignature
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run import Record

from .cases import CostCase

SUFFIX = ".json.xz"

_MAX_UNEXPLAINED_SHARE = 0.05
_MAX_HOST_US = 10.0  # For copying the batch and launching the graph.
_MAX_VALUE_GUARD_US = 100.0


class TracedOperation(Record):
    """The kernels of one signature. Times are medians over the operations that share it."""

    signature: int  # An index into the case's signatures.
    repeats: int
    names: tuple[str, ...]  # The start of each distinct kernel name.
    kernels: int
    time_us: float
    fill: float
    active_sms: float  # The share of the SMs that have at least one block.
    workspace_bytes: int


class TimedSchedule(Record):
    """One schedule's measurements, and the plan that the simulator needs to repeat it."""

    schedule: str
    value_guards: int  # The host waits for each of these before it launches a step.
    blocks_ms: tuple[float, ...]  # The step time in each timed block.
    peak_memory_mib: float
    resting_memory_mib: float  # Reserved before the CUDA graph was captured.
    # The next two have an entry for each operation.
    signatures: tuple[int, ...]
    costs_us: tuple[float, ...]
    # The next three have an entry for each launch.
    order: tuple[int, ...]
    lanes: tuple[int, ...]
    waits: tuple[tuple[int, ...], ...]

    @property
    def step_ms(self) -> float:
        return min(self.blocks_ms)


class CaseRecord(Record):
    case: CostCase
    device: str
    versions: dict[str, str]
    took_s: float
    error: str | None = None  # What was measured before the error is kept.
    input_bytes: tuple[int, ...] = ()
    signatures: tuple[OperationSignature, ...] = ()
    traced: tuple[TracedOperation, ...] = ()
    schedules: tuple[TimedSchedule, ...] = ()

    @property
    def was_disturbed(self) -> bool:
        """Whether serial's step took longer than its own operations explain, as it does on a busy GPU or host."""
        if not self.schedules:
            return False
        serial = self.schedules[0]
        explained_us = sum(serial.costs_us) + _MAX_HOST_US + serial.value_guards * _MAX_VALUE_GUARD_US
        return serial.step_ms * 1e3 > explained_us * (1 + _MAX_UNEXPLAINED_SHARE)

    def save(self, folder: Path) -> None:
        write_atomically(folder / (self.case.name + SUFFIX), lzma.compress(self.model_dump_json().encode(), preset=4))


def read_records(folder: Path, pattern: str = "*") -> Iterator[CaseRecord]:
    for path in sorted(folder.glob(pattern + SUFFIX)):
        yield CaseRecord.model_validate_json(lzma.decompress(path.read_bytes()))
