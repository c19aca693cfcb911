"""GroupNorm's kernels: what the rule absorbs, and whether the step still computes the same."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lanework.engine.kernels.channelwise import group_norm, group_norm_rule
from lanework.engine.kernels.tiling import Tiling, force_tiling
from lanework.engine.rewrites import own_kernels
from tests.engine.kernels.own_steps import TinyStep, kernels_enabled
from tests.interpreter import in_interpreter
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net, conv, head


def random_norm(groups, channels):
    norm = nn.GroupNorm(groups, channels)
    nn.init.normal_(norm.weight, 1, 0.3)
    nn.init.normal_(norm.bias, 0, 0.3)
    return norm


def time_shift(m, x):
    return m.time(x.mean((2, 3)))[..., None, None]


def with_changed_source(m, x):
    source = m.first(x)
    result = F.silu(m.norm(source.clone()))
    return result * source.detach().mul_(2)


# With each, the number of shifts that the kernel adds and whether it adds a gradient, or None if PyTorch's stay.
BLOCKS = {
    "a bias and a time shift": (lambda m, x: F.silu(m.norm(m.first(x) + time_shift(m, x))), (2, False)),
    "a residual connection": (lambda m, x: (y := m.first(x)) + m.second(F.silu(m.norm(y))), (0, True)),
    "ReLU in place": (lambda m, x: m.norm(m.first(x)).relu_(), (1, False)),
    "a shift by pixel": (lambda m, x: F.silu(m.norm(m.first(x) + x[:, :1])), (0, False)),
    "a slice of channels": (lambda m, x: F.silu(m.norm(m.wide(x)[:, 3:15].clone())), (0, False)),
    "no activation": (lambda m, x: m.norm(m.first(x)), None),
    "the normalised images are read again": (lambda m, x: F.silu(y := m.norm(m.first(x))) + y.detach(), None),
    "the source changes afterwards": (with_changed_source, None),
}


def block(body, *, frozen=False):
    layers = {"first": nn.Conv2d(4, 12, 1), "second": nn.Conv2d(12, 12, 1), "wide": nn.Conv2d(4, 16, 1)}
    norm = random_norm(2, 12).requires_grad_(not frozen)
    return nn.Sequential(Net(body, norm=norm, time=nn.Linear(4, 12), **layers), nn.Conv2d(12, 4, 1))


def assert_block_matches(name, frozen):
    body, expected = BLOCKS[name]
    step = TinyStep(partial(block, body, frozen=frozen))
    with kernels_enabled():
        tape = step.rewritten(partial(own_kernels._with_rules, [group_norm_rule.RULE], correct_bugs=False))
    calls = [operation for operation in tape.operations if operation.kind.startswith("group_norm")]
    assert (calls and (len(calls[0].argument("shifts")), bool(calls[1].argument("addend")))) == (expected or [])
    step.assert_replays(tape, steps=1, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("name", "frozen"), [*((name, False) for name in BLOCKS), ("ReLU in place", True)])
def test_the_rule_absorbs_what_it_can_and_the_results_stay(name, frozen):
    in_interpreter(assert_block_matches, name, frozen)


def assert_kernels_match(device, size, groups):
    """The mean is 100 times the standard deviation, so squares in fp32 would leave three digits of the variance."""
    torch.manual_seed(0)
    norm = random_norm(groups, size[1]).to(device)
    noise, gradient, addend, result, source_gradient = (
        torch.randn(size, device=device).contiguous(memory_format=torch.channels_last) for _ in range(5)
    )
    source, shift = 100 + noise, torch.randn(*size[:2], 1, 1, device=device)
    statistics, terms = torch.empty(2, 2 * size[0], size[1], device=device)
    vectors = norm.weight.detach(), norm.bias.detach()
    tiling = Tiling(elements=64, warps=1, channels=8, reduce_per_sm=40, apply_per_sm=4)
    with force_tiling(tiling) if device == "cpu" else nullcontext():
        group_norm.group_norm(source, [shift], *vectors, groups, norm.eps, "silu", result, statistics)
        group_norm.group_norm_backward(
            gradient, source, statistics, *vectors, groups, "silu", addend, source_gradient, terms
        )

    exact = source.double().requires_grad_()
    expected = F.silu(norm.double()(exact + shift))
    expected.backward(gradient.double())
    pairs = (
        (result, expected),
        (source_gradient, exact.grad + addend),
        (terms.view(2, *size[:2]).sum(1), torch.stack([norm.weight.grad, norm.bias.grad])),
    )
    assert all((actual - wanted).norm() < 2e-5 * wanted.norm() for actual, wanted in pairs)


def test_the_kernels_match_pytorch_in_the_interpreter():
    in_interpreter(assert_kernels_match, "cpu", (2, 6, 13, 11), 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "groups"), [((1, 320, 67, 71), 32), ((64, 128, 32, 32), 32), ((3, 24, 2, 1), 1)])
def test_the_kernels_match_pytorch(size, groups):
    assert_kernels_match("cuda", size, groups)


@with_simulated_gpu
def test_a_diffusion_block_is_fused_and_passes_its_check(device):
    def normalised(norm, x):
        return F.silu(norm(x.float().contiguous()))  # As CUDA's autocast and GroupNorm do.

    def forward(m, x):
        x = m.entry(x)
        hidden = m.first(normalised(m.first_norm, x)) + time_shift(m, x)
        return m.head((x + m.second(normalised(m.second_norm, hidden))).flatten(1))

    torch.manual_seed(0)
    layers = {"entry": conv(2, 8), "first": conv(8, 8), "second": conv(8, 8), "time": nn.Linear(8, 8), "head": head(8)}
    model = Net(forward, first_norm=random_norm(2, 8), second_norm=random_norm(4, 8), **layers)
    operations = assert_fuses(model, device, precision="bf16").tape.operations
    forwards, backwards = (
        [op for op in operations if op.kind == kind] for kind in ("group_norm", "group_norm_backward")
    )
    assert [len(operation.argument("shifts")) for operation in forwards] == [0, 2]
    assert [bool(operation.argument("addend")) for operation in backwards] == [False, True]
    assert {operation.results[0].dtype for operation in (*forwards, *backwards)} == {torch.bfloat16}
