"""The Run: everything that one experiment measured. A value that was not measured is None, never 0.

The fields' names are the saved file's keys, so renaming one would stop earlier files from opening.
"""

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
Bound = Literal["compute", "memory", "latency"]  # What limits an operation's speed.
Shape = tuple[int, ...]

# Layer names for work that belongs to no submodule.
TOP_LEVEL = "(top level)"
LOSS = "(loss)"
OPTIMIZER = "(optimizer)"
BATCH = "(batch)"
MERGE = "(merge)"
ALL_REDUCE = "(all-reduce)"

# The names of the baselines in `Run.peers`.
PLAIN_GRAPH = "plain graph"
ONE_THREAD = "one thread"
REDUCE_OVERHEAD = "torch.compile, reduce-overhead"
COMPILED_IN_GRAPH = "torch.compile in one graph"


class Record(BaseModel):
    """The base of everything in a Run: immutable, and without NaN or infinity, which strict JSON lacks."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Device(Record):
    """The GPU or CPU that a run used."""

    type: Literal["cuda", "cpu"]
    name: str
    cores: int | None = None
    memory_mib: float | None = None
    compute_capability: tuple[int, int] | None = None  # NVIDIA GPUs only.
    sm_count: int | None = None
    threads_per_sm: int | None = None
    registers_per_sm: int | None = None
    shared_bytes_per_sm: int | None = None


class Peaks(Record):
    """The device's measured peak rates, in the run's precision."""

    convolution_flops_per_us: PositiveFloat
    product_flops_per_us: PositiveFloat  # Matrix multiplication.
    bytes_per_us: PositiveFloat


class Layer(Record):
    """One submodule of the network."""

    name: str
    kind: str
    parameters: int
    output_shape: Shape | None = None


class WorkloadFacts(Record):
    """A description of the network and the data that were trained."""

    parameters: int
    input_shapes: tuple[Shape, ...]
    data: str
    synthetic: bool
    held_out_samples: int
    reading: str | None = None  # How the data was read: its classes, splits and value range.
    layers: tuple[Layer, ...] = ()


class Kernel(Record):
    """One measured kernel, memcpy or memset, or on a CPU one operation.

    A kernel that could not be matched to an operation has no lane.
    """

    name: str
    start_us: float
    duration_us: NonNegativeFloat
    layer: str | None = None
    phase: Phase | None = None
    lane: NonNegativeInt | None = None
    operation: NonNegativeInt | None = None
    fragment: int | None = None
    alone_us: NonNegativeFloat | None = None  # Its duration when nothing runs beside it.
    grid: Shape | None = None
    block: Shape | None = None
    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


class OperationNode(Record):
    """One node of the operation graph. `after` holds the indices of the nodes that it depends on."""

    name: str
    layer: str
    phase: Phase
    cost_us: NonNegativeFloat
    fragment: int | None = None
    site: int | None = None  # The position of its layer's call in the forward pass.
    after: tuple[NonNegativeInt, ...] = ()
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    part: int | None = None  # Which piece it is, if its layer or the merge was split.
    flops: NonNegativeInt | None = None
    bytes_moved: NonNegativeInt | None = None
    bound: Bound | None = None
    # The next three are set only in a predicted Run. In a measured one, they follow from the timeline's kernels.
    fill: NonNegativeFloat | None = None  # The share of the GPU that it fills when it runs alone.
    active_sms: NonNegativeFloat | None = None  # The share of the SMs that then hold at least one of its blocks.
    kernels: NonNegativeFloat | None = None  # The expected number of its kernels.


class PlannedLaunch(Record):
    """An operation, the lane that runs it, and the operations that it waits for."""

    operation: NonNegativeInt
    lane: NonNegativeInt
    waits: tuple[NonNegativeInt, ...] = ()


class Deviation(Record):
    """How far one tensor is from eager PyTorch's, relative to its norm. `error` is None if it is not finite."""

    kind: Literal["loss", "result", "gradient", "parameter", "update", "optimizer state", "buffer", "random state"]
    name: str
    error: float | None
    allowed: float


