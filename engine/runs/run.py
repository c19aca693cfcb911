"""A Run: everything that one experiment measured. What was not measured is None, never 0."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ..spec.schedules import BASELINE, ScheduleSpec
from ..spec.settings import MAX_LANES, Settings

FORMAT = 1
Phase = Literal["input", "forward", "loss", "backward", "merge", "update"]
Bound = Literal["compute", "memory", "latency"]  # What keeps an operation from being faster.
Shape = tuple[int, ...]

# Stand-ins for a layer's name, where work belongs to no submodule.
TOP_LEVEL, LOSS, OPTIMIZER, BATCH = "(top level)", "(loss)", "(optimizer)", "(batch)"
MERGE, ALL_REDUCE = "(merge)", "(all-reduce)"

# Peers.
PLAIN_GRAPH, ONE_THREAD = "plain graph", "one thread"
REDUCE_OVERHEAD, COMPILED_IN_GRAPH = "torch.compile, reduce-overhead", "torch.compile in one graph"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Device(Record):
    type: Literal["cuda", "cpu"]
    name: str
    cores: int | None = None
    memory_mib: float | None = None
    compute_capability: tuple[int, int] | None = None  # NVIDIA's; AMD's cards have none.
    sm_count: int | None = None
    threads_per_sm: int | None = None
    registers_per_sm: int | None = None
    shared_bytes_per_sm: int | None = None


class Peaks(Record):
    """The device's measured best, in the run's precision."""

    convolution_flops_per_us: PositiveFloat
    product_flops_per_us: PositiveFloat
    bytes_per_us: PositiveFloat


class Layer(Record):
    name: str
    kind: str
    parameters: int
    output_shape: Shape | None = None


class WorkloadFacts(Record):
    parameters: int
    input_shapes: tuple[Shape, ...]
    data: str
    synthetic: bool
    held_out_samples: int
    reading: str | None = None  # What was read from the data, and how: classes, splits and values.
    layers: tuple[Layer, ...] = ()


class Kernel(Record):
    """One measured kernel, copy or fill; on a CPU, one operation. Unmatched ones have no lane."""

    name: str
    start_us: float
    duration_us: NonNegativeFloat
    layer: str | None = None
    phase: Phase | None = None
    lane: NonNegativeInt | None = None
    operation: NonNegativeInt | None = None
    fragment: int | None = None
    alone_us: NonNegativeFloat | None = None
    grid: Shape | None = None
    block: Shape | None = None
    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


class OperationNode(Record):
    """One node of the operation graph. `after` holds the positions of those it depends on."""

    name: str
    layer: str
    phase: Phase
    cost_us: NonNegativeFloat
    fragment: int | None = None
    site: int | None = None
    after: tuple[NonNegativeInt, ...] = ()
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    part: int | None = None
    flops: NonNegativeInt | None = None
    bytes_moved: NonNegativeInt | None = None
    bound: Bound | None = None


class PlannedLaunch(Record):
    operation: NonNegativeInt
    lane: NonNegativeInt
    waits: tuple[NonNegativeInt, ...] = ()


class Deviation(Record):
    """How far one tensor lies from eager PyTorch's, relative to its norm. None: not a finite number."""

    kind: Literal["loss", "result", "gradient", "parameter", "update", "optimizer state", "buffer", "random state"]
    name: str
    error: float | None
    allowed: float


class Check(Record):
    passed: bool
    message: str = ""
    reference: str = "eager PyTorch"
    bit_identical: bool = False
    tensors: int = 0
    gradient_error: float | None = None  # With other kernels than eager's: how far the whole gradient is from its,
    rounding_error: float | None = None  # and how far one rounding error in each weight moves eager's own.
    worst: tuple[Deviation, ...] = ()


class NvmlSample(Record):
    time_s: float
    utilization_percent: float | None = None
    sm_activity_percent: float | None = None
    sm_occupancy_percent: float | None = None
    power_w: float | None = None
    memory_mib: float | None = None


class Nvml(Record):
    """Readings during steady replay. `unavailable` gives the reason for each metric that is None."""

    utilization_percent: float | None = None
    sm_activity_percent: float | None = None
    sm_occupancy_percent: float | None = None
    power_w: float | None = None
    memory_mib: float | None = None
    energy_j_per_step: float | None = None
    other_processes: int | None = None
    samples: tuple[NvmlSample, ...] = ()
    unavailable: dict[str, str] = {}


class Timing(Record):
    """A step's time, and its speedup over serial in the same rounds."""

    step_ms: PositiveFloat
    speedup: PositiveFloat | None = None
    speedup_interval: tuple[float, float] | None = None
    rounds_ms: tuple[PositiveFloat, ...] = ()
    peak_memory_mib: float | None = None
    setup_s: float | None = None


class Peer(Timing):
    """Another way to run the step, timed for comparison only."""

    name: str
    # Only for ONE_THREAD: what each layer costs it, and how many times its arithmetic all the cores do together.
    layers_us: dict[str, NonNegativeFloat] = {}
    cores_worth: PositiveFloat | None = None


class Engine(Record):
    """One of cuDNN's ways to run a convolution, and its measured time alone."""

    name: str
    alone_us: NonNegativeFloat
    workspace_bytes: NonNegativeInt


class AlgorithmChoice(Record):
    operation: NonNegativeInt
    chosen: Engine
    fastest_alone: Engine  # Whatever its workspace.
    engines_timed: int


