"""The messages between a job and its worker: one JobRequest in, then one Report per line out, all as JSON."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from lanework.engine.runs.outline import Outline
from lanework.engine.runs.run import NvmlSample, Run
from lanework.engine.spec.settings import Settings


class RunRequest(BaseModel, frozen=True):
    """One experiment to run, and where to save its Run."""

    settings: Settings
    path: Path
    fallback: Path | None = None  # Where the Run goes if `path` cannot be written.
    script_arguments: tuple[str, ...] | None = None  # If given, the network is a training script to profile.
    predict: bool = False  # Predict the Run, and train nothing.


class Limits(BaseModel, frozen=True):
    """The time and memory that a worker may use."""

    seconds: float  # Counted from when the job gets the device.
    memory_mib: float  # Host memory.


class JobRequest(BaseModel, frozen=True):
    """Everything that a worker is asked to do."""

    orders: tuple[RunRequest, ...]
    device_lock: Path
    limits: Limits | None = None
    rank: int | None = None  # Under torchrun. Only rank 0 saves.
    outline_only: bool = False  # Record one step on the CPU, and train nothing.
    journal_folder: Path | None = None  # Where the originals of the files that a profiled script changes are kept.


class Status(BaseModel, frozen=True, extra="forbid"):
    """A job's progress, or how it ended."""

    state: Literal["running", "complete", "failed", "cancelled"] = "running"
    done: float = 0.0  # From 0 to 1.
    message: str = "starting"
    exit_status: int = 0
    line: int | None = None  # The line of the network's Python file that led to a failure, if one did.

    @classmethod
    def failure(cls, message: str) -> "Status":
        return cls(state="failed", message=message, exit_status=1)

    @classmethod
    def finished(cls, error: str | None) -> "Status":
        """Return the status of a job that reached its end, with or without an error."""
        return cls.failure(error) if error else cls(state="complete", done=1.0, message="done")


class PredictionRequest(BaseModel, frozen=True):
    """One prediction for the server's warm worker, and the file that gets its PredictionOutcome."""

    settings: Settings
    outcome_path: Path


class PredictionOutcome(BaseModel, frozen=True):
    """How a prediction ended, with its Run if it is complete."""

    status: Status
    run: Run | None = None


class LossReport(BaseModel, frozen=True):
    """The loss of one training step."""

    schedule: str
    loss: float


class NvmlReport(BaseModel, frozen=True):
    """One NVML sample, taken while a schedule runs."""

    schedule: str
    sample: NvmlSample


Report = Status | LossReport | NvmlReport | Outline
parse_report = TypeAdapter[Report](Report).validate_json
