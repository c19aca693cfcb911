"""Lanework's pooling kernels, and bucketed casts."""

import pytest
import torch
from torch import nn

from lanework.engine.kernels.pooling import operators as pooling
from lanework.engine.kernels.pooling.rules import supported_window
from lanework.engine.kernels.registry import pytorch_bugs_in
from lanework.engine.kernels.workarounds import correct_pytorch_bugs
from tests.interpreter import in_interpreter
from tests.training import Net, assert_trains_like_eager, conv, head, two_branches

POOLS = [
    nn.MaxPool2d(3, 2, ceil_mode=True),
    nn.MaxPool2d(3, 1, 1),
    nn.MaxPool2d(2, 3),
    nn.AvgPool2d(3, 1, 1),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
]


def assert_pools_like_pytorch(device, dtype=torch.float32):
    """ReLU's zeros make ties, and the gradient is a slice of a wider one, as after a concatenation."""
    torch.manual_seed(0)
    images = torch.randn(2, 8, 7, 70, device=device, dtype=dtype).relu().permute(0, 3, 1, 2).requires_grad_()
    images.data[0, 0, 0, 0] = float("nan")
    for pool in POOLS:
        expected = pool(images)
        gradient = torch.randn(2, *expected.shape[2:], 90, device=device, dtype=dtype).permute(0, 3, 1, 2)[:, 9:79]
        window = list(supported_window(vars(pool), images.shape, images.stride(), dtype))
        if isinstance(pool, nn.MaxPool2d):
            result, indices = pooling.max_pool(images.detach(), expected.shape, window)
            input_gradient = pooling.max_pool_backward(gradient, indices, images.shape, window)
        else:
            result = pooling.average_pool(images.detach(), expected.shape, window)
            input_gradient = pooling.average_pool_backward(gradient, images.shape, window)
        with correct_pytorch_bugs(images.device):
            wanted = expected, *torch.autograd.grad(expected, images, gradient)
        torch.testing.assert_close(
            (result, input_gradient), wanted, rtol=0, atol=0, equal_nan=True, msg=lambda m, p=pool: f"{p}: {m}"
        )


def test_the_pooling_kernels_match_pytorch_in_the_interpreter():
    in_interpreter(assert_pools_like_pytorch, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_pooling_kernels_are_bit_identical_to_pytorch(dtype):
    assert_pools_like_pytorch("cuda", dtype)


@pytest.mark.parametrize(
    ("pool", "strides"),
    [(nn.MaxPool2d((2, 3)), (64, 1, 16, 4)), (nn.MaxPool2d(2, dilation=2), (64, 1, 16, 4)), (POOLS[0], (64, 16, 4, 1))],
)
def test_other_pooling_stays_with_pytorch(pool, strides):
    assert supported_window(vars(pool), (1, 4, 4, 4), strides, torch.float32) is None


@pytest.mark.gpu
def test_own_pooling_in_a_step(repeatable_kernels):
    net = Net(
        lambda m, x: m.head(torch.cat([m.largest(y := m.stem(x).relu()), m.mean(y)], 1)),
        stem=conv(2, 8),
        largest=nn.MaxPool2d(3, 1, 1),
        mean=nn.AvgPool2d(3, 1, 1),
        head=head(16),
    )
    _, compiled = assert_trains_like_eager(net, "cuda", "branch-parallel+own-pooling", precision="bf16")
    pools = {operation.name for operation in compiled.tape.operations if "pool" in operation.name}
    backward = "avg_pool2d_backward" if pytorch_bugs_in(compiled.tape) else "average_pool_backward"
    assert pools == {"max_pool", "max_pool_backward", "average_pool", backward}


@pytest.mark.parametrize("schedule", ["branch-parallel", "pipelined", "batch-parallel"])
def test_bucketed_casts_keep_the_result(device, schedule, repeatable_kernels):
    _, compiled = assert_trains_like_eager(two_branches(), device, f"{schedule}+bucketed-casts", precision="bf16")
    buckets = [len(op.creates) for op in compiled.tape.operations if op.creates and op.origin.phase == "forward"]
    assert buckets == [3, 5 + compiled.fragments]  # Eight parameters, and each fragment's images.
