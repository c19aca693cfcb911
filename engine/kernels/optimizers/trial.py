"""Find out by trial whether the update kernels are bit-identical to PyTorch's optimizer.

An update is so small beside its weight that a different rounding of the weight would show in it. PyTorch's arithmetic
depends on its version and on the optimizer's options, so only running both can tell.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from ..loading import is_out_of_resources

# Takes random fp32 tensors of [5 roles, 3 weights, 10,000 elements], which it may change. Returns all that it updated.
TrialUpdate = Callable[[Tensor], Sequence[Tensor]]


class TrialOutcome(Enum):
    BIT_IDENTICAL = auto()
    ROUNDS_DIFFERENTLY = auto()
    OUT_OF_RESOURCES = auto()


@torch.no_grad()
def compare_updates(with_pytorch: TrialUpdate, with_kernels: TrialUpdate, device: torch.device) -> TrialOutcome:
    """Run both updates on the same random tensors, and compare every bit of their results."""
    generator = torch.Generator(device).manual_seed(0)
    samples = torch.randn(5, 3, 10_000, generator=generator, device=device, dtype=torch.float32)
    expected = with_pytorch(samples.clone())
    try:
        actual = with_kernels(samples.clone())
    except Exception as error:
        if is_out_of_resources(error):
            return TrialOutcome.OUT_OF_RESOURCES
        raise
    if all(torch.equal(*pair) for pair in zip(actual, expected, strict=True)):
        return TrialOutcome.BIT_IDENTICAL
    return TrialOutcome.ROUNDS_DIFFERENTLY
