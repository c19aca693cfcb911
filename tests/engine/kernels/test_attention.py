"""Attention's backward kernels and small batched products: where they are used, and whether they match PyTorch."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lanework.engine.kernels import registry
from lanework.engine.kernels.matmul import batched
from lanework.engine.kernels.transformer import attention
from lanework.engine.planning.placement import one_lane
from lanework.engine.rewrites import own_kernels
from lanework.engine.runtime.launcher import start_executor
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.verifier import verify
from tests.engine.kernels.chain_steps import FunctionStep
from tests.engine.kernels.own_steps import count_kinds, kernels_enabled
from tests.interpreter import in_interpreter
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net

attend = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float16).min


def heads_of(tokens, width=8):
    return tokens.unflatten(-1, (-1, width)).transpose(1, 2)


def stacked(qkv):
    """As in timm."""
    return attend(*(qkv * 1).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind())


def split(qkv, key_width=16, **options):
    """As in GPT-2 and Phi-3."""
    return attend(*map(heads_of, (qkv * 1).split([qkv.shape[-1] - 2 * key_width, key_width, key_width], -1)), **options)


def interleaved(qkv):
    """As in GPT-NeoX."""
    return attend(*heads_of(qkv * 1, 24).chunk(3, -1), is_causal=True)


def with_a_further_reader(qkv):
    query, key, value = map(heads_of, (qkv * 1).chunk(3, -1))
    return attend(query, key, value) * query


def with_a_fourth_part(qkv):
    *parts, gate = map(heads_of, (qkv * 1).chunk(4, -1))
    return attend(*parts) * gate


def masked(make_mask):
    def attend_with_mask(query, key, value):
        rows, columns = (torch.arange(tensor.shape[2], device=query.device) for tensor in (query, key))
        mask = make_mask(rows[:, None], columns[None, :])
        return attend(query, key, value, mask.to(query.dtype) if mask.is_floating_point() else mask)

    return attend_with_mask


def shapes(queries, keys=None, width=8, heads=2, key_heads=None, samples=1):
    key = (samples, key_heads or heads, keys or queries, width)
    return [(samples, heads, queries, width), key, key]


# With each, how many tensors the kernel's results are.
ATTENTIONS = {
    "partial blocks": (attend, shapes(70, width=24, heads=1), 3),
    "causal": (partial(attend, is_causal=True, scale=0.7), shapes(70, heads=1), 3),
    "cross-attention": (attend, shapes(5, 37, samples=2), 3),
    "grouped": (partial(attend, is_causal=True, enable_gqa=True), shapes(40, heads=4, key_heads=2), 3),
    "a sliding window": (masked(lambda rows, columns: (rows - columns).abs() < 3), shapes(37), 3),
    "padding": (masked(lambda rows, columns: torch.where(columns < 9, 0, LOWEST)), shapes(6, 16), 3),
    "rows without keys": (masked(lambda rows, columns: (columns <= rows) & (columns > 2)), shapes(16), 3),
    "stacked": (stacked, [(2, 9, 48)], 1),
    "split": (split, [(2, 9, 48)], 1),
    "split and grouped": (partial(split, key_width=8, enable_gqa=True), [(2, 9, 32)], 1),
    "interleaved": (interleaved, [(2, 9, 48)], 1),
    "one sample": (stacked, [(1, 9, 48)], 1),
    "a gradient has a further term": (with_a_further_reader, [(1, 9, 48)], 3),
    "joined with another gradient": (with_a_fourth_part, [(1, 9, 64)], 3),
}
PRODUCTS = {
    "windows": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, shapes(9, width=16), 6),
    "several tiles": (torch.bmm, [(2, 67, 9), (2, 9, 65)], 3),
    "a broadcast operand": (lambda x, y: torch.bmm(x, y.expand(3, -1, -1)), [(3, 9, 11), (1, 11, 10)], 3),
}


def rewritten(function, sizes, dtype=torch.float16, device="cpu"):
    step = FunctionStep(function, sizes, dtype, device, sliced=False)
    with (
        kernels_enabled() if device == "cpu" else nullcontext(),
        patch.object(attention, "sm_count", lambda device: 1),
        patch.object(batched, "sm_count", lambda device: 1),
    ):
        tape = own_kernels._with_rules(registry.TRANSFORMER, step.record(), correct_bugs=False)
    verify(tape)
    return step, tape


def assert_same_gradients(step, tape, tolerance):
    graph = operation_graph(tape)
    with start_executor(tape, graph, one_lane(graph)) as executor:
        actual = executor.run()
        for key, expected in step.run().items():
            error, norm = (actual[key].float() - expected).norm(), expected.float().norm()
            assert error <= tolerance * norm, (key, error, norm)


def assert_attention_matches(name, device="cpu"):
    function, sizes, result_count = ATTENTIONS[name]
    step, tape = rewritten(function, sizes, device=device)
    (backward,) = (operation for operation in tape.operations if operation.kind == "attention_backward")
    assert len(backward.creates) == result_count
    assert_same_gradients(step, tape, 2e-3)


def assert_products_match(name, device="cpu"):
    function, sizes, count = PRODUCTS[name]
    step, tape = rewritten(function, sizes, device=device)
    assert count_kinds(tape)["batched_product"] == count
    assert_same_gradients(step, tape, 2e-3)


def call_on(device, check, name):
    if device == "cuda":
        check(name, device)
    else:
        in_interpreter(check, name)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_s_gradients_are_pytorch_s(name, device):
    call_on(device, assert_attention_matches, name)


@pytest.mark.parametrize("name", PRODUCTS)
def test_batched_products_are_pytorch_s(name, device):
    call_on(device, assert_products_match, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        pytest.param(attend, shapes(197, width=64, samples=3), id="plain"),
        pytest.param(partial(attend, is_causal=True), shapes(600, width=128), id="causal"),
        pytest.param(attend, shapes(130, 77, width=40), id="cross-attention"),
        pytest.param(ATTENTIONS["rows without keys"][0], shapes(75, width=64), id="rows without keys"),
        pytest.param(masked(lambda rows, columns: torch.where(columns < 99, 0, -3e38)), shapes(128), id="padding"),
    ],
)
def test_the_kernels_continue_from_each_library_s_forward_pass(function, sizes, name):
    if name == "FLASH_ATTENTION" and "masked" in repr(function):
        pytest.skip("FlashAttention takes no mask.")
    with sdpa_kernel(getattr(SDPBackend, name)), patch.multiple(attention, needs_trial=lambda device: True):
        with patch.object(attention, "is_faster", after_a_real_trial):
            step, tape = rewritten(function, sizes, torch.bfloat16, "cuda")
        assert count_kinds(tape)["attention_backward"] == 1
        assert_same_gradients(step, tape, 8e-3)


def assert_left_padding_is_harmless(low, device="cpu"):
    """The first queries have no key to attend to, and the loss ignores them."""
    attend_with_mask = masked(lambda rows, columns: torch.where((columns <= rows) & (columns > 4), 0, low))
    dtype = torch.float16 if low == LOWEST else torch.bfloat16
    step, tape = rewritten(lambda *qkv: attend_with_mask(*qkv)[:, :, 5:], shapes(32, width=64), dtype, device)
    assert count_kinds(tape)["attention_backward"] == 1
    assert_same_gradients(step, tape, 8e-3)


def test_left_padding_is_harmless(device):
    call_on(device, assert_left_padding_is_harmless, LOWEST)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
@pytest.mark.parametrize("low", [-1e9, -1e30, torch.finfo(torch.bfloat16).min])
def test_left_padding_is_harmless_however_low_the_mask(low, backend):
    if (low, backend) == (-1e30, SDPBackend.EFFICIENT_ATTENTION):
        pytest.skip("PyTorch's own gradient is NaN here, so there is nothing to compare with.")
    with sdpa_kernel(backend):
        assert_left_padding_is_harmless(low, "cuda")


def after_a_real_trial(*arguments, is_faster=attention.is_faster):
    is_faster(*arguments)
    return True


@pytest.mark.parametrize(
    ("function", "sizes", "dtype"),
    [
        pytest.param(attend, shapes(9), torch.float32, id="fp32"),
        pytest.param(attend, shapes(9, width=12), torch.float16, id="unaligned heads"),
        pytest.param(attend, shapes(9, width=136), torch.float16, id="wide heads"),
        pytest.param(attend, shapes(2, 1000), torch.float16, id="long"),
        pytest.param(partial(attend, is_causal=True), shapes(5, 9), torch.float16, id="causal with unequal lengths"),
        pytest.param(masked(lambda rows, columns: rows * 0.1), shapes(9), torch.float16, id="one mask value per row"),
        pytest.param(torch.bmm, [(2, 16, 8), (2, 8, 24)], torch.float16, id="aligned products"),
        pytest.param(torch.bmm, [(2, 9, 9), (2, 9, 1)], torch.float16, id="products with a vector"),
        pytest.param(torch.bmm, [(2, 9, 9), (2, 9, 9)], torch.float32, id="fp32 products"),
    ],
)
def test_other_calls_stay_with_pytorch(function, sizes, dtype):
    step, tape = rewritten(function, sizes, dtype)
    assert count_kinds(tape) == count_kinds(step.record())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
def test_dropout_and_a_learned_mask_stay_with_pytorch(backend):
    with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        for function, sizes in ((partial(attend, dropout_p=0.1), shapes(16)), (attend, [*shapes(16), (16, 16)])):
            assert not count_kinds(rewritten(function, sizes, device="cuda")[1])["attention_backward"]


@with_simulated_gpu
def test_a_fused_step_uses_both_and_passes_its_check_with_nearly_equal_keys(device):
    def forward(m, images):
        tokens = m.entry(images.flatten(2).mT)[:, :9] + 2 * m.shared
        x = stacked(m.qkv(tokens))
        return m.out(((x @ x.mT).softmax(-1) @ x).flatten(1))

    torch.manual_seed(0)
    layers = {"entry": nn.Linear(2, 16), "qkv": nn.Linear(16, 48), "out": nn.Linear(2 * 9 * 8, 3)}
    with patch.object(batched, "sm_count", lambda device: 1):
        model = Net(forward, shared=nn.Parameter(torch.randn(16)), **layers)
        kinds = count_kinds(assert_fuses(model, device, precision="bf16").tape)
    assert (kinds["attention_backward"], kinds["batched_product"]) == (1, 6)
