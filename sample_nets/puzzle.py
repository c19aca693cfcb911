"""Four steps small enough to schedule by hand. Each learns to give back its input image.

They use only products, sums and ReLUs, which a GPU and a CPU record as the same operations. So one plan runs on both.
"""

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
        self.left, self.middle1, self.relu, self.middle2, self.right = layer(), layer(), nn.ReLU(), layer(), layer()

    def forward(self, x: Tensor) -> Tensor:
        return self.left(x) + self.right(x) + self.middle2(self.relu(self.middle1(x)))


class Chain(nn.Sequential):
    def __init__(self, layers: int) -> None:
        super().__init__()
        for number in range(1, layers + 1):
            self.add_module(f"layer{number}", layer())
            if number < layers:
                self.add_module(f"relu{number}", nn.ReLU())


class FrozenResidual(nn.ModuleDict):
    """Only the adapter trains. The blocks after it fork, but one side of each fork does no work."""

    def __init__(self) -> None:
        super().__init__({"adapter": layer()} | {f"frozen{n}": layer().requires_grad_(False) for n in (1, 2, 3)})

    def forward(self, x: Tensor) -> Tensor:
        adapter, *blocks = self.values()
        x = adapter(x)
        for block in blocks:
            x = x + block(x)
        return x


def puzzle(number: int = 1) -> Workload:
    model = (ForkAndJoin, lambda: Chain(4), lambda: Chain(2), FrozenResidual)[number - 1]()

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(model(images.flatten(1)), images.flatten(1))

    return Workload(model, turns=[(model, loss)], input_shape=(SIDE, SIDE))
