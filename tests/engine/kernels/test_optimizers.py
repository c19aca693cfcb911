"""The trial that decides whether the update kernels may replace PyTorch's, run with the kernels themselves."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from lanework.engine.capture.optimizers import support
from lanework.engine.capture.optimizers.group_config import GroupConfig
from lanework.engine.capture.optimizers.recorded import RecordedUpdate
from lanework.engine.kernels.optimizers import fused_optimizers
from lanework.engine.kernels.optimizers.trial import TrialOutcome
from lanework.engine.rewrites.own_kernels import use_own_updates
from tests.engine.kernels.own_steps import TinyStep, count_kinds, kernels_enabled, residual
from tests.interpreter import in_interpreter

triton = pytest.importorskip("triton")
CPU = torch.device("cpu")


def trial_outcome(make_optimizer):
    optimizer = make_optimizer([torch.zeros(1)])
    return support._try_kernels.__wrapped__(GroupConfig.of(optimizer, optimizer.param_groups[0]), CPU)


def weights_after_steps(make_optimizer, *, recorded):
    """The 14 weights fill three buckets. The first step is the optimizer's own, since it creates the state."""
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(size)) for size in (1025, *range(1, 14))]
    optimizer = make_optimizer(weights)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.03 * (step + 1)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        if recorded and step > 0:
            update = RecordedUpdate(optimizer, weights)
            update.load()
            update.apply({weight: weight.grad for weight in weights})
            update.count()
        else:
            optimizer.step()
    return weights, list(optimizer.state.values())


def check_trials_in_interpreter():
    from triton.runtime.interpreter import InterpreterBuilder

    def multiply_then_add(builder, x, y, z):
        return builder.create_fadd(builder.create_fmul(x, y), z)

    sgd = partial(SGD, momentum=0.9, weight_decay=0.1, nesterov=True)
    with kernels_enabled():
        # The kernel needs a fused multiply-add to round as PyTorch does, and the trial can tell.
        with patch.object(InterpreterBuilder, "create_fma", multiply_then_add):
            assert trial_outcome(sgd) is TrialOutcome.ROUNDS_DIFFERENTLY
        assert trial_outcome(sgd) is TrialOutcome.BIT_IDENTICAL
        actual, expected = (weights_after_steps(sgd, recorded=recorded) for recorded in (True, False))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

        # The kernels follow CUDA's Adam, which multiplies in another order than the CPU's.
        for adam in (AdamW, partial(AdamW, fused=True)):
            actual, expected = (weights_after_steps(adam, recorded=recorded) for recorded in (True, False))
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
        assert trial_outcome(AdamW) is TrialOutcome.ROUNDS_DIFFERENTLY
        tape = TinyStep(residual, optimizer=AdamW).rewritten(use_own_updates)
        assert count_kinds(tape)["_fused_adamw_"] == 1


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "NO AVX", reason="needs a CPU with fused multiply-add")
def test_the_trial_compares_the_kernels_with_pytorch_in_the_interpreter():
    in_interpreter(check_trials_in_interpreter)


@pytest.mark.parametrize(("behaviour", "replaced"), [("identical", True), ("one bit off", False), ("too large", False)])
def test_the_fused_optimizer_is_replaced_only_if_the_trial_passes(behaviour, replaced, monkeypatch):
    def kernel(weights, gradients, cast, momentum_buffers, lr, settings):
        if behaviour == "too large":
            raise triton.OutOfResources(2, 1, "shared memory")
        options = {name: getattr(settings, name) for name in ("weight_decay", "momentum", "dampening", "nesterov")}
        torch._fused_sgd_(weights, gradients, momentum_buffers, lr=lr, maximize=False, is_first_step=False, **options)
        if behaviour == "one bit off":
            weights[0][0] = weights[0][0].nextafter(weights[0][0] + 1)

    monkeypatch.setattr(fused_optimizers, "sgd_update", kernel)
    with kernels_enabled():
        kinds = count_kinds(TinyStep(residual, momentum=0.7).rewritten(use_own_updates))
    assert ("sgd_update" in kinds, "_fused_sgd_" in kinds) == (replaced, not replaced)
