"""Operations that choose among values must see stored ones. With Inductor's unrounded values, gradients can be NaN."""

import math
from unittest.mock import patch

import pytest
import torch
from torch import nn

from lanework.engine.kernels import availability
from tests.engine.kernels.own_steps import count_kinds
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net, conv, head


def extremes(x):
    scaled = (x - x.min()) / (x.max() - x.min())
    pooled = x.sigmoid().amax((2, 3), keepdim=True)
    return scaled * pooled / torch.linalg.vector_norm(x.tanh(), math.inf, dim=1, keepdim=True)


def scattered_and_sorted(x):
    rows = torch.zeros_like(x, dtype=torch.long)
    largest = torch.zeros_like(x[:, :, :1]).scatter_reduce_(2, rows, x.tanh(), "amax", include_self=False)
    return largest * x.tanh().sort(dim=1).values


def peaks_only(x):
    """Neither maximum has a gradient, so both may be fused, but the comparison may not."""
    scores = (x - x.amax(1, keepdim=True).detach()).exp()
    return x * (scores == scores.amax(2, keepdim=True).detach())


@pytest.mark.parametrize(
    ("function", "unfused", "has_own_kernels"),
    [
        (extremes, {"min", "max", "amax", "linalg_vector_norm"}, True),
        (scattered_and_sorted, {"scatter_reduce", "sort"}, True),
        (peaks_only, {"eq"}, False),
    ],
)
@with_simulated_gpu
def test_selections_in_bf16_stay_unfused_and_pass_the_check(device, function, unfused, has_own_kernels):
    torch.manual_seed(0)
    model = nn.Sequential(conv(2, 8), Net(lambda _, x: function(x)), conv(8, 8), head(8))
    with patch.object(availability, "supports_device", lambda device: has_own_kernels):
        tape = assert_fuses(model, device, precision="bf16").tape
    assert not tape.unfused_parts, tape.unfused_parts
    kinds = set(count_kinds(tape))
    assert kinds & (unfused | {"amax", "eq"}) == unfused, kinds
