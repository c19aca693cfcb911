"""Generated kernels: what they fuse, whether they agree with PyTorch, and whether the local check sees into them."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lanework.engine import Workload
from lanework.engine.checks.local_check import LocalCheck
from lanework.engine.checks.planted_errors import replaced_kernels, with_error
from lanework.engine.kernels.chains.indexing import Index, address_of, divide
from lanework.engine.kernels.tiling import Tiling, force_tiling
from lanework.engine.measure.kernel_calls import KernelCall
from lanework.engine.prediction.emulation.autocast import cuda_autocast_policies
from lanework.engine.rewrites.own_kernels import use_own_kernels, use_own_updates
from lanework.engine.tape.passes import boundary, split_passes
from tests.engine.kernels.chain_steps import (
    CASES,
    FunctionStep,
    on,
    random_function,
    rotary,
    tanh_gelu,
    written_out_rms_norm,
)
from tests.engine.kernels.own_steps import count_kinds, kernels_enabled, pretending_a_gpu
from tests.training import Net, make_trainer

pytest.importorskip("triton")


@given(st.integers(1, 12), st.integers(1, 12), st.lists(st.tuples(*[st.integers(1, 12)] * 4), min_size=1, max_size=4))
def test_the_text_of_an_index_computes_it(rows, columns, steps):
    index = address_of((Index.along("row", rows), Index.along("col", columns)), (columns, 1))
    expected = torch.arange(rows * columns).view(rows, columns)
    for divisor, high_stride, low_stride, offset in steps:
        index = address_of(divide(index, divisor), (high_stride - 1, low_stride), offset - 1)
        expected = expected // divisor * (high_stride - 1) + expected % divisor * low_stride + offset - 1
        actual = eval(str(index), {"row": torch.arange(rows)[:, None], "col": torch.arange(columns)})
        assert (expected == actual).all() and expected.max() < index.limit


def check_case(device, name):
    function, shapes, operation_count = CASES[name]
    small_tiles = Tiling(elements=256, warps=1, channels=8, reduce_per_sm=1)
    for dtype, tiling, tolerance in ((torch.float32, small_tiles, 2e-5), (torch.bfloat16, None, 2e-2)):
        with force_tiling(tiling):
            step = FunctionStep(function, shapes, dtype, device)
            tape = step.rewritten()
            assert len(tape.operations) <= operation_count, [operation.name for operation in tape.operations]
            step.assert_matches_eager(tape, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_chain_takes_few_kernels_and_matches_pytorch(device, name):
    on(device, check_case, name)


def check_random_functions(device):
    for seed in range(24):
        shape = random.Random(seed).choices([1, 2, 3, 4, 8, 9, 16, 24], k=1 + seed % 3)
        step = FunctionStep(random_function(seed), [shape], device=device, sliced=bool(seed % 2))
        step.assert_matches_eager(step.rewritten(), rtol=3e-4, atol=3e-4)


def test_random_views_and_operations_match_pytorch(device):
    on(device, check_random_functions)


def check_rounding(device):
    def rounding_error(x, y):
        product = x * y + x
        return product - product.bfloat16().float() + (x.half() * y.half() / x.half()).float()

    step = FunctionStep(rounding_error, [(9, 37), (9, 37)], device=device)
    tape = step.rewritten()
    assert set(count_kinds(tape)) == {"fused_chain"}, [op.name for op in tape.operations]
    step.assert_matches_eager(tape, rtol=0, atol=0)

    step = FunctionStep(lambda x: (x.detach() * 1).tanh() + x * 0, [(2, 4000)], device=device)
    with torch.no_grad():
        step.arguments[0].copy_(torch.logspace(-20, 4, 4000) * torch.tensor([[1], [-1]]))
    step.assert_matches_eager(step.rewritten(), rtol=4e-6, atol=0)


def test_arithmetic_gives_pytorchs_bits_and_tanh_is_accurate_at_every_scale(device):
    on(device, check_rounding)


def test_the_backward_pass_recomputes_what_autograd_saved():
    forward, *_ = FunctionStep(tanh_gelu, [(16, 32), (32,)], torch.bfloat16).rewritten().operations
    assert len(forward.results) == 1


def test_a_modules_backward_pass_does_not_recompute_from_a_tensor_that_the_script_may_have_changed():
    step = FunctionStep(lambda x: (x * 2).sin() * 3, [(4, 8)])
    tape = step.record()
    middle = [operation.origin.phase for operation in tape.operations].index("backward")
    operations = (*tape.operations[:middle], boundary([], [], ()), *tape.operations[middle:])
    with kernels_enabled():
        (forward,), (backward,) = split_passes(use_own_kernels(replace(tape, operations=operations)))
    assert {view.buffer for view in forward.argument("inputs")}.isdisjoint(view.buffer for view in backward.views())


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        pytest.param(torch.tanh, {"tanh", "tanh_backward"}, id="alone"),
        pytest.param(lambda x: torch.tan(x).detach().add_(1).tan() @ x.mT, {"tan", "add_", "mm"}, id="alone in place"),
        pytest.param(lambda x: x.double().neg().neg(), {"_to_copy", "neg"}, id="fp64"),
        pytest.param(lambda x: x.detach().pow(0.3).pow(7) * x, {"pow", "mul"}, id="other powers"),
    ],
)
def test_other_operations_stay_with_pytorch(function, kinds):
    assert set(count_kinds(FunctionStep(function, [(4, 8)]).rewritten())) == kinds


def decoder(layers, width=24, heads=3):
    """Llama's blocks, but with GPT-2's GELU and a bias before it. The loss takes 16-bit logits, as in nanoGPT."""

    def block_forward(m, x, update):
        normalized = written_out_rms_norm(x, update, m.first)
        x = x + update
        q, k, v = (layer(normalized).unflatten(-1, (heads, -1)) for layer in (m.q, m.k, m.v))
        q, k = (rotary(head, m.cos, m.sin) for head in (q, k))
        update = m.o(F.scaled_dot_product_attention(q, k, v.transpose(1, 2)).transpose(1, 2).flatten(2))
        normalized = written_out_rms_norm(x, update, m.second)
        return x + update, m.down(tanh_gelu(m.gate(normalized), 0.1) * m.up(normalized))

    def block():
        names = "q", "k", "v", "o", "gate", "up", "down"
        layer = Net(block_forward, **{name: nn.Linear(width, width, bias=name == "gate") for name in names})
        layer.first, layer.second = (nn.Parameter(1 + 0.3 * torch.randn(width)) for _ in range(2))
        layer.register_buffer("cos", torch.randn(5, 4))
        layer.register_buffer("sin", torch.randn(5, 4))
        return layer

    def forward(m, tokens):
        state = m.embedding(tokens), 0
        for layer in m.blocks:
            state = layer(*state)
        return m.out(state[0] + state[1])

    torch.manual_seed(0)
    blocks = nn.ModuleList(block() for _ in range(layers))
    model = Net(forward, embedding=nn.Embedding(7, width), blocks=blocks, out=nn.Linear(width, 7, bias=False))
    data = tuple(torch.randint(7, (2, 8, 5)))
    return Workload(model, data=data, loss=lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()))


def captured_decoder(device, layers):
    """Return the decoder's step with CUDA's casts, and its tape with Lanework's kernels."""
    with cuda_autocast_policies() if device == "cpu" else nullcontext():
        trainer, _ = make_trainer(decoder(layers), device, precision="bf16", batch=2)
        segment = trainer.capture().program.segments[0]
    with kernels_enabled() if device == "cpu" else nullcontext():
        return segment, use_own_kernels(segment.tape)


