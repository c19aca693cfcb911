"""What to run. The command line, the page and the Run file all use this one description."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ..errors import InputError
from .hand_plan import HandPlan
from .schedules import BASELINE, BY_HAND, DEFAULT_SCHEDULES, ScheduleSpec, order_schedules

MAX_LANES, MAX_WORKERS, MAX_BATCH = 16, 64, 65_536
Precision = Literal["fp32", "bf16", "fp16"]
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
NETWORK_FORMS = "torchvision:NAME, timm:NAME, hf:NAME, hf:FOLDER, FILE.py:NAME or FILE.prototxt"
PRETRAINED = "pretrained"
OptimizerName = Literal["sgd", "adamw"]
_DEFAULT_LR = {"sgd": 0.01, "adamw": 0.001}
_PIECES = {"accumulate": "micro-batches", "fragments": "fragments", "workers": "shards, one a worker"}
_NOT_FLAGS = {"network", "plain_graph", "compiled_peers"}


class Settings(BaseModel):
    """One run's settings. A field's description is its help text everywhere."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    network: str = Field(description=f"A sample's name, {NETWORK_FORMS}.")
    schedules: tuple[str, ...] = Field(
        default=DEFAULT_SCHEDULES,
        description=f"The schedules to compare. {BASELINE} always runs: it is the 1.00× of every speedup.",
    )
    data: str | None = Field(
        default=None,
        description="digits (real handwriting), synthetic (random numbers), mnist, cifar10, cifar100, "
        "or the path of a folder of images by class, an IDX file or an .npz file. "
        "A text network takes a .txt file. "
        "Default: the Workload's own data, else digits, or Python's documentation as text.",
    )
    batch: int = Field(
        default=32,
        ge=1,
        le=MAX_BATCH,
        description="Samples in a step. Large batches leave less room to overlap.",
    )
    accumulate: int = Field(
        default=1,
        ge=1,
        le=64,
        description="Micro-batches that every schedule cuts the batch into, and adds up before one update.",
    )
    in_flight: int = Field(
        default=2,
        ge=1,
        le=64,
        description="Micro-batches that a parallel schedule may have under way at once. Each holds its activations.",
    )
    steps: int = Field(default=100, ge=1, le=1_000_000, description="Training steps under each schedule.")
    input_shape: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = Field(
        default=None,
        description="One sample's shape, such as 3,224,224, or a sequence length. Default: the network's own.",
    )
    lanes: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = Field(
        default=None,
        description="CUDA streams, or CPU threads, to spread the work over. "
        "Default: on a GPU, 4 to 12 by the network's width (6 for pipelined); on a CPU, 2 to 4.",
    )
    fragments: int = Field(default=2, ge=1, le=64, description="Pieces that pipelined cuts each batch into.")
    parts: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = Field(
        default=None,
        description="Pieces that intra-layer cuts each heavy layer into. Default: 2, or the lanes if it runs alone.",
    )
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = Field(
        default=None,
        description="Shards that batch-parallel cuts each batch into. Default: 2 on a GPU, one a CPU core.",
    )
    sm_share: float = Field(default=0.7, gt=0, lt=1, description="The share of the SMs that +partitioned gives lane 0.")
    workspace: float = Field(
        default=256,
        ge=0,
        description="MiB of scratch memory that +fastest-alone and +fastest-together allow all lanes together.",
    )
    plan: str | None = Field(
        default=None,
        description="For +by-hand: each lane's operations in order, with their waits, as in 0-1-4w3_2w0-3. "
        "`lanework inspect --tape` numbers them.",
    )
    fuse: bool = Field(
        default=False,
        description="Run Inductor's fused kernels under each parallel schedule. The first compile takes minutes.",
    )
    budget: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="Seconds that auto may search for. Default: 5; 10 with +own-kernels; 15 if fused."
    )
    precision: Precision = Field(
        default="fp32", description="fp32, or bf16 or fp16 autocast with channels-last images. fp16 scales its loss."
    )
    optimizer: OptimizerName = Field(
        default="sgd", description="sgd (momentum 0.9) or adamw, each in PyTorch's fused form."
    )
    lr: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="The learning rate. Default: 0.01 for sgd, 0.001 for adamw."
    )
    weight_decay: Annotated[float, Field(ge=0)] | None = Field(
        default=None, description="The optimizer's weight decay. Default: 0 for sgd, 0.01 for adamw."
    )
    weights: Annotated[str, Field(min_length=1)] | None = Field(
        default=None,
        description=f"The first weights: a .safetensors file, a PyTorch state dict, or {PRETRAINED} "
        "for a torchvision, timm or hf network. Default: fresh ones.",
    )
    save_weights: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description=f"Write the weights that {BASELINE} trained to this .safetensors or .pt file."
    )
    device: str = Field(default="auto", description="auto (a GPU if there is one), cpu, cuda or cuda:N.")
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="Fixes the first weights, the batches and dropout's masks."
    )
    deterministic: bool = Field(
        default=False, description="Keep every schedule to cuDNN's kernels that give the same bits on every run."
    )
    trimmed: bool = Field(
        default=False,
        description="Build a torchvision or timm network with 100 classes, and no auxiliary heads or dropout.",
    )
    profile: bool = Field(default=True, description="Record kernel timelines and NVML readings.")
    plain_graph: bool = Field(
        default=False, description="Also time the ordinary step captured by hand in one CUDA graph."
    )
    compiled_peers: bool = Field(
        default=False, description="Also time torch.compile, with reduce-overhead and inside one CUDA graph."
    )
    over: tuple[str, ...] = Field(
        default=(),
        description="Settings to sweep: fragments, lanes, workers, parts, batch, or a sample's own, such as depth.",
    )
    values: Annotated[tuple[PositiveInt, ...], Field(max_length=32)] = Field(
        default=(), description="The values to try, if one setting is swept. Default: a few powers of two."
    )

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Settings from a user's values, or an InputError that names the wrong one."""
        try:
            settings = cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0]).replace("_", " ")
            raise InputError(f"Bad {name} {problem['input']!r}: {problem['msg'].lower()}.") from error
        return settings.checked()

    def checked(self) -> Self:
        """Apply the rules for starting a run, which a saved Run's settings need not meet."""
        schedules = order_schedules(self.schedules)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"Bad device {self.device!r}: expected auto, cpu, cuda or cuda:N.")
        if self.values and len(self.over) != 1:
            raise InputError("Values need exactly one setting to sweep, as in --over lanes --values 2,4,8.")
        if any(BY_HAND in ScheduleSpec.parse(name) for name in schedules) != (self.plan is not None):
            raise InputError(f"--plan and a schedule such as branch-parallel+{BY_HAND} need each other. Give both.")
        if self.plan is not None:
            HandPlan.parse(self.plan, MAX_LANES)
        if self.trimmed and self.weights == PRETRAINED:
            raise InputError(
                f"A trimmed network has another head than its {PRETRAINED} weights. Choose one of the two."
            )
        self._require_one_way_to_cut()
        checked = self.model_copy(update={"schedules": schedules, "over": tuple(dict.fromkeys(self.over))})
        checked.require_samples(self.batch)
        return checked

    def _require_one_way_to_cut(self) -> None:
        usual = {name: Settings.model_fields[name].default for name in ("fragments", "in_flight")}
        if self.accumulate == 1 and self.in_flight != usual["in_flight"]:
            raise InputError("--in-flight counts micro-batches, so it needs --accumulate.")
        if self.accumulate > 1 and (
            self.fragments not in (usual["fragments"], self.accumulate) or "fragments" in self.over
        ):
            raise InputError(
                "With --accumulate, pipelined's fragments are the micro-batches. Leave the fragments alone."
            )

    def require_samples(self, samples: int) -> None:
        """So many samples must be enough for every piece that a schedule cuts them into."""
        cuts = {ScheduleSpec.parse(schedule).cuts_batch_by for schedule in self.schedules}
        for name in ("accumulate",) if self.accumulate > 1 else cuts:
            if name and (getattr(self, name) or 1) > samples:
                raise InputError(f"A batch of {samples} cannot be cut into {getattr(self, name)} {_PIECES[name]}.")

    @property
    def learning_rate(self) -> float:
        return self.lr or _DEFAULT_LR[self.optimizer]

    def command(self) -> str:
        """The command line that repeats this run."""
        words = ["lanework", "sweep" if self.over else "run", self.network]
        for name, value in self.model_dump(exclude_defaults=True, exclude=_NOT_FLAGS).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}", ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
        return shlex.join(words)


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    """Read `3,224,224` or `3x224x224`; blank means the network's own shape."""
    if text is None or not text.strip():
        return None
    parts = re.split(r"\s*[,x×]\s*|\s+", text.strip().strip("()[]").strip())
    if not all(part.isdecimal() and len(part) < 10 and int(part) > 0 for part in parts):
        raise InputError(f"Bad input shape {text!r}: expected positive whole numbers, such as 3,224,224.")
    return tuple(map(int, parts))


def help_for(name: str) -> str:
    return Settings.model_fields[name].description or ""
