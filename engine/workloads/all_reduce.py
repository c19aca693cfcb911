"""Averaging gradients over the ranks, in buckets that a schedule can overlap with the backward pass."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..capture.origins import attributed_by
from ..device import ranks
from ..device.torch_private import disable_dispatch_modes
from ..errors import RunError
from ..runs.run import ALL_REDUCE
from ..tape.tape import Origin

_BUCKETS = 6
_MOST_BUCKET_BYTES = 25 * 2**20


@torch.library.custom_op("lanework::all_reduce", mutates_args=["tensor"])
def _all_reduce(tensor: Tensor) -> None:
    """One operator, so that a tape holds it as one operation."""
    if tensor.is_cuda and "nccl" in dist.get_backend():
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
    else:  # Gloo can only add.
        with ranks.reaching_others():
            dist.all_reduce(tensor)
        tensor.div_(dist.get_world_size())


def average_over_ranks(loss: Tensor, parameters: Sequence[nn.Parameter]) -> Tensor:
    """Replace each gradient by its mean over the ranks, and give the mean loss."""
    with attributed_by(lambda fused: Origin(ALL_REDUCE, "merge")):
        loss = loss.clone()
        _all_reduce(loss)
        for bucket in _buckets([parameter for parameter in parameters if parameter.grad is not None]):
            # Autograd lays each gradient out as its parameter, so memory order can be kept.
            flat = torch.cat([p.grad.as_strided((p.numel(),), (1,)) for p in bucket if p.grad is not None])
            _all_reduce(flat)
            for parameter, piece in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
                parameter.grad = piece.as_strided(parameter.shape, parameter.stride())
    return loss


def require_same_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """If the batch steers Python, ranks may use other layers. Their all-reduces would then not pair up."""
    own = hash(tuple(parameter.grad is None for parameter in parameters)) % 2**52
    with disable_dispatch_modes():
        differ = ranks.agreed(own) != -ranks.agreed(-own)
    if differ:
        raise RunError("The ranks' batches reached different parameters. Have each step use all of them.")


def _buckets(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    """The last layers first, as their gradients come first. Every rank works out the same buckets."""
    limit = min(sum(parameter.nbytes for parameter in parameters) / _BUCKETS, _MOST_BUCKET_BYTES)
    buckets: list[list[nn.Parameter]] = []
    size = 0
    for parameter in reversed(parameters):
        if not buckets or size >= limit or parameter.dtype != buckets[-1][-1].dtype:
            buckets.append([])
            size = 0
        buckets[-1].append(parameter)
        size += parameter.nbytes
    return buckets
