"""What a job and its worker say to each other: one Request in, then a Report a line out, all as JSON."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from lanework.engine.runs.outline import Outline
from lanework.engine.runs.run import NvmlSample
from lanework.engine.spec.settings import Settings


class Order(BaseModel, frozen=True):
    settings: Settings
    path: Path
    fallback: Path | None = None  # Where the Run goes if `path` cannot be written.
    script_arguments: tuple[str, ...] | None = None  # If given, the network is a training script to profile.


class Limits(BaseModel, frozen=True):
    seconds: float  # Counted from when the job gets the device.
    memory_mib: float  # Of the host's memory.


class Request(BaseModel, frozen=True):
    orders: tuple[Order, ...]
    lock: Path
    limits: Limits | None = None
    rank: int | None = None  # Under torchrun. Only rank 0 saves.
    outline_only: bool = False  # Record one step on the CPU, and train nothing.


class Status(BaseModel, frozen=True, extra="forbid"):
    state: Literal["running", "complete", "failed", "cancelled"] = "running"
    done: float = 0.0
    message: str = "starting"
    exit_status: int = 0
    line: int | None = None  # Of the network's Python file, if a failure came through it.


class Loss(BaseModel, frozen=True):
    schedule: str
    loss: float


class Reading(BaseModel, frozen=True):
    schedule: str
    sample: NvmlSample


Report = Status | Loss | Reading | Outline
parse_report = TypeAdapter[Report](Report).validate_json
