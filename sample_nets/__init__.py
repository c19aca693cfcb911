"""Small, readable networks, one a file, and runs recorded on a real GPU. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from lanework.engine.errors import InputError

__all__: list[str] = []

RECORDED_RUNS = Path(__file__).parent / "recorded"
RECORDED_TECHNIQUES = RECORDED_RUNS / "techniques"
RECORDED_PUZZLES = RECORDED_RUNS / "puzzles"
EXAMPLE_PROTOTXT = Path(__file__).parent / "two_paths.prototxt"


@dataclass(frozen=True)
class Knob:
    """A whole-number option of a sample, from 1 to `most`. The page gives it a slider, and a sweep can vary it."""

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
    "two-tower-lstm": Sample("two_tower_lstm", "TwoTowerLstm", "One LSTM reads the rows, another the columns."),
    "tree-net": Sample("tree_net", "TreeNet", "A binary tree of small layers over the rows."),
    "gan": Sample("gan", "gan", "A critic and a generator, with an optimizer each."),
    "graph-conv": Sample("graph_conv", "GraphConv", "Graph convolutions over the pixels, at three distances."),
    "mini-transformer": Sample("mini_transformer", "MiniTransformer", "Two encoder layers over the rows."),
    "puzzle": Sample(
        "puzzle", "puzzle", "A step small enough to schedule by hand.", (Knob("number", 1, 4, "Which puzzle."),)
    ),
    "unet": Sample("unet", "unet", "Gives each pixel a class, through two levels down and two up."),
    "mini-gpt": Sample("mini_gpt", "mini_gpt", "Predicts the next byte of Python's documentation."),
}


def is_sample(network: str) -> bool:
    return network.partition(":")[0] in SAMPLES


def sample_name(name: str, values: Mapping[str, int]) -> str:
    """A sample's name with its options, such as `branchy:depth=4,branches=2`."""
    return f"{name}:{','.join(f'{key}={value}' for key, value in values.items())}" if values else name


def knobs_of(network: str) -> list[str]:
    return [knob.name for knob in SAMPLES[network.partition(":")[0]].knobs] if is_sample(network) else []


def with_knob(network: str, knob: str, value: int) -> str:
    """The same sample with one knob at another value, or an InputError if that is out of range."""
    return sample_name(network.partition(":")[0], _values(f"{network}{',' if ':' in network else ':'}{knob}={value}"))


def build_sample(network: str) -> Any:
    sample = SAMPLES[network.partition(":")[0]]
    return getattr(import_module(f".{sample.module}", __name__), sample.name)(**_values(network))


def _values(network: str) -> dict[str, int]:
    name, _, options = network.partition(":")
    sample = SAMPLES[name]
    limits = {knob.name: knob.most for knob in sample.knobs}
    values = {knob.name: knob.default for knob in sample.knobs}
    for key, _, value in (option.strip().partition("=") for option in options.split(",") if option):
        if value not in map(str, range(1, limits.get(key, 0) + 1)):
            takes = " and ".join(f"{knob}=1 to {most}" for knob, most in limits.items()) or "no options"
            raise InputError(f"Bad network {network!r}: {name} takes {takes}.")
        values[key] = int(value)
    return values
