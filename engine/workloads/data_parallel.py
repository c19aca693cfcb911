"""Puts one turn's loss under DistributedDataParallel, for training with torchrun."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..device.hardware import MIB
from ..errors import RunError

# DistributedDataParallel's default would put a small network in one bucket, which nothing could overlap.
_MIN_BUCKETS = 6
_MAX_BUCKET_MIB = 25


class _LossModule(nn.Module):
    """Holds the parameters whose gradients are averaged, and calls whichever loss function it is given."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, loss: Callable[..., Tensor], *batch: Tensor) -> Tensor:
        return loss(*batch)


class DataParallelLoss:
    def __init__(self, parameters: Sequence[nn.Parameter], used: Sequence[nn.Parameter]) -> None:
        """`used` are those of the turn's `parameters` that get a gradient."""
        total_mib = sum(parameter.nbytes for parameter in used) / MIB
        bucket_mib = min(total_mib / _MIN_BUCKETS, _MAX_BUCKET_MIB)
        self.module = DistributedDataParallel(_LossModule(used), bucket_cap_mb=bucket_mib, init_sync=False)
        self._parameters = parameters
        self._used = list(map(id, used))

    def require_same_parameters(self) -> None:
        """Raise if the backward pass reached other parameters, as the ranks' all-reduces would then not pair up."""
        if [id(parameter) for parameter in self._parameters if parameter.grad is not None] != self._used:
            raise RunError("Under torchrun every step must train the same parameters, but this batch reached others.")


def mean_over_ranks(tensor: Tensor) -> Tensor:
    if tensor.is_cuda and "nccl" in dist.get_backend():
        mean = tensor.clone()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
    else:  # Gloo can only add.
        mean = tensor / dist.get_world_size()
        dist.all_reduce(mean)
    return mean
