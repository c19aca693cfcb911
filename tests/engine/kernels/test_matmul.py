"""Merged sibling layers and padded products: where the rules apply, and whether the step still computes the same."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lanework.engine.kernels import registry
from lanework.engine.kernels.matmul import padding
from lanework.engine.kernels.optimizers import fused_optimizers
from lanework.engine.rewrites import own_kernels
from lanework.engine.tape.tape import Key
from tests.engine.kernels.own_steps import TinyStep, count_kinds, kernels_enabled, pretending_a_gpu
from tests.interpreter import in_interpreter
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net

SIZE = (2, 16, 5, 3)  # These images become 2 sequences of 15 tokens.
TOLERANCE = {"rtol": 1e-2, "atol": 5e-4}


def at_any_size():
    return patch.multiple(padding, _MIN_FLOPS=0, _MIN_FLOPS_PER_COPIED_ELEMENT=0)


def tokens_of(images):
    return images.permute(0, 2, 3, 1).flatten(1, 2)


def attend(m, x):
    q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (m.q, m.k, m.v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def with_siblings(body=attend, frozen=(), biased="qv", channels=16):
    def forward(m, images):
        x = m.entry(tokens_of(images)).float()
        return x + body(m, x)

    layers = {name: nn.Linear(16, 16, bias=name in biased).requires_grad_(name not in frozen) for name in "qkv"}
    return Net(forward, entry=nn.Linear(channels, 16), **layers)


def with_gradient_hook(m, x):
    half = x.half()
    branch = half.view_as(half)
    branch.register_hook(lambda gradient: gradient * 3)
    return m.q(branch) * m.k(half)


def with_changed_input(m, x):
    x = x.half()
    with torch.no_grad():
        gate = m.q(x)
    return gate * m.k(x.mul_(2))


def products_of(tape, phase):
    return sum(op.kind in ("mm", "addmm") and op.origin.phase == phase for op in tape.operations)


def restructured(build, **options):
    step = TinyStep(build, dtype=torch.float16, size=SIZE, **options)
    with kernels_enabled(), at_any_size():
        return step, step.rewritten(own_kernels.with_faster_library_calls)


# The counts include `entry`, which has one product in each pass.
@pytest.mark.parametrize(
    ("options", "forward", "backward"),
    [
        pytest.param({}, 2, 3, id="attention"),
        pytest.param({"biased": ""}, 2, 3, id="no biases"),
        pytest.param({"frozen": "k"}, 2, 3, id="a frozen layer"),
        pytest.param({"frozen": "qkv"}, 2, 2, id="all frozen"),
        pytest.param({"body": lambda m, x: F.silu(m.q(x)) * m.k(x)}, 2, 3, id="a gated unit"),
        pytest.param({"body": lambda m, x: m.q(x)[:, :1] * m.k(x)[..., 3:4]}, 2, 3, id="slices of the results"),
        pytest.param({"body": lambda m, x: m.q(x) * m.k(x).detach()}, 2, 3, id="a result without a gradient"),
        pytest.param({"body": with_gradient_hook}, 2, 5, id="a hook sees one gradient"),
        pytest.param({"body": lambda m, x: checkpoint(attend, m, x, use_reentrant=False)}, 2, 4, id="checkpointed"),
        pytest.param({"body": lambda m, x: m.q(x).relu_() * m.k(x)}, 3, 5, id="a result is changed in place"),
        pytest.param({"body": lambda m, x: m.q(x).flatten()[7:23] * m.k(x)}, 3, 5, id="a view crosses rows"),
        pytest.param({"body": lambda m, x: m.q(x) * m.k(x) * m.q(x.sin())}, 4, 7, id="a shared weight"),
        pytest.param({"body": with_changed_input}, 3, 3, id="the input changes in between"),
    ],
)
def test_siblings_are_merged_as_far_as_the_result_stays_the_same(options, forward, backward):
    step, tape = restructured(partial(with_siblings, **options))
    step.assert_replays(tape, steps=1, **TOLERANCE)
    assert (products_of(tape, "forward"), products_of(tape, "backward")) == (forward, backward)


@pytest.mark.parametrize("drops_gradients", [False, True])
def test_weight_gradients_are_merged_when_the_update_reads_them_in_16_bits(drops_gradients):
    """`accelerate` captures the update as Lanework's kernel, before any other rewrite."""
    step = TinyStep(with_siblings, dtype=torch.float16, size=SIZE, momentum=0.9)
    with pretending_a_gpu(inexact_updates=True), patch.object(registry, "UPDATES", [fused_optimizers.RULE]):
        tape = step.rewritten(
            own_kernels.use_own_updates, own_kernels.with_faster_library_calls, drops_gradients=drops_gradients
        )
    assert products_of(tape, "backward") == 3
    gradients = [tape.outputs[Key("gradient", f"{name}.weight")] for name in "qkv"]
    assert [view.offset for view in gradients] == ([0, 256, 512] if drops_gradients else [0, 0, 0])


