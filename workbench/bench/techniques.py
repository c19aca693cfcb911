"""`lanework bench --suite techniques`: record the Run that ships with Lanework for each technique."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.schedules import ABLATION
from lanework.engine.spec.settings import Settings

from ..jobs.foreground import run_with_progress
from ..jobs.messages import RunRequest
from ..present import terminal
from .training import bench_settings

_GOOGLENET = "torchvision:googlenet"
_SQUEEZENET = "torchvision:squeezenet1_1"
_DATA_SETS = ("mnist", "cifar10", "cifar100")
_BRANCH = "branch-parallel"
_LAYER_WISE = (
    "intra-layer",
    "pipelined",
    "pipelined+intra-layer",
    _BRANCH,
    f"intra-layer+{_BRANCH}",
    f"pipelined+intra-layer+{_BRANCH}",
)
_ALGORITHMS = (_BRANCH, f"{_BRANCH}+fastest-alone", f"{_BRANCH}+fastest-together")
_PARTITIONS = (f"{_BRANCH}+partitioned", "resource-aware", "resource-aware+partitioned")
_SWEPT = ("fragments", "lanes", "batch")
_NOT_CNNS = ("two-tower-lstm", "tree-net", "gan", "graph-conv", "mini-transformer")
_TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)


@dataclass(frozen=True)
class TechniqueRecording:
    title: str
    settings: Settings
    under_torchrun: bool = False

    @property
    def file_name(self) -> str:
        return folders.slug(self.title) + folders.SUFFIX


def recordings(data: Sequence[str] = ()) -> list[TechniqueRecording]:
    """Return the suite's recordings. `data` holds NAME=PATH for each data set to read from a file, not download."""
    paths = _parse_data(data)

    def record(
        title: str, network: str, batch: int, schedules: tuple[str, ...], data: str | None = None, **changes: Any
    ) -> TechniqueRecording:
        source = paths.get(data, data) if data else None
        return TechniqueRecording(title, bench_settings(network, batch, schedules=schedules, data=source, **changes))

    def batch_parallel(network: str, data_set: str) -> list[TechniqueRecording]:
        sweep = partial(
            record,
            network=network,
            batch=256,
            schedules=("batch-parallel",),
            data=data_set,
            over=("workers",),
            steps=100,
        )
        return [
            sweep(f"batch-parallel: {network}, CPU", device="cpu", values=(2, 4, 8, 16)),
            sweep(f"batch-parallel: {network}, GPU", values=(1, 2, 4, 8)),
        ]

    small_images: dict[str, Any] = {"data": "cifar100", "input_shape": (3, 32, 32), "precision": "fp32", "steps": 100}
    return [
        record(
            "intra-layer: resnet18 at 32×32", "torchvision:resnet18", 128, _LAYER_WISE, **small_images, over=("parts",)
        ),
        record(
            "intra-layer: vgg16 at 224×224",
            "torchvision:vgg16",
            32,
            (*_LAYER_WISE[:3], _LAYER_WISE[-1]),
            data="cifar100",
        ),
        *batch_parallel("lenet", "mnist"),
        *batch_parallel("cifar-quick", "cifar10"),
        record("resources: googlenet", _GOOGLENET, 32, (*_ALGORITHMS, *_PARTITIONS)),
        record("resources: squeezenet in 32 MiB", _SQUEEZENET, 32, _ALGORITHMS, precision="fp32", workspace=32),
        record("ablation: googlenet", _GOOGLENET, 32, ABLATION),
        record("ablation: depth and width", "branchy:depth=4,branches=4", 128, (_BRANCH,), over=("depth", "branches")),
        record("sweeps: cifar-quick", "cifar-quick", 64, (_BRANCH,), over=_SWEPT),
        record("sweeps: squeezenet", _SQUEEZENET, 32, (_BRANCH,), over=_SWEPT),
        record("sweeps: mini-inception", "mini-inception", 64, (_BRANCH,), over=_SWEPT),
        *(record(f"not a CNN: {name}", name, 32, (_BRANCH,), steps=400) for name in _NOT_CNNS),
        record(
            "fusion and auto: googlenet",
            _GOOGLENET,
            32,
            (_BRANCH, "auto", "auto+fused"),
            plain_graph=True,
            compiled_peers=True,
        ),
        TechniqueRecording(
            "all-reduce: resnet50, one rank",
            bench_settings("torchvision:resnet50", 32, schedules=(_BRANCH,)),
            under_torchrun=True,
        ),
    ]


def _parse_data(data: Sequence[str]) -> dict[str, str]:
    paths = {}
    for item in data:
        name, _, path = item.partition("=")
        if name not in _DATA_SETS or not path:
            raise InputError(f"Bad data {name!r}: expected mnist=PATH, cifar10=PATH or cifar100=PATH.")
        paths[name] = path
    return paths


def run_techniques(data: Sequence[str], out: Path | None) -> int:
    """Make every recording, copy it into `out`, and return the exit status."""
    exit_status = 0
    for recording in recordings(data):
        path = folders.new_run_path(recording.title)
        terminal.say(f"\n{recording.title}", style="bold")
        if recording.under_torchrun:
            arguments = shlex.split(recording.settings.command())[1:]
            command = [sys.executable, "-P", *_TORCHRUN, "-m", "lanework.workbench", *arguments, "--out", str(path)]
            exit_status = subprocess.run(command, check=False).returncode or exit_status
        else:
            status = run_with_progress([RunRequest(settings=recording.settings, path=path)], recording.title)
            if path.exists():
                terminal.print_run(load_run(path))
            if status.state != "complete":
                terminal.say(status.message, style="red", stderr=True)
                exit_status = status.exit_status
            if status.state == "cancelled":
                break
        if out and path.exists():
            save_run(load_run(path).model_copy(update={"title": recording.title}), out / recording.file_name)
    return exit_status
