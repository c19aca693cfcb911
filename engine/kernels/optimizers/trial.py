"""Find out by trial whether the update kernels are bit-identical to PyTorch's optimizer.

An update is so small beside its weight that a different rounding of the weight would show in it. PyTorch's arithmetic
depends on its version and on the optimizer's options, so only running both can tell.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from ..loading import is_out_of_resources

# Takes random tensors of [5 roles, 3 weights, 10,000 elements], which it may change. Returns all that it updated.
TrialUpdate = Callable[[Tensor], Sequence[Tensor]]


class TrialOutcome(Enum):
    BIT_IDENTICAL = auto()
    ROUNDS_DIFFERENTLY = auto()
    OUT_OF_RESOURCES = auto()


@torch.no_grad()
def compare_updates(
    with_pytorch: TrialUpdate, with_kernels: TrialUpdate, device: torch.device, dtype: torch.dtype
) -> TrialOutcome:
    """Run both updates on the same random tensors of this dtype, and compare every bit of their results.

    A 16-bit dtype must also pass in fp32. Rounding to 16 bits hides a difference in the fp32 arithmetic from all but
    about one element in 2 ** 16, which the trial's tensors could miss and a model's would not.
    """
    if dtype != torch.float32:
        outcome = compare_updates(with_pytorch, with_kernels, device, torch.float32)
        if outcome is not TrialOutcome.BIT_IDENTICAL:
            return outcome
    generator = torch.Generator(device).manual_seed(0)
    samples = torch.randn(5, 3, 10_000, generator=generator, device=device, dtype=dtype)
    expected = with_pytorch(samples.clone())
    try:
        actual = with_kernels(samples.clone())
    except Exception as error:
        if is_out_of_resources(error):
            return TrialOutcome.OUT_OF_RESOURCES
        raise
    if all(_is_identical(*pair) for pair in zip(actual, expected, strict=True)):
        return TrialOutcome.BIT_IDENTICAL
    return TrialOutcome.ROUNDS_DIFFERENTLY


def _is_identical(actual: Tensor, expected: Tensor) -> bool:
    """Compare with NaN equal to NaN. In fp16, Adam's denominator underflows to zero for a small gradient."""
    both_nan = actual.isnan() & expected.isnan()
    return torch.equal(actual.masked_fill(both_nan, 0), expected.masked_fill(both_nan, 0))
