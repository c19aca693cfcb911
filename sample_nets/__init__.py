"""Small, readable networks, one a file, and runs recorded on a real GPU. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from lanework.engine.errors import InputError

__all__: list[str] = []

RECORDED_RUNS = Path(__file__).parent / "recorded"
EXAMPLE_PROTOTXT = Path(__file__).parent / "two_paths.prototxt"


@dataclass(frozen=True)
class Knob:
    name: str
    default: int
    most: int
    help: str


@dataclass(frozen=True)
class Sample:
    module: str
    name: str
    summary: str
    knobs: tuple[Knob, ...] = ()


SAMPLES = {
    "mini-inception": Sample("mini_inception", "MiniInception", "Three blocks of four branches each."),
    "mini-resnet": Sample("mini_resnet", "MiniResNet", "Residual blocks: nearly a chain."),
    "pathnet": Sample("pathnet", "PathNet", "Layers of many small modules, with a fixed path through some."),
    "cifar-quick": Sample("cifar_quick", "CifarQuick", "Three convolutions in a chain, with no BatchNorm."),
    "lenet": Sample("lenet", "LeNet", "The classic digit reader."),
    "branchy": Sample(
        "branchy",
        "Branchy",
        "As deep and as wide as you like.",
        (
            Knob("depth", 2, 16, "Blocks in a row."),
            Knob("branches", 3, 16, "Independent branches in a block."),
        ),
    ),
}


def is_sample(network: str) -> bool:
    return network.partition(":")[0] in SAMPLES


def sample_name(name: str, values: Mapping[str, int]) -> str:
    """`branchy:depth=4,branches=2`."""
    return f"{name}:{','.join(f'{key}={value}' for key, value in values.items())}" if values else name


def build_sample(network: str) -> Any:
    name, _, options = network.partition(":")
    sample = SAMPLES[name]
    limits = {knob.name: knob.most for knob in sample.knobs}
    values = {knob.name: knob.default for knob in sample.knobs}
    for key, _, value in (option.strip().partition("=") for option in options.split(",") if option):
        if value not in map(str, range(1, limits.get(key, 0) + 1)):
            takes = " and ".join(f"{knob}=1 to {most}" for knob, most in limits.items()) or "no options"
            raise InputError(f"Bad network {network!r}: {name} takes {takes}.")
        values[key] = int(value)
    return getattr(import_module(f".{sample.module}", __name__), sample.name)(**values)
