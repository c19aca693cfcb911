"""Small example networks, one per file, and runs recorded on a real GPU. Importing this package does not load torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from lanework.engine.errors import InputError

__all__: list[str] = []

RECORDED_RUNS = Path(__file__).parent / "recorded"
RECORDED_TECHNIQUES = RECORDED_RUNS / "techniques"
RECORDED_LESSONS = RECORDED_RUNS / "lessons"
RECORDED_PUZZLES = RECORDED_RUNS / "puzzles"
RECORDED_TRACES = RECORDED_RUNS / "traces"
EXAMPLE_PROTOTXT = Path(__file__).parent / "two_paths.prototxt"


@dataclass(frozen=True)
class Knob:
    """An integer option of a sample network, from 1 to `most`. The page gives it a slider, and a sweep can vary it."""

    name: str
    default: int
    maximum: int
    help: str


@dataclass(frozen=True)
class SampleNetwork:
    """A sample network's entry in the catalogue. Its module is imported only when the network is built."""

    module: str
    factory: str  # The class or function in `module` that builds the network.
    summary: str
    knobs: tuple[Knob, ...] = ()


SAMPLES = {
    "mini-inception": SampleNetwork("mini_inception", "MiniInception", "Three blocks of four branches each."),
    "mini-resnet": SampleNetwork("mini_resnet", "MiniResNet", "Residual blocks: nearly a chain."),
    "pathnet": SampleNetwork(
        "pathnet", "PathNet", "Layers of many small modules, with a fixed path through a few of them."
    ),
    "cifar-quick": SampleNetwork("cifar_quick", "CifarQuick", "Three convolutions in a chain, with no BatchNorm."),
    "lenet": SampleNetwork("lenet", "LeNet", "The classic digit classifier."),
    "branchy": SampleNetwork(
        "branchy",
        "Branchy",
        "As deep and as wide as you like.",
        (
            Knob("depth", default=2, maximum=16, help="The number of blocks in a row."),
            Knob("branches", default=3, maximum=16, help="The number of independent branches in each block."),
        ),
    ),
    "two-tower-lstm": SampleNetwork(
        "two_tower_lstm", "TwoTowerLstm", "One LSTM reads an image's rows, and another its columns."
    ),
    "tree-net": SampleNetwork("tree_net", "TreeNet", "A binary tree of small layers over an image's rows."),
    "gan": SampleNetwork("gan", "gan", "A discriminator and a generator, each with its own optimizer."),
    "graph-conv": SampleNetwork("graph_conv", "GraphConv", "Graph convolutions over the pixels, at three distances."),
    "mini-transformer": SampleNetwork(
        "mini_transformer", "MiniTransformer", "Two encoder layers over an image's rows."
    ),
    "puzzle": SampleNetwork(
        "puzzle",
        "puzzle",
        "A step small enough to schedule by hand.",
        (Knob("number", default=1, maximum=4, help="Which puzzle."),),
    ),
    "unet": SampleNetwork("unet", "unet", "A segmentation network with two levels down and two up."),
    "mini-gpt": SampleNetwork("mini_gpt", "mini_gpt", "Predicts the next byte of Python's documentation."),
}


def is_sample(network: str) -> bool:
    """Return whether `network` names a sample, with or without options."""
    return _without_options(network) in SAMPLES


def sample_name(name: str, values: Mapping[str, int]) -> str:
    """Return a sample's name with its options, such as `branchy:depth=4,branches=2`."""
    options = ",".join(f"{key}={value}" for key, value in values.items())
    return f"{name}:{options}" if options else name


def knobs_of(network: str) -> list[str]:
    """Return the names of a sample's options. Any other network has none."""
    if not is_sample(network):
        return []
    return [knob.name for knob in SAMPLES[_without_options(network)].knobs]


def with_knob(network: str, knob: str, value: int) -> str:
    """Return the sample's name with one option changed. Raise InputError if the value is out of range."""
    separator = "," if ":" in network else ":"
    return sample_name(_without_options(network), knob_values(f"{network}{separator}{knob}={value}"))


def build_sample(network: str) -> Any:
    """Build a sample network, as a module or a Workload."""
    sample = SAMPLES[_without_options(network)]
    factory = getattr(import_module(f".{sample.module}", __name__), sample.factory)
    return factory(**knob_values(network))


def _without_options(network: str) -> str:
    return network.partition(":")[0]


def knob_values(network: str) -> dict[str, int]:
    """Return the value of each of a sample's options, using the default for any that `network` leaves out."""
    name, _, options = network.partition(":")
    sample = SAMPLES[name]
    limits = {knob.name: knob.maximum for knob in sample.knobs}
    values = {knob.name: knob.default for knob in sample.knobs}
    for option in filter(None, options.split(",")):
        key, _, value = option.strip().partition("=")
        valid_values = [str(number) for number in range(1, limits.get(key, 0) + 1)]
        if value not in valid_values:
            expected = " and ".join(f"{knob}=1 to {limit}" for knob, limit in limits.items()) or "no options"
            raise InputError(f"Bad network {network!r}: {name} takes {expected}.")
        values[key] = int(value)
    return values
