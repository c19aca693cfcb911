"""Four networks whose training steps are small enough to schedule by hand. Each learns to reconstruct its input.

They use only matrix multiplications, additions and ReLUs. A GPU and a CPU record these as the same operations, so the
same plan runs on both.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from lanework.engine.workloads.workload import Workload

SIDE = 24
WIDTH = SIDE * SIDE


def layer() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH, bias=False)


class ForkAndJoin(nn.Module):
    """Three branches read the same input, and their results are added. The middle one is the longest."""

    def __init__(self) -> None:
        super().__init__()
        self.left = layer()
        self.middle1 = layer()
        self.relu = nn.ReLU()
        self.middle2 = layer()
        self.right = layer()

    def forward(self, x: Tensor) -> Tensor:
        return self.left(x) + self.right(x) + self.middle2(self.relu(self.middle1(x)))


class Chain(nn.Sequential):
    """Linear layers in a row, with a ReLU between each pair."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        for number in range(1, layers + 1):
            self.add_module(f"layer{number}", layer())
            if number < layers:
                self.add_module(f"relu{number}", nn.ReLU())


class FrozenResidual(nn.ModuleDict):
    """Only the adapter trains. The blocks after it fork, but one side of each fork does no work."""

    def __init__(self) -> None:
        super().__init__({"adapter": layer()})
        for number in (1, 2, 3):
            self[f"frozen{number}"] = layer().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        adapter, *blocks = self.values()
        x = adapter(x)
        for block in blocks:
            x = x + block(x)
        return x


def puzzle(number: int = 1) -> Workload:
    """Return the network of puzzle 1, 2, 3 or 4, with its reconstruction loss."""
    builders: dict[int, Callable[[], nn.Module]] = {
        1: ForkAndJoin,
        2: partial(Chain, layers=4),
        3: partial(Chain, layers=2),
        4: FrozenResidual,
    }
    model = builders[number]()

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(model(images.flatten(1)), images.flatten(1))

    return Workload(model, turns=[(model, loss)], input_shape=(SIDE, SIDE))
