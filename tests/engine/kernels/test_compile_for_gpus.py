"""Compile every Triton kernel for each supported GPU architecture, and check its shared memory. No GPU is needed."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lanework.engine import kernels
from lanework.engine.kernels import launching
from lanework.engine.kernels.chains.definitions import MAX_ROW_LENGTH
from lanework.engine.kernels.channelwise import batch_norm, biases, group_norm, sums
from lanework.engine.kernels.convolution import depthwise, pointwise, stem
from lanework.engine.kernels.matmul import batched
from lanework.engine.kernels.optimizers import casts, updates
from lanework.engine.kernels.pooling import operators as pooling
from lanework.engine.kernels.transformer import attention, cross_entropy, gelu, layer_norm
from tests.engine.kernels.chain_steps import FunctionStep, rotary, tanh_gelu, written_out_rms_norm

triton = pytest.importorskip("triton")

from tests.engine.kernels.fake_gpu import Gpu, compiling_for  # noqa: E402

# An L4 or RTX 4090 (sm_89) gets the same PTX as an RTX 3060, and has as much shared memory.
GPUS = {
    "A100": Gpu(capability=80, sm_count=108, shared_kib=163),
    "RTX 3060": Gpu(capability=86, sm_count=28, shared_kib=99),
    "H100": Gpu(capability=90, sm_count=132, shared_kib=227),
    "B200": Gpu(capability=100, sm_count=148, shared_kib=227),
    "RTX 5060": Gpu(capability=120, sm_count=30, shared_kib=99),
}
LARGE_KERNELS = {"stem_convolution", "stem_wgrad", "attention_query_gradient", "attention_key_gradients"}


# No kernel runs, so these tensors' memory is never touched.
def images(*sizes):
    return torch.empty(sizes, dtype=torch.bfloat16, memory_format=torch.channels_last)


def bf16(*sizes):
    return torch.empty(sizes, dtype=torch.bfloat16)


def launch_channelwise():
    x, vector = images(8, 64, 14, 14), torch.empty(64)
    batches = torch.empty((), dtype=torch.int64)
    batch_norm.batch_norm(x, x, vector, vector, vector, vector, batches, 0.1, 1e-5, "relu", x, vector, vector)
    batch_norm.batch_norm_backward([x], x, None, vector, vector, vector, vector, "silu", None, x, vector, vector)
    statistics = torch.empty(16, 64)
    group_norm.group_norm(x, [bf16(64), bf16(8, 64, 1, 1)], vector, vector, 32, 1e-5, "silu", x, statistics)
    group_norm.group_norm_backward(x, x, statistics, vector, vector, 32, "silu", x, x, statistics)
    sums.add_up([x, x], bf16(64), "relu", x)
    biases.sum_partial(torch.empty(48, 64), [vector, bf16(64)])


def launch_pooling():
    window = list(pooling.PoolWindow(size=2, stride=2, padding=0, count_include_pad=1))
    pooling.max_pool(images(8, 64, 14, 14), (8, 64, 7, 7), window)
    pooling.average_pool_backward(images(8, 64, 7, 7), (8, 64, 14, 14), window)


def launch_depthwise():
    x, window = images(8, 96, 4, 4), depthwise.DepthwiseWindow(size=3, stride=1, padding=1)
    depthwise.depthwise_convolution(x, torch.empty(9, 96), window, x)
    depthwise.depthwise_weight_gradient(x, x, window, bf16(96, 1, 3, 3))


def launch_pointwise():
    x, deep, weight, vector = images(8, 64, 4, 4), images(8, 256, 4, 4), bf16(256, 64, 1, 1), torch.empty(64)
    partial_sums = torch.empty(6, 64)
    pointwise.pointwise_convolution(deep, weight, x, partial_sums)
    pointwise.pointwise_input_gradient(deep, weight, [x], x, x, vector, None, vector, vector, "relu", x, partial_sums)


def launch_transformer():
    hidden = bf16(512, 1024)
    gelu.fast_gelu_backward(hidden, hidden, "gelu", hidden, torch.empty(16, 1024))
    logits, targets = bf16(8, 50264), torch.empty(8, dtype=torch.int64)
    logsumexp, scalar = torch.empty(8, 2), torch.empty(())
    cross_entropy.cross_entropy(logits, 50257, targets, -100, True, logsumexp, scalar, scalar)
    cross_entropy.cross_entropy_backward(logits, 50257, targets, -100, logsumexp, scalar, scalar, logits)
    # Shared memory peaks with the most fp32 inputs, at the longest rows that are prefetched, or the longest of all.
    for row_length in (1024, layer_norm.MAX_ROW_LENGTH):
        x, per_row, weight = torch.empty(512, row_length), torch.empty(512), torch.empty(row_length)
        gradients, partial_sums = [x] * layer_norm.MAX_TERMS, torch.empty(48, row_length)
        layer_norm.layer_norm_backward(gradients, x, per_row, per_row, weight, x, x, bf16(*x.shape), 3, partial_sums)


def launch_attention():
    """The widest heads and a mask need the most shared memory."""
    x, mask, logsumexp = bf16(1, 2, 64, 128), bf16(64, 64), torch.empty(1, 2, 64)
    attention.attention_backward(x, x, x, x, mask, x, logsumexp, True, 0.1, [x], [[0, 0, *x.stride()[:3]]] * 3)
    batched.batched_product(bf16(4, 49, 49), bf16(4, 49, 64), bf16(4, 49, 64))


def launch_optimizers():
    weights, gradients = [torch.empty(4096)], [bf16(4096)]
    settings = updates.UpdateSettings(weight_decay=0.01, momentum=0.9, beta1=0.9, beta2=0.999, eps=1e-8)
    updates.sgd_update(weights, gradients, weights, weights, 0.1, settings)
    updates.adam_update(weights, gradients, weights, weights, weights, torch.empty(2, 1), torch.empty(()), settings)
    casts.cast_all(weights, gradients)
    # With 16-bit weights, the default optimizers' arithmetic has the most conversions.
    settings, row = replace(settings, foreach_arithmetic=True, dynamic=True), torch.empty(8)
    in_bf16, in_fp16 = gradients, [torch.empty(4096, dtype=torch.float16)]
    updates.sgd_update(in_fp16, in_fp16, [None], in_fp16, row, settings)
    updates.adam_update(in_bf16, in_bf16, [None], in_bf16, in_bf16, torch.empty(2, 1), row, settings)


def launch_chains():
    """Generate and load the kernels of both passes: reductions of the longest rows, and copies in pieces."""
    shapes = [(9, MAX_ROW_LENGTH), (9, MAX_ROW_LENGTH), (MAX_ROW_LENGTH,)]
    FunctionStep(lambda *args: tanh_gelu(written_out_rms_norm(*args), 1), shapes, torch.half, sliced=False).rewritten()
    FunctionStep(rotary, [(2, 16, 3, 64), (16, 32), (16, 32)], torch.bfloat16, sliced=False).rewritten()


def launch_stem(*, only_largest):
    """These are the most weights, and the most filters, that the rule accepts. Each needs the most in one pass."""
    for window, filters in ((7, 64), (3, 128)):
        geometry = stem.StemGeometry((window, window), (2, 2), (window // 2, window // 2), (112, 112), filters)
        padded, output = bf16(2, *geometry.padded_images, 4), images(2, filters, 112, 112)
        weight = images(filters, 3, window, window)
        if window == 7 or not only_largest:
            stem.stem_convolution(padded, weight, bf16(filters), "relu", geometry, output)
        if filters == 128 or not only_largest:
            stem.stem_weight_gradient(padded, output, geometry, weight)


def all_kernel_names():
    """Return the `@triton.jit` functions that no other one calls."""
    defined, called = set(), set()
    for path in Path(kernels.__file__).parent.parent.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(function, ast.FunctionDef) and any("jit" in ast.unparse(d) for d in function.decorator_list):
                defined.add(function.name)
                called.update(ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call))
    return defined - called


@pytest.mark.parametrize("name", GPUS)
def test_every_kernel_compiles_and_fits_in_shared_memory(name, monkeypatch, tmp_path):
    gpu = GPUS[name]
    monkeypatch.setattr(launching, "sm_count", lambda device: gpu.sm_count)
    monkeypatch.setattr(launching, "supports_dependent_launch", lambda device: gpu.capability >= 90)
    # Optimising takes long and changes no shared memory. A cache of their own keeps such kernels out of real runs.
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiling_for(gpu) as driver:
        launch_channelwise()
        launch_pooling()
        launch_depthwise()
        launch_pointwise()
        launch_transformer()
        launch_attention()
        launch_optimizers()
        launch_chains()
        launch_stem(only_largest=gpu.capability not in (90, 100))

    assert {kernel.name for kernel in driver.loaded} == all_kernel_names() | {"chain_pointwise", "chain_reduce"}
    # Those kernels' tiles take more where Triton feeds the tensor cores from shared memory.
    smallest = min(other.shared_kib for other in GPUS.values())
    for kernel in driver.loaded:
        assert kernel.target.arch == gpu.capability
        assert kernel.shared <= 1024 * (gpu.shared_kib if kernel.name in LARGE_KERNELS else smallest), kernel.name