def test_a_decoder_has_no_unfused_chain_and_its_layers_share_kernels():
    _, tape = captured_decoder("cpu", layers=4)
    with pretending_a_gpu():
        kinds = count_kinds(use_own_updates(tape))
    assert not {"mul", "pow", "mean", "neg", "cat", "tanh", "_log_softmax"} & set(kinds)
    layers = {op.origin.layer for op in tape.operations if (op.kind, op.origin.phase) == ("mm", "forward")}
    assert layers & {"blocks.0.q", "blocks.0.k", "blocks.0.v"} == {"blocks.0.q"}  # They are merged.
    chains = [operation for operation in tape.operations if operation.kind == "fused_chain"]
    second, third = ({op.argument("generated") for op in chains if f"blocks.{n}" in op.origin.layer} for n in (1, 2))
    assert second == third and len(second) <= 8


def check_planted_errors(device):
    segment, tape = captured_decoder(device, layers=1)
    with segment.snapshot():
        segment.load(next(segment.batches()))
        local = LocalCheck(segment, tape.exact)
        check = local.check(tape)
        assert check.passed, check.message
        for position in replaced_kernels(tape):
            assert not local.check(with_error(tape, position, 0.05)).passed, tape.operations[position].label


def test_the_local_check_passes_a_decoder_and_finds_five_percent_in_any_one_kernel(device):
    on(device, check_planted_errors)


def check_benchmark_calls(device):
    function, shapes, _ = CASES["written-out RMSNorm"]
    chains = [op for op in FunctionStep(function, shapes, device=device).rewritten().operations if op.role]
    calls = list(map(KernelCall.of, chains))
    assert [call.tiling_key for call in calls] == ["chain rows", "chain rows and sums"]
    for call in calls:
        results = []
        buffers = call.random_buffers(torch.device(device))[0]
        for tiling in (None, Tiling(elements=64, warps=1, reduce_per_sm=2)):
            call.run(buffers, tiling)
            result = buffers[call.args[1][-1].buffer]
            results.append(torch.empty(0, device=device).set_(result.clone()))
            result.fill_(0)
        torch.testing.assert_close(*results)


def test_the_benchmark_can_run_a_chain_under_other_tilings(device):
    on(device, check_benchmark_calls)
