"""Small, readable networks, one a file, and runs recorded on a real GPU. Importing this loads no torch."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

__all__: list[str] = []

RECORDED_RUNS = Path(__file__).parent / "recorded"


@dataclass(frozen=True)
class Sample:
    module: str
    name: str
    summary: str

    def build(self) -> Any:
        return getattr(import_module(f".{self.module}", __name__), self.name)()


SAMPLES = {
    "mini-inception": Sample("mini_inception", "MiniInception", "Three blocks of four branches each."),
    "mini-resnet": Sample("mini_resnet", "MiniResNet", "Residual blocks: nearly a chain."),
    "pathnet": Sample("pathnet", "PathNet", "Layers of many small modules, with a fixed path through some."),
    "cifar-quick": Sample("cifar_quick", "CifarQuick", "Three convolutions in a chain, with no BatchNorm."),
    "lenet": Sample("lenet", "LeNet", "The classic digit reader."),
}
