"""The workaround for PyTorch's wrong average-pooling gradient. On a CPU, the tests plant that bug themselves."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import avg_pool1d, avg_pool2d

from lanework.engine.kernels import workarounds
from lanework.engine.kernels.registry import pytorch_bugs_in
from lanework.engine.kernels.workarounds import AVG_POOL_GRADIENT_BUG, correct_pytorch_bugs
from lanework.engine.rewrites.own_kernels import use_own_kernels, use_own_pooling
from tests.engine.kernels.own_steps import TinyStep, pretending_a_gpu

CPU = torch.device("cpu")


def shifted_gradient(grad_output, images, kernel_size, stride, padding, *options):
    gradient = torch.ops.aten.avg_pool2d_backward.grad_input(
        grad_output, images, kernel_size, stride, padding, *options, grad_input=images.new_empty(0)
    )
    is_channels_last = gradient.stride(1) == 1
    return gradient.copy_(gradient.roll(1, -1)) if any(padding) and is_channels_last else gradient


@pytest.fixture
def planted_bug():
    library = torch.library.Library("aten", "IMPL", "CPU")
    with warnings.catch_warnings(action="ignore"):
        library.impl("avg_pool2d_backward", shifted_gradient, allow_override=True)
    workarounds._has_pooling_bug.cache_clear()
    yield
    library._destroy()
    workarounds._has_pooling_bug.cache_clear()


def input_gradient(pool, images):
    pooled = pool(images := images.detach().requires_grad_())
    weights = torch.arange(pooled.numel(), device=images.device).view(pooled.shape).sin()
    return torch.autograd.grad((pooled * weights).sum(), images)[0]


def channels_last(channels, device):
    return torch.empty(2, channels, 6, 7, device=device, memory_format=torch.channels_last).normal_()


CASES = {
    "module": (nn.AvgPool2d(3, 1, 1), partial(channels_last, 4)),
    "function": (partial(avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True), partial(channels_last, 4)),
    "one side padded": (nn.AvgPool2d((1, 3), 1, (0, 1), count_include_pad=False), partial(channels_last, 4)),
    "divisor": (nn.AvgPool2d(3, 1, 1, divisor_override=2), partial(channels_last, 4)),
    "one channel": (nn.AvgPool2d(3, 1, 1), partial(channels_last, 1)),
    "every other channel": (nn.AvgPool2d(3, 1, 1), lambda device: channels_last(4, device)[:, ::2]),
    "1-D": (partial(avg_pool1d, kernel_size=3, padding=1), lambda device: torch.randn(2, 9, 4, device=device).mT),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_right_inside_the_context(case, device, planted_bug):
    pool, make_images = CASES[case]
    images = make_images(device)
    expected = input_gradient(pool, torch.empty(images.shape).copy_(images))
    with correct_pytorch_bugs(images.device):
        corrected = input_gradient(pool, images)
    torch.testing.assert_close(corrected.cpu(), expected)
    uncorrected = input_gradient(pool, images)
    assert corrected.stride() == uncorrected.stride()
    assert device == "cuda" or not torch.allclose(uncorrected, expected)


@pytest.mark.parametrize("pool", [nn.AvgPool2d(2), nn.AvgPool2d(3, 1, 1)], ids=str)
def test_unaffected_calls_keep_their_bits_and_layout(pool, device, planted_bug):
    inputs = [torch.randn(2, 4, 6, 7, device=device), torch.randn(4, 6, 7, device=device)]
    if not pool.padding:
        inputs.append(channels_last(4, device))
    expected = [input_gradient(pool, images) for images in inputs]
    with correct_pytorch_bugs(inputs[0].device):
        actual = [input_gradient(pool, images) for images in inputs]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_nested_contexts_correct_until_the_outermost_ends_even_by_an_error(planted_bug):
    gradient = partial(input_gradient, nn.AvgPool2d(3, 1, 1), channels_last(4, CPU))
    wrong = gradient()
    with pytest.raises(KeyError), correct_pytorch_bugs(CPU):
        with correct_pytorch_bugs(CPU):
            right = gradient()
        assert torch.equal(gradient(), right) and not torch.equal(right, wrong)
        raise KeyError
    assert torch.equal(gradient(), wrong)


def test_nothing_is_overridden_where_the_bug_is_absent():
    with correct_pytorch_bugs(CPU):
        assert not workarounds._overrides


def pooling_step(device="cpu"):
    return TinyStep(lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.AvgPool2d(3, 1, 1)), device, momentum=0.9)


def kinds(tape):
    return [operation.kind for operation in tape.operations]


def test_a_tape_keeps_one_operation_and_replays_the_right_gradient(device, planted_bug, repeatable_kernels):
    step = pooling_step(device)
    uncorrected = step.record()
    with correct_pytorch_bugs(step.images.device):
        tape = step.record()
        assert kinds(tape) == kinds(uncorrected) and not pytorch_bugs_in(tape)
        step.assert_replays(tape, rtol=0, atol=0)


@pytest.mark.parametrize("rewrite", [use_own_pooling, use_own_kernels], ids=lambda rewrite: rewrite.function.__name__)
def test_the_pooling_rule_matches_the_corrected_operation(rewrite, planted_bug):
    with pretending_a_gpu(), correct_pytorch_bugs(CPU):
        found = kinds(pooling_step().rewritten(rewrite))
    assert "average_pool_backward" in found and not {"avg_pool2d_backward", "clone", "copy_"} & set(found)


def test_outside_the_context_own_pooling_keeps_the_users_bug(planted_bug):
    with pretending_a_gpu():
        tape = pooling_step().rewritten(use_own_pooling)
    assert "avg_pool2d_backward" in kinds(tape) and pytorch_bugs_in(tape) == [AVG_POOL_GRADIENT_BUG]
