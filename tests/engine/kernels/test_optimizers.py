"""The update kernels against PyTorch's optimizers, and the trial that decides whether they may replace those."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.overrides import TorchFunctionMode

from lanework.engine.capture.optimizers import support
from lanework.engine.capture.optimizers.group_config import GroupConfig
from lanework.engine.capture.optimizers.recorded import RecordedUpdate
from lanework.engine.kernels.layouts import DTYPES_16_BIT
from lanework.engine.kernels.optimizers import fused_optimizers
from lanework.engine.kernels.optimizers.trial import TrialOutcome, compare_updates
from lanework.engine.kernels.optimizers.updates import UpdateSettings
from lanework.engine.rewrites.own_kernels import use_own_updates
from tests.engine.kernels.own_steps import TinyStep, count_kinds, kernels_enabled, residual
from tests.interpreter import in_interpreter
from tests.training import Net

triton = pytest.importorskip("triton")
CPU = torch.device("cpu")
THREE_BUCKETS = [(size, torch.float32) for size in (1025, *range(1, 14))]
MIXED_DTYPES = [(1025, torch.bfloat16), (7, torch.float32), (1000, torch.float16), (5, torch.bfloat16)]
FOREACH_OPTIMIZERS = {
    "sgd": partial(SGD, momentum=0.9, weight_decay=0.1, nesterov=True, foreach=True),
    "adam": partial(Adam, betas=(0.4, 0.95), weight_decay=0.1, foreach=True),
    "adamw": partial(AdamW, weight_decay=0.3, foreach=True),
}
FUSED_OPTIMIZERS = {
    "fused sgd": partial(SGD, momentum=0.9, weight_decay=0.1, nesterov=True, fused=True),
    "fused adamw": partial(AdamW, fused=True),
}
needs_fma = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "NO AVX", reason="needs a CPU with fused multiply-add"
)


class CudaForeachArithmetic(TorchFunctionMode):
    """Compute each `_foreach_*` operation on a CPU as CUDA does: in fp32, rounding only its result to 16 bits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not function.__name__.startswith("_foreach_"):
            return function(*args, **kwargs or {})
        name = function.__name__.removeprefix("_foreach_")
        results = []
        for index, first in enumerate(args[0]):
            operands = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
            x, *others = (value.float() if torch.is_tensor(value) else value for value in operands)
            if name in ("addcmul_", "addcdiv_"):
                y, z, scalar = others
                result = x.add(y * z if name == "addcmul_" else y / z, alpha=scalar)
            elif name == "sqrt":  # The CPU's fp32 square root may be off by one bit.
                result = x.double().sqrt().float()
            else:
                result = getattr(x, name.rstrip("_"))(*others, **kwargs or {})
            results.append(first.copy_(result) if name.endswith("_") else result.to(first.dtype))
        return results


def trial_outcome(make_optimizer, device=CPU, dtype=torch.float32):
    optimizer = make_optimizer([torch.zeros(1, device=device)])
    return support._try_kernels.__wrapped__(GroupConfig.of(optimizer, optimizer.param_groups[0]), device, dtype)


def weights_after_steps(make_optimizer, sizes_and_dtypes=THREE_BUCKETS, device=CPU, steps=3, *, recorded):
    """The first step is the optimizer's own, since it creates the state."""
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(size, dtype=dtype, device=device)) for size, dtype in sizes_and_dtypes]
    optimizer = make_optimizer(weights)
    for step in range(steps):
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


@needs_fma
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


def check_mixed_dtypes_in_interpreter(name):
    run = partial(weights_after_steps, FOREACH_OPTIMIZERS[name], MIXED_DTYPES, steps=2)
    with kernels_enabled(), CudaForeachArithmetic():
        actual, expected = run(recorded=True), run(recorded=False)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@needs_fma
@pytest.mark.parametrize("name", FOREACH_OPTIMIZERS)
def test_16_bit_updates_round_after_each_foreach_operation_in_the_interpreter(name):
    in_interpreter(check_mixed_dtypes_in_interpreter, name)