def with_residual_use(m, x):
    product = x @ m.layer.weight.mT
    return (product + m.layer.bias.half()) * product


@pytest.mark.parametrize(
    ("body", "biased_products"),
    [
        pytest.param(lambda m, x: m.layer(x.transpose(0, 1)), 1, id="a transposed input"),
        pytest.param(lambda m, x: m.layer(x.transpose(0, 1)).relu_(), 1, id="the result is changed in place"),
        pytest.param(with_residual_use, 0, id="the product is read again"),
        pytest.param(lambda m, x: (x @ m.layer.weight)[..., :15, :15].mT + m.layer.bias.half()[:15], 0, id="by rows"),
        pytest.param(lambda m, x: x @ m.layer.weight + m.layer.bias, 0, id="an fp32 bias"),
    ],
)
def test_a_separate_bias_moves_into_its_product(body, biased_products):
    step, tape = restructured(lambda: Net(lambda m, images: body(m, tokens_of(images)), layer=nn.Linear(16, 16)))
    step.assert_replays(tape, steps=1, **TOLERANCE)
    assert (count_kinds(step.record())["addmm"], count_kinds(tape)["addmm"]) == (0, biased_products)


def language_model(width=16, classes=21, bias=True, after=lambda logits: logits):
    def forward(m, images):
        logits = after(m.head(m.entry(tokens_of(images)).tanh())).float().flatten(0, 1)
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device) % classes, ignore_index=2)

    return Net(forward, entry=nn.Linear(16, width), head=nn.Linear(width, classes, bias=bias))


def is_aligned(product):
    return all(max(matrix.strides) % 8 == 0 for matrix in (*product.args[-2:], product.results[0]))


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"width": 13}, {"width": 13, "classes": 16}, {"after": nn.ReLU(True)}], ids=str
)
def test_every_padded_product_is_aligned_and_gives_the_same_result(options):
    step, tape = restructured(partial(language_model, **options))
    assert all(is_aligned(operation) for operation in tape.operations if operation.kind in ("mm", "addmm"))
    step.assert_replays(tape, steps=1, **TOLERANCE)


def test_a_small_product_is_not_padded():
    step = TinyStep(language_model, dtype=torch.float16, size=SIZE)
    with kernels_enabled():
        assert "constant_pad_nd" not in count_kinds(step.rewritten(own_kernels.with_faster_library_calls))


def assert_no_copies_are_left(device):
    """The weights are cast straight into their stacks, and cross-entropy reads and writes padded logits."""
    for build, copies in ((with_siblings, {"cat"}), (language_model, {"constant_pad_nd", "clone"})):
        step = TinyStep(build, device, dtype=torch.float16, size=SIZE, momentum=0.9)
        with at_any_size():
            tape = step.rewritten(drops_gradients=True)
        assert not any(op.kind in copies and op.origin.phase != "backward" for op in tape.operations)
        assert not any("pad" in op.name for op in tape.operations)
        weights = (view for key, view in tape.outputs.items() if key.kind == "gradient" and "weight" in key.name)
        assert all(view.dtype == torch.float16 for view in weights)
        step.assert_replays(tape, steps=2, check_dtype=False, **TOLERANCE)


def check_in_interpreter():
    with pretending_a_gpu(inexact_updates=True):
        assert_no_copies_are_left("cpu")


def test_own_kernels_absorb_the_copies_in_the_interpreter():
    in_interpreter(check_in_interpreter)


@pytest.mark.gpu
def test_own_kernels_absorb_the_copies():
    assert_no_copies_are_left("cuda")


@with_simulated_gpu
def test_merged_and_padded_products_fuse(device):
    def gated(m, x):
        return F.silu(m.q(x)) * m.k(x) + m.v(x)

    body = with_siblings(gated, channels=2)
    model = Net(lambda m, images: m.head(m.body(images[..., :3, :3]).mean(1)), body=body, head=nn.Linear(16, 10))
    with at_any_size():
        tape = assert_fuses(model, device, precision="bf16").tape
    products = [operation for operation in tape.operations if operation.kind in ("mm", "addmm")]
    assert len(products) == 8 and all(map(is_aligned, products))
    assert not {"cat", "constant_pad_nd"} & set(count_kinds(tape))
