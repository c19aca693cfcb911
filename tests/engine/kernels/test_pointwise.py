"""1×1 convolutions that compute a BatchNorm's sums: where they are used, and whether they agree with PyTorch."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from lanework.engine.kernels.channelwise.batch_norm import batch_norm
from lanework.engine.kernels.convolution import pointwise
from lanework.engine.kernels.tiling import Tiling, force_tiling
from lanework.engine.rewrites.own_kernels import use_own_kernels
from tests.engine.kernels.own_steps import TinyStep, count_kinds, pretending_a_gpu, unit
from tests.interpreter import in_interpreter
from tests.training import Net

KINDS = ("pointwise_convolution", "pointwise_input_gradient")


def at_any_size():
    return patch.multiple(pointwise, _MIN_ELEMENTS=0, _MIN_BACKWARD_CHANNELS=0, needs_trial=lambda device: False)


def bottleneck(activation=nn.ReLU, wide=72):
    def forward(m, x):
        x = m.entry(x)
        return m.last(torch.relu(x + m.expand(m.reduce(x))))

    layers = {"reduce": unit(wide, 24, activation), "expand": unit(24, wide, None)}
    return Net(forward, entry=unit(8, wide), last=unit(wide), **layers)


def counts(build, dtype=torch.bfloat16, size=(2, 8, 5, 3)):
    with pretending_a_gpu(), at_any_size():
        kinds = count_kinds(TinyStep(build, dtype=dtype, size=size).rewritten(use_own_kernels))
    return tuple(kinds[kind] for kind in KINDS)


def test_both_passes_of_a_bottleneck_are_replaced():
    assert counts(bottleneck) == (4, 3)
    assert counts(bottleneck, dtype=None) == (0, 0)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 1}, {"groups": 2}, {"kernel_size": (1, 3)}, {"in_channels": 12, "out_channels": 12}],
    ids=str,
)
def test_other_convolutions_stay_with_pytorch(options):
    options = {"in_channels": 8, "out_channels": 8, "kernel_size": 1, "bias": False} | options

    def build():
        first = nn.Conv2d(8, options["in_channels"], 3, padding=1)
        norms = [nn.BatchNorm2d(options[name]) for name in ("in_channels", "out_channels")]
        return nn.Sequential(first, norms[0], nn.Conv2d(**options), norms[1])

    assert counts(build) == (0, 0)


def assert_matches_pytorch(device, activation, size):
    step = TinyStep(partial(bottleneck, activation), device, dtype=torch.float16, size=size)
    with pretending_a_gpu() if device == "cpu" else nullcontext(), at_any_size():
        tape = step.rewritten(use_own_kernels)
    assert [count_kinds(tape)[kind] for kind in KINDS] == [4, 3]
    step.assert_replays(tape, steps=1, rtol=1e-2, atol=1e-3)


def assert_variance_is_stable(device, rows):
    """The mean is 300 times the standard deviation, so squares in fp32 would leave two digits of the variance."""
    torch.manual_seed(0)
    source = (300 + torch.randn(rows, 8, device=device)).half()
    result, normalised = torch.empty(2, rows, 8, dtype=torch.half, device=device)
    moments = torch.empty(pointwise.partial_sums_shape("pointwise", result.shape, result.device), device=device)
    ones, (mean, rstd) = torch.ones(8, device=device), torch.empty(2, 8, device=device)
    pointwise.pointwise_convolution(source, torch.eye(8, device=device).half(), result, moments)
    batch_norm(result, None, ones, ones, None, None, None, 0.1, 0.0, None, normalised, mean, rstd, moments)
    expected = source.double().mean(0), 1 / source.double().std(0, correction=0)
    torch.testing.assert_close((mean.double(), rstd.double()), expected, rtol=1e-4, atol=0)


def check_in_interpreter():
    with force_tiling(Tiling(elements=1024, warps=1, channels=64, reduce_per_sm=3, apply_per_sm=1, launches=2)):
        assert_matches_pytorch("cpu", nn.SiLU, (2, 8, 5, 7))
        assert_variance_is_stable("cpu", 300)


def test_the_kernels_match_pytorch_in_the_interpreter():
    in_interpreter(check_in_interpreter)


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "size"), [(nn.ReLU, (9, 8, 67, 71)), (nn.SiLU, (3, 8, 5, 7))])
def test_the_kernels_match_pytorch(activation, size):
    assert_matches_pytorch("cuda", activation, size)
    assert_variance_is_stable("cuda", 70_001)