class PairTiming(Record):
    """Two convolutions side by side: with the engines that are fastest alone, and with those chosen for the pair."""

    operations: tuple[NonNegativeInt, NonNegativeInt]
    fastest_alone_us: PositiveFloat
    fastest_together_us: PositiveFloat


class Algorithms(Record):
    budget_mib: NonNegativeFloat
    workspace_mib: NonNegativeFloat  # Each lane's largest, added up: the most that can be in use at once.
    choices: tuple[AlgorithmChoice, ...] = ()
    pairs: tuple[PairTiming, ...] = ()


class Attempt(Record):
    """A schedule that auto tried. Its time is one short reading, without the copy of the batch."""

    schedule: str
    lanes: PositiveInt | None = None  # As asked for.
    lanes_used: PositiveInt | None = None
    step_ms: PositiveFloat | None = None
    memory_mib: float | None = None
    ruled_out: str | None = None


class Search(Record):
    chosen: str
    lanes: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = None
    budget_s: float
    took_s: float
    cached: bool = False  # These are an earlier run's attempts.
    attempts: tuple[Attempt, ...] = ()


class ScheduleResult(Timing):
    schedule: str
    lanes: int = Field(default=1, ge=1, le=1024)
    fragments: PositiveInt = 1
    one_lane_step_ms: PositiveFloat | None = None
    load_ms: float | None = None
    data_wait_ms: float | None = None
    losses: tuple[float | None, ...] = ()
    accuracy: float | None = None
    held_out_loss: float | None = None
    same_maths: bool = True
    maths_note: str | None = None
    check: Check
    overlap_share: float | None = None
    timeline: tuple[Kernel, ...] | None = None
    timeline_note: str | None = None
    nvml: Nvml = Nvml()
    operations: tuple[OperationNode, ...] = ()
    plan: tuple[PlannedLaunch, ...] = ()
    urgent_lanes: tuple[int, ...] = ()
    processes: bool = False  # Its CPU lanes were processes, not threads.
    partition_sms: tuple[PositiveInt, PositiveInt] | None = None  # For lane 0, and for the others.
    algorithms: Algorithms | None = None
    fused: bool = False
    fusion_note: str | None = None  # Why it ran unfused, though fusion was asked for.
    search: Search | None = None

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """Short, since its timeline and graph run to megabytes."""
        yield from ((name, getattr(self, name)) for name in ("schedule", "step_ms", "speedup", "lanes"))
        yield "check_passed", self.check.passed

    @property
    def spec(self) -> ScheduleSpec:
        return ScheduleSpec.parse(self.schedule)

    @property
    def spec_run(self) -> ScheduleSpec:
        """For auto, the schedule that it chose."""
        return ScheduleSpec.parse(self.search.chosen) if self.search else self.spec

    @model_validator(mode="after")
    def _references_hold(self) -> Self:
        if any(before >= at for at, node in enumerate(self.operations) for before in node.after):
            raise ValueError("an operation depends on a later one")
        named = [index for launch in self.plan for index in (launch.operation, *launch.waits)]
        named += [kernel.operation for kernel in self.timeline or () if kernel.operation is not None]
        if self.algorithms:
            named += [choice.operation for choice in self.algorithms.choices]
            named += [index for pair in self.algorithms.pairs for index in pair.operations]
        if named and max(named) >= len(self.operations):
            raise ValueError(f"operation {max(named)} is named, but there are {len(self.operations)}")
        if (lane := max((launch.lane for launch in self.plan), default=0)) >= self.lanes:
            raise ValueError(f"lane {lane} is named, but there are {self.lanes}")
        return self


class SweepPoint(Timing):
    value: PositiveInt
    predicted_ms: PositiveFloat | None = None
    serial_ms: PositiveFloat
    same_maths: bool = True
    check: Check


class Sweep(Record):
    """One schedule over the values of one setting."""

    over: str
    schedule: str
    points: tuple[SweepPoint, ...] = Field(min_length=1)
    terms_us: dict[str, float] = {}  # The measured costs that the prediction was made from.


class RunHeader(Record):
    """What a list of runs shows. It comes first in the file, so that a list need not read the rest."""

    format: int = FORMAT
    network: str
    title: str | None = None
    created: datetime
    status: Literal["complete", "incomplete", "failed", "cancelled"] = "complete"
    error: str | None = None
    notes: tuple[str, ...] = ()
    device: Device
    settings: Settings
    versions: dict[str, str]


class Run(RunHeader):
    workload: WorkloadFacts
    results: tuple[ScheduleResult, ...]
    peers: tuple[Peer, ...] = ()
    sweeps: tuple[Sweep, ...] = ()
    peaks: Peaks | None = None
    ranks: PositiveInt | None = None  # None outside torch.distributed.
    wrapped: bool = False  # It is of a user's own step function, which `accelerate` saved.
    profiled: bool = False  # That step is a script's, and its eager includes the wait for data.
    disturbed: bool = False  # Other programs took cores that the timing needed.

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """Short, since a notebook prints a cell's last value."""
        yield from {"network": self.network, "device": self.device.name, "status": self.status}.items()
        yield "step_ms", {result.schedule: float(f"{result.step_ms:.3g}") for result in self.results}

    def result(self, schedule: str) -> ScheduleResult | None:
        return next((result for result in self.results if result.schedule == schedule), None)

    def peer(self, name: str) -> Peer | None:
        return next((peer for peer in self.peers if peer.name == name), None)

    @property
    def baseline(self) -> ScheduleResult | None:
        return self.result(BASELINE)
