"""The activations that BatchNorm's kernels absorb: which are matched, and that both passes give PyTorch's values."""

from functools import partial

import pytest
import torch
from torch import nn

from lanework.engine.kernels import launching
from lanework.engine.kernels.channelwise.biases import partial_sums_shape, sum_rows
from lanework.engine.kernels.channelwise.sums import add_up
from lanework.engine.rewrites import own_kernels
from tests.engine.kernels.fake_gpu import Gpu, compiling_for
from tests.engine.kernels.own_steps import TinyStep, count_kinds, pretending_a_gpu
from tests.interpreter import in_interpreter
from tests.training import Net

ACTIVATIONS = {"relu6": nn.ReLU6, "hardswish": nn.Hardswish, "silu": nn.SiLU, 0.2: partial(nn.LeakyReLU, 0.2)}


def network(activation):
    """The activation follows a BatchNorm, a residual add and a bias. The weights take its input past ±3 and 6."""
    norms = {name: nn.BatchNorm2d(8) for name in ("first", "second")}
    for norm in norms.values():
        nn.init.normal_(norm.weight, 4, 1)

    def forward(m, x):
        x = activation(m.first(m.entry(x)))
        return activation(m.exit(activation(m.second(m.middle(x)) + x))) / 16

    layers = {"entry": nn.Conv2d(4, 8, 1, bias=False), "middle": nn.Conv2d(8, 8, 1, bias=False)}
    return Net(forward, exit=nn.Conv2d(8, 8, 1), **layers, **norms)


def step_and_tape(activation, device="cpu"):
    step = TinyStep(partial(network, activation), device)
    return step, step.rewritten(own_kernels.use_own_kernels)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("function", ACTIVATIONS)
def test_batch_norm_absorbs_the_activation_and_recomputes_its_input(function, inplace):
    with pretending_a_gpu():
        _, tape = step_and_tape(ACTIVATIONS[function](inplace=inplace))
    forward, backward = (
        next(op for op in tape.operations if (op.kind, op.origin.layer) == (kind, "first"))
        for kind in ("batch_norm", "batch_norm_backward")
    )
    assert forward.argument("activation") == backward.argument("activation") == function
    assert backward.argument("saved") is None


@pytest.mark.parametrize(
    "activation", [nn.Hardtanh(), nn.Hardtanh(0, 4), nn.LeakyReLU(-0.5), nn.Threshold(1, 0)], ids=str
)
def test_other_limits_and_slopes_stay_with_pytorch(activation):
    with pretending_a_gpu():
        _, tape = step_and_tape(activation)
    assert count_kinds(tape)["batch_norm"] == 2
    assert not any(operation.argument("activation") for operation in tape.operations)


def check_steps(device):
    for function, inplace in (("relu6", True), ("hardswish", False), (0.2, True), (0.2, False)):
        step, tape = step_and_tape(ACTIVATIONS[function](inplace=inplace), device)
        step.assert_replays(tape, steps=1, rtol=1e-3, atol=1e-4)


def check_values_at_the_jumps(device):
    values = torch.tensor([-9, -3.002, -3, -2.998, -1, 0, 1, 2.998, 3, 3.002, 5.996, 6, 6.004, 9, torch.inf, torch.nan])
    values = values.to(device, torch.float16).view(2, 8)
    partial_sums = torch.empty(partial_sums_shape(values.shape, values.device), device=device)
    for function in ("relu6", "hardswish", 0.2):
        expected = ACTIVATIONS[function]()(leaf := values.clone().requires_grad_())
        result, derivative = torch.empty_like(values), torch.empty_like(values)
        add_up([values], None, function, result)
        sum_rows([torch.ones_like(values)], values, function, derivative, partial_sums)
        torch.testing.assert_close(result, expected.detach(), equal_nan=True)
        is_number = ~values.isnan()
        torch.testing.assert_close(derivative[is_number], torch.autograd.grad(expected.sum(), leaf)[0][is_number])


def check_in_interpreter():
    with pretending_a_gpu():
        check_steps("cpu")
        check_values_at_the_jumps("cpu")


def test_the_kernels_match_pytorch_in_the_interpreter():
    in_interpreter(check_in_interpreter)


@pytest.mark.gpu
def test_the_kernels_match_pytorch_on_a_gpu(without_tf32):
    check_steps("cuda")
    check_values_at_the_jumps("cuda")


def test_each_activation_compiles_for_a_gpu(monkeypatch, tmp_path):
    gpu = Gpu(capability=90, sm_count=132, shared_kib=227)
    monkeypatch.setattr(launching, "sm_count", lambda device: gpu.sm_count)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    rows = torch.empty(64, 64, dtype=torch.bfloat16)
    with compiling_for(gpu) as driver:
        for function in ("relu6", "hardswish", 0.2):
            add_up([rows], None, function, rows)
            sum_rows([rows], rows, function, rows, torch.empty(partial_sums_shape(rows.shape, rows.device)))
    assert len(driver.loaded) == 6