class Check(Record):
    """The result of comparing a schedule's numbers with a reference."""

    passed: bool
    message: str = ""
    reference: str = "eager PyTorch"
    bit_identical: bool = False
    tensors: int = 0
    # The next two are set when the schedule's kernels differ from eager's.
    gradient_error: float | None = None  # How far the whole gradient is from eager's.
    rounding_error: float | None = None  # How far one rounding error in each weight moves eager's own gradient.
    worst: tuple[Deviation, ...] = ()


class NvmlSample(Record):
    """NVML's readings at one moment."""

    time_s: float
    utilization_percent: float | None = None
    sm_activity_percent: float | None = None
    sm_occupancy_percent: float | None = None
    power_w: float | None = None
    memory_mib: float | None = None


class Nvml(Record):
    """NVML's readings during steady replay. `unavailable` gives the reason for each metric that is None."""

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


class CheckedTiming(Timing):
    """The timing of a step whose numbers were compared with a reference. A predicted step has none to compare."""

    check: Check | None

    @property
    def failed_check(self) -> bool:
        return self.check is not None and not self.check.passed


class BaselineTiming(Timing):
    """A baseline: another way to run the step, timed only for comparison."""

    name: str
    # The next two are set only for ONE_THREAD.
    layers_us: dict[str, NonNegativeFloat] = {}  # Each layer's time.
    cores_worth: PositiveFloat | None = None  # The arithmetic throughput of all cores, as a multiple of one thread's.


class TimedEngine(Record):
    """A cuDNN engine (an algorithm for a convolution), and its measured time when it runs alone."""

    name: str
    alone_us: NonNegativeFloat
    workspace_bytes: NonNegativeInt


class AlgorithmChoice(Record):
    """The cuDNN engine that was chosen for one convolution."""

    operation: NonNegativeInt
    chosen: TimedEngine
    fastest_alone: TimedEngine  # Regardless of how much workspace it needs.
    engines_timed: int


class PairTiming(Record):
    """The time of two concurrent convolutions, with the engines that are fastest alone and fastest together."""

    operations: tuple[NonNegativeInt, NonNegativeInt]
    fastest_alone_us: PositiveFloat
    fastest_together_us: PositiveFloat


class Algorithms(Record):
    """The cuDNN engines that a schedule chose, within a budget of workspace memory."""

    budget_mib: NonNegativeFloat
    workspace_mib: NonNegativeFloat  # The sum of each lane's largest workspace: the most in use at once.
    choices: tuple[AlgorithmChoice, ...] = ()
    pairs: tuple[PairTiming, ...] = ()


class Attempt(Record):
    """A schedule that `auto` tried. Its time is one short measurement, which leaves out copying the batch."""

    schedule: str
    lanes: PositiveInt | None = None  # The number requested.
    lanes_used: PositiveInt | None = None
    step_ms: PositiveFloat | None = None
    memory_mib: float | None = None
    ruled_out: str | None = None
    exceeded_memory: bool = False  # Whether that is why it was ruled out.


class Search(Record):
    """What `auto` tried, and what it chose."""

    chosen: str
    lanes: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = None
    budget_s: float
    took_s: float
    cached: bool = False  # The attempts were made by an earlier run.
    attempts: tuple[Attempt, ...] = ()
    memory_note: str | None = None  # Set if memory decided the choice.


