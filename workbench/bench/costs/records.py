"""What one case measured, and the file that holds it."""

import lzma
from collections.abc import Iterator
from pathlib import Path

from lanework.engine.prediction.signatures import OperationSignature
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run import Record

from .cases import CostCase

SUFFIX = ".json.xz"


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
    """One schedule's measurements, and all that the planner and the simulator need to repeat it."""

    schedule: str
    value_guards: int  # The host waits for each of these before it launches a step.
    blocks_ms: tuple[float, ...]  # The step time in each timed block.
    peak_memory_mib: float
    resting_memory_mib: float  # Reserved before the CUDA graph was captured.
    # The next five have an entry for each operation.
    signatures: tuple[int, ...]
    costs_us: tuple[float, ...]
    after: tuple[tuple[int, ...], ...]  # How many places earlier each of its dependencies is.
    sites: tuple[int | None, ...]
    fragments: tuple[int | None, ...]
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

    def save(self, folder: Path) -> None:
        write_atomically(folder / (self.case.name + SUFFIX), lzma.compress(self.model_dump_json().encode(), preset=4))


def read_records(folder: Path, pattern: str = "*") -> Iterator[CaseRecord]:
    for path in sorted(folder.glob(pattern + SUFFIX)):
        yield CaseRecord.model_validate_json(lzma.decompress(path.read_bytes()))