def check_fused_rounding_in_interpreter(kind):
    operator = getattr(torch.ops.aten, kind).default
    settings = UpdateSettings(weight_decay=0.1, momentum=0.9, nesterov=True, beta1=0.9, beta2=0.99, eps=1e-8)
    step = partial(fused_optimizers._step_with_kernels, operator, 0.1, settings)
    torch.manual_seed(0)
    samples = torch.randn(5, 3, 200).bfloat16()
    samples[3] = torch.randint(16, (3, 200))  # Their squares are exact in bf16.
    expected = [tensor.bfloat16() for tensor in step(samples.float())]
    torch.testing.assert_close(step(samples), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["_fused_sgd_", "_fused_adamw_"])
def test_fused_16_bit_updates_round_only_what_they_store_in_the_interpreter(kind):
    in_interpreter(check_fused_rounding_in_interpreter, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FOREACH_OPTIMIZERS | FUSED_OPTIMIZERS)
def test_16_bit_updates_pass_the_trial_and_are_bit_identical_to_pytorch(name):
    """Millions of elements show a difference in the fp32 arithmetic, which rounding to 16 bits mostly hides."""
    make_optimizer, device = (FOREACH_OPTIMIZERS | FUSED_OPTIMIZERS)[name], torch.device("cuda", 0)
    sizes_and_dtypes = [*MIXED_DTYPES * 4, *((2**22 + 3, dtype) for dtype in DTYPES_16_BIT)]
    run = partial(weights_after_steps, make_optimizer, sizes_and_dtypes, device, steps=5)
    torch.testing.assert_close(run(recorded=True), run(recorded=False), rtol=0, atol=0, equal_nan=True)
    for dtype in DTYPES_16_BIT:
        assert trial_outcome(make_optimizer, device, dtype) is TrialOutcome.BIT_IDENTICAL, dtype


@pytest.mark.parametrize("differs_in", [None, torch.float32, torch.float16])
def test_a_16_bit_trial_must_pass_in_fp32_too_and_may_give_nan(differs_in):
    def update(samples):
        return [samples.sqrt()]

    def other_update(samples):
        return update(samples + 1 if samples.dtype == differs_in else samples)

    expected = TrialOutcome.ROUNDS_DIFFERENTLY if differs_in else TrialOutcome.BIT_IDENTICAL
    assert compare_updates(update, other_update, CPU, torch.float16) is expected


def with_16_bit_layers(dtype):
    """The fp32 convolution between the other two gets a fused call of its own from the optimizer."""

    def forward(m, x):
        return m.last(m.middle(m.first(x.to(dtype)).float()).to(dtype))

    first, middle, last = (nn.Conv2d(4, 4, 1) for _ in range(3))
    return Net(forward, first=first.to(dtype), middle=middle, last=last.to(dtype))


@pytest.mark.parametrize("passing", [{torch.float32}, {torch.float32, torch.bfloat16}], ids=["fp32", "both"])
def test_the_fused_optimizer_is_replaced_for_each_dtype_whose_trial_passes(passing):
    def try_kernels(kind, lr, settings, device, dtype):
        return TrialOutcome.BIT_IDENTICAL if dtype in passing else TrialOutcome.ROUNDS_DIFFERENTLY

    with kernels_enabled(), patch.object(fused_optimizers, "_try_kernels", try_kernels):
        tape = TinyStep(partial(with_16_bit_layers, torch.bfloat16), optimizer=AdamW).rewritten(use_own_updates)
    buckets = [{view.dtype for view in op.args[0]} for op in tape.operations if op.kind == "adam_update"]
    assert all(len(dtypes) == 1 for dtypes in buckets) and set.union(*buckets) == passing
    assert count_kinds(tape)["_fused_adamw_"] == 2 - len(passing)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES_16_BIT, ids=str)
@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": AdamW, "capturable": True}], ids=["sgd", "adamw"])
def test_a_replaced_fused_optimizer_is_bit_identical_with_16_bit_weights(options, dtype, repeatable_kernels):
    step = TinyStep(partial(with_16_bit_layers, dtype), "cuda", **options)
    tape = step.rewritten(use_own_updates)
    assert not any(kind.startswith("_fused") for kind in count_kinds(tape))
    step.assert_replays(tape, steps=3, rtol=0, atol=0, equal_nan=True)