class ScheduleResult(CheckedTiming):
    """Everything that was measured, or predicted, for one schedule."""

    schedule: str
    lanes: int = Field(default=1, ge=1, le=1024)
    fragments: PositiveInt = 1
    one_lane_step_ms: PositiveFloat | None = None
    load_ms: float | None = None
    data_wait_ms: float | None = None
    losses: tuple[float | None, ...] = ()
    accuracy: float | None = None
    held_out_loss: float | None = None
    same_maths: bool = True  # False if the schedule changes the result, and `maths_note` then says how.
    maths_note: str | None = None
    overlap_share: float | None = None
    timeline: tuple[Kernel, ...] | None = None
    timeline_note: str | None = None
    nvml: Nvml = Nvml()
    operations: tuple[OperationNode, ...] = ()
    plan: tuple[PlannedLaunch, ...] = ()
    urgent_lanes: tuple[int, ...] = ()  # Those with a high stream priority.
    processes: bool = False  # Its CPU lanes were processes, not threads.
    partition_sms: tuple[PositiveInt, PositiveInt] | None = None  # The SMs of lane 0, and of all other lanes.
    algorithms: Algorithms | None = None
    fused: bool = False
    fusion_note: str | None = None  # Why it ran unfused, although fusion was requested.
    search: Search | None = None

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """Keep the repr short, since the timeline and the graph can take megabytes."""
        yield from ((name, getattr(self, name)) for name in ("schedule", "step_ms", "speedup", "lanes"))
        if self.check:
            yield "check_passed", self.check.passed

    @property
    def spec(self) -> ScheduleSpec:
        return ScheduleSpec.parse(self.schedule)

    @property
    def effective_spec(self) -> ScheduleSpec:
        """The schedule that really ran: for `auto`, the one that it chose."""
        return ScheduleSpec.parse(self.search.chosen) if self.search else self.spec

    @model_validator(mode="after")
    def _check_indices(self) -> Self:
        """Refuse a file whose operation or lane numbers are out of range."""
        for position, node in enumerate(self.operations):
            if any(dependency >= position for dependency in node.after):
                raise ValueError("an operation depends on a later one")
        named = [index for launch in self.plan for index in (launch.operation, *launch.waits)]
        named += [kernel.operation for kernel in self.timeline or () if kernel.operation is not None]
        if self.algorithms:
            named += [choice.operation for choice in self.algorithms.choices]
            named += [index for pair in self.algorithms.pairs for index in pair.operations]
        if named and max(named) >= len(self.operations):
            raise ValueError(f"operation {max(named)} is named, but there are {len(self.operations)}")
        last_lane = max((launch.lane for launch in self.plan), default=0)
        if last_lane >= self.lanes:
            raise ValueError(f"lane {last_lane} is named, but there are {self.lanes}")
        return self


class SweepPoint(CheckedTiming):
    """The step time at one value of a sweep."""

    value: PositiveInt
    predicted_ms: PositiveFloat | None = None  # By the formulas of analysis/step_model.py, not by the simulator.
    serial_ms: PositiveFloat
    same_maths: bool = True


class Sweep(Record):
    """One schedule, measured at several values of one setting."""

    over: str
    schedule: str
    points: tuple[SweepPoint, ...] = Field(min_length=1)
    terms_us: dict[str, float] = {}  # The measured costs that went into the formulas.


class StepSplit(Record):
    """Where a profiled script's step goes. The parts add up to eager's `step_ms` if none is None."""

    data_ms: NonNegativeFloat | None  # Waiting for a DataLoader. Without one, fetching counts as Python.
    python_ms: NonNegativeFloat  # Code outside modules, backward passes and optimizers, such as logging.
    # The next two are None if serial was not timed, since only a replay tells them apart.
    launch_ms: NonNegativeFloat | None  # What a replay removes from the rest: dispatch, autograd and kernel launches.
    device_ms: NonNegativeFloat | None  # The kernels' own work, which is serial's time.


class QuotedLine(Record):
    """A line of a Python file, with the text that it had during the run."""

    path: str
    number: NonNegativeInt
    text: str


class LineToChange(Record):
    """A graph break in a profiled script."""

    cause: str  # A sentence on what the code does, and usually another on what to do instead.
    subject: str  # The layer that it is in, or "the step".
    lines: tuple[QuotedLine, ...] = ()  # The user's line, and then the library's if the cause is in a library.


class TrainEstimate(Record):
    """What `profile` predicts that `train` would give."""

    step_ms: PositiveFloat
    trial_steps: NonNegativeInt  # The steps that it really took with replays. If none, the time is from a formula.
    setup_s: NonNegativeFloat | None = None  # That of the trial.
    has_replays: bool = True  # If not, `step_ms` is the script's own.


