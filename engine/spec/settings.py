"""The settings of a run, shared by the command line, the pages and the Run file."""

import os
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ..errors import InputError
from .files import NamedPath, data_inputs, expand_user, network_inputs, require_separate
from .hand_plan import HandPlan
from .schedules import BASELINE, BY_HAND, DEFAULT_SCHEDULES, ScheduleSpec, order_schedules

MAX_LANES = 16
MAX_WORKERS = 64
MAX_BATCH = 65_536
MAX_STEPS = 1_000_000
Precision = Literal["fp32", "bf16", "fp16"]
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
NETWORK_FORMS = "torchvision:NAME, timm:NAME, hf:NAME, hf:FOLDER, FILE.py:NAME or FILE.prototxt"
PRETRAINED = "pretrained"
OptimizerName = Literal["sgd", "adamw"]
_DEFAULT_LR = {"sgd": 0.01, "adamw": 0.001}
_PIECE_NAMES = {"accumulate": "micro-batches", "fragments": "fragments", "workers": "shards, one per worker"}
_NOT_FLAGS = {"network", "plain_graph", "compiled_peers"}


class Settings(BaseModel):
    """One run's settings. Each field's description is its help text, on the command line and on the pages."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    network: str = Field(description=f"A sample's name, {NETWORK_FORMS}.")
    schedules: tuple[str, ...] = Field(
        default=DEFAULT_SCHEDULES,
        description=f"The schedules to compare. {BASELINE} always runs: it is the baseline of every speedup.",
    )
    data: str | None = Field(
        default=None,
        description="digits (real handwriting), synthetic (random numbers), mnist, cifar10, cifar100, "
        "or the path of an image folder with one subfolder per class, an IDX file or an .npz file. "
        "A text network takes a .txt, .csv, .tsv, .jsonl or .parquet file. "
        "Default: the Workload's own data, else digits, or Python's documentation as text.",
    )
    batch: int = Field(
        default=32,
        ge=1,
        le=MAX_BATCH,
        description="Samples per step. Large batches leave less room for overlap.",
    )
    accumulate: int = Field(
        default=1,
        ge=1,
        le=64,
        description="Split each batch into this many micro-batches, and accumulate their gradients for one update.",
    )
    in_flight: int = Field(
        default=2,
        ge=1,
        le=64,
        description="How many micro-batches a parallel schedule may work on at once. Each keeps its activations.",
    )
    steps: int = Field(default=100, ge=1, le=MAX_STEPS, description="Training steps under each schedule.")
    input_shape: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = Field(
        default=None,
        description="One sample's shape, such as 3,224,224, or a sequence length. Default: the network's own.",
    )
    lanes: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = Field(
        default=None,
        description="CUDA streams, or CPU threads, to spread the work over. "
        "Default: on a GPU, 4 to 12 by the network's width (6 for pipelined); on a CPU, 2 to 4.",
    )
    fragments: int = Field(default=2, ge=1, le=64, description="How many fragments pipelined splits a batch into.")
    parts: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = Field(
        default=None,
        description="How many parts intra-layer splits each expensive layer into. "
        "Default: 2, or --lanes if intra-layer is not combined with another schedule.",
    )
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = Field(
        default=None,
        description="How many shards batch-parallel splits a batch into. Default: 2 on a GPU, one per core on a CPU.",
    )
    sm_share: float = Field(
        default=0.7, gt=0, lt=1, description="The share of the SMs that +partitioned gives to stream 0."
    )
    workspace: float = Field(
        default=256,
        ge=0,
        description="MiB of cuDNN workspace that +fastest-alone and +fastest-together may use, over all streams.",
    )
    plan: str | None = Field(
        default=None,
        description="For +by-hand: each stream's operations in order, with their waits, as in 0-1-4w3_2w0-3. "
        "`lanework inspect --tape` shows their numbers.",
    )
    fuse: bool = Field(
        default=False,
        description="Run Inductor's fused kernels under each parallel schedule. Compiling takes a while.",
    )
    budget: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="Seconds that auto may search for. Default: 5; 10 with +own-kernels; 15 if fused."
    )
    precision: Precision = Field(
        default="fp32", description="fp32, or bf16 or fp16 autocast with channels-last images. fp16 uses loss scaling."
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
        description=f"The initial weights: a .safetensors file, a PyTorch state dict, or {PRETRAINED} "
        "for a torchvision, timm or hf network. Default: random initialization.",
    )
    save_weights: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description=f"Write the weights that {BASELINE} trained to this .safetensors or .pt file."
    )
    device: str = Field(default="auto", description="auto (a GPU if there is one), cpu, cuda or cuda:N.")
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="Seeds the initial weights, the batches and the dropout masks."
    )
    deterministic: bool = Field(
        default=False, description="Use only deterministic cuDNN kernels, under every schedule."
    )
    trimmed: bool = Field(
        default=False,
        description="Build a torchvision or timm network with 100 classes, and no auxiliary heads or dropout.",
    )
    profile: bool = Field(default=True, description="Record kernel timelines and NVML readings.")
    plain_graph: bool = Field(default=False, description="Also time the eager step, captured in one plain CUDA graph.")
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
        """Build and check settings from a user's values, or raise an InputError that names the bad one."""
        try:
            settings = cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0]).replace("_", " ")
            raise InputError(f"Bad {name} {problem['input']!r}: {problem['msg'].lower()}.") from error
        return settings.checked()

    def checked(self) -> Self:
        """Return these settings with their schedules in order, or raise InputError if a run cannot start with them.

        These rules are not validators, because the settings in a saved Run need not meet them.
        """
        schedules = order_schedules(self.schedules)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"Bad device {self.device!r}: expected auto, cpu, cuda or cuda:N.")
        if self.values and len(self.over) != 1:
            raise InputError("Values need exactly one setting to sweep, as in --over lanes --values 2,4,8.")
        has_by_hand = any(BY_HAND in ScheduleSpec.parse(name) for name in schedules)
        if has_by_hand != (self.plan is not None):
            raise InputError(f"--plan and a schedule such as branch-parallel+{BY_HAND} need each other. Give both.")
        if self.plan is not None:
            HandPlan.parse(self.plan, MAX_LANES)
        if self.trimmed and self.weights == PRETRAINED:
            raise InputError(
                f"--trimmed changes the network's head, so {PRETRAINED} weights do not fit. Choose one of the two."
            )
        self._check_accumulation()
        self._check_save_weights()
        checked = self.model_copy(update={"schedules": schedules, "over": tuple(dict.fromkeys(self.over))})
        checked.require_samples(self.batch)
        return checked

    def _check_accumulation(self) -> None:
        if self.accumulate == 1:
            if self.in_flight != Settings.model_fields["in_flight"].default:
                raise InputError("--in-flight counts micro-batches, so it needs --accumulate.")
            return
        sets_fragments = self.fragments not in (Settings.model_fields["fragments"].default, self.accumulate)
        if sets_fragments or "fragments" in self.over:
            raise InputError(
                "With --accumulate, pipelined's fragments are the micro-batches. Do not set or sweep the fragments."
            )

    def _check_save_weights(self) -> None:
        """Refuse to save weights over the network or the data. Saving over --weights updates them in place."""
        if self.save_weights is None:
            return
        inputs = [*network_inputs(self.network), *data_inputs(self.data)]
        destination = os.path.realpath(expand_user(self.save_weights))
        if self.weights is not None and os.path.realpath(expand_user(self.weights)) == destination:
            inputs = [source for source in inputs if not source.path.is_dir()]  # The weights may lie beside the data.
        require_separate(self.output_files(), inputs)

    def input_files(self) -> list[NamedPath]:
        """Return the files and folders that a run reads."""
        inputs = [*network_inputs(self.network), *data_inputs(self.data)]
        if self.weights is not None and self.weights != PRETRAINED:
            inputs.append(NamedPath("--weights", expand_user(self.weights)))
        return inputs

    def output_files(self) -> list[NamedPath]:
        """Return the files that a run writes, apart from the Run itself."""
        return [NamedPath("--save-weights", expand_user(self.save_weights))] if self.save_weights else []

    def require_samples(self, samples: int) -> None:
        """Raise InputError if a batch of `samples` is too small for the pieces that a schedule splits it into."""
        if self.accumulate > 1:
            split_settings = {"accumulate"}
        else:
            specs = map(ScheduleSpec.parse, self.schedules)
            split_settings = {spec.splits_batch_by for spec in specs if spec.splits_batch_by}
        for name in sorted(split_settings):
            pieces = getattr(self, name) or 1
            if pieces > samples:
                raise InputError(f"A batch of {samples} cannot be cut into {pieces} {_PIECE_NAMES[name]}.")

    @property
    def learning_rate(self) -> float:
        return self.lr or _DEFAULT_LR[self.optimizer]

    def command(self, subcommand: str | None = None) -> str:
        """Return the command line that repeats this run, by default with `run` or `sweep`."""
        words = ["lanework", subcommand or ("sweep" if self.over else "run"), self.network]
        for name, value in self.model_dump(exclude_defaults=True, exclude=_NOT_FLAGS).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif isinstance(value, tuple):
                words += [f"--{flag}", ",".join(map(str, value))]
            else:
                words += [f"--{flag}", str(value)]
        return shlex.join(words)


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    """Read `3,224,224` or `3x224x224`. Blank text gives None, which stands for the network's own shape."""
    if text is None or not text.strip():
        return None
    parts = re.split(r"\s*[,x×]\s*|\s+", text.strip().strip("()[]").strip())
    if not all(part.isdecimal() and len(part) < 10 and int(part) > 0 for part in parts):
        raise InputError(f"Bad input shape {text!r}: expected positive whole numbers, such as 3,224,224.")
    return tuple(map(int, parts))


def help_for(name: str) -> str:
    """Return a setting's help text."""
    return Settings.model_fields[name].description or ""