class ScriptFacts(Record):
    """What `profile` learnt about a script, beyond the schedules' times."""

    arguments: tuple[str, ...] = ()
    split: StepSplit
    lines_to_change: tuple[LineToChange, ...] = ()
    findings: tuple[str, ...] = ()  # Sentences on what a step is, and on what varies between steps.
    output: str = ""  # The end of what the script printed, on standard output and standard error.
    train: TrainEstimate | None = None


class ReplayedPart(Record):
    """A module or an optimizer of a script that `train` ran."""

    name: str
    calls: NonNegativeInt  # A module's forward passes that needed gradients, or an optimizer's steps.
    replays: NonNegativeInt
    schedule: str | None = None
    eager_reasons: dict[str, NonNegativeInt] = {}  # How many calls ran eagerly "because" of each.


class TrainingFacts(Record):
    """What `train` did. The Run's results are the script's steps before the replays (eager), and with them."""

    arguments: tuple[str, ...] = ()
    steps: NonNegativeInt
    passes: NonNegativeInt  # Forward passes that needed gradients.
    replayed_passes: NonNegativeInt
    setup_s: NonNegativeFloat
    modules: tuple[ReplayedPart, ...] = ()
    optimizers: tuple[ReplayedPart, ...] = ()
    lines_to_change: tuple[LineToChange, ...] = ()
    findings: tuple[str, ...] = ()


class ErrorRange(Record):
    """Absolute relative errors: 0.1 is 10%."""

    median: float
    worst: float


class PredictionFacts(Record):
    """How far to trust a predicted Run. The errors were measured on networks that the cost model was not fitted on."""

    speedup_error: ErrorRange
    step_time_error: ErrorRange
    peak_memory_error: ErrorRange
    held_out_networks: NonNegativeInt
    unfamiliar_share: NonNegativeFloat  # Of serial's time, in operations that the cost model cannot predict well.
    unfamiliar_operations: tuple[str, ...] = ()  # Their names, the costliest first.


class RunHeader(Record):
    """The part of a Run that a list of runs shows. It comes first in the file, so the rest need not be read."""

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
    predicted: PredictionFacts | None = None  # If set, nothing was measured: every figure is predicted for `device`.


class Run(RunHeader):
    """Everything that one experiment measured. Every page and report works from this alone."""

    workload: WorkloadFacts
    results: tuple[ScheduleResult, ...]
    peers: tuple[BaselineTiming, ...] = ()
    sweeps: tuple[Sweep, ...] = ()
    peaks: Peaks | None = None
    ranks: PositiveInt | None = None  # None outside torch.distributed.
    wrapped: bool = False  # The step is a user's own function, and `accelerate` saved the Run.
    profiled: bool = False  # The step is a profiled script's, so eager's time includes the wait for data.
    script: ScriptFacts | None = None  # Only in a profiled Run, and not in one that an earlier release saved.
    training: TrainingFacts | None = None  # Only in a Run that `train` saved, which has no serial.
    disturbed: bool = False  # Other programs used CPU cores that the timing needed.
    network_text: str | None = None  # The Caffe or Python text in the workbench's editor, if the run started there.
    warning_notes: tuple[str, ...] = ()  # Those of `notes` that are reasons to distrust the figures.
    loss_notes: tuple[str, ...] = ()  # Those of `notes` that explain why loss curves differ.

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """Keep the repr short, since a notebook prints a cell's last value."""
        yield from {"network": self.network, "device": self.device.name, "status": self.status}.items()
        yield "step_ms", {result.schedule: float(f"{result.step_ms:.3g}") for result in self.results}

    def result(self, schedule: str) -> ScheduleResult | None:
        """Return a schedule's result, or None if it did not run."""
        return next((result for result in self.results if result.schedule == schedule), None)

    def peer(self, name: str) -> BaselineTiming | None:
        """Return the baseline of that name, or None if it was not timed."""
        return next((peer for peer in self.peers if peer.name == name), None)

    @property
    def is_script(self) -> bool:
        """Whether `profile` or `train` saved it, so that eager is a script's own step."""
        return self.profiled or self.training is not None

    @property
    def baseline(self) -> ScheduleResult | None:
        """The result of `serial`, which every speedup is relative to."""
        return self.result(BASELINE)
