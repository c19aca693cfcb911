from dataclasses import replace

import numpy as np
import pytest
import torch

from lanework.engine.prediction.cost_model import predict_costs
from lanework.engine.prediction.fitted_model import MODEL_FILE, shipped_model
from lanework.engine.prediction.library_calls import copied_bytes, library_calls
from lanework.engine.prediction.signatures import OperationSignature
from lanework.engine.prediction.trees import BoostedTrees
from lanework.engine.rewrites.split_gradients import split_weight_gradients
from lanework.engine.tape.tape import ExternKernel, Operation, Origin, Tape, View, flatten_results, map_leaves

aten = torch.ops.aten


def meta(*sizes, dtype=torch.float32, channels_last=False):
    tensor = torch.empty(sizes, dtype=dtype, device="meta")
    return tensor.contiguous(memory_format=torch.channels_last) if channels_last else tensor


def operation(operator, *args):
    buffers = iter(range(1000))
    views = map_leaves(args, torch.Tensor, lambda tensor: View.of(tensor, next(buffers)))
    results = tuple(None if t is None else View.of(t, next(buffers)) for t in flatten_results(operator(*args)))
    allocates = tuple(view.buffer for view in results if view)
    return Operation(operator, views, {}, results, allocates, Origin("layer", "forward"))


def tape_of(*operations):
    inputs = {view.buffer: view.byte_range[1] for operation in operations for view in operation.views()}
    results = {view.buffer: view.byte_range[1] for operation in operations for view in operation.results if view}
    storages = {buffer: torch.UntypedStorage(size, device="meta") for buffer, size in inputs.items()}
    return Tape(torch.device("cuda", 0), operations, inputs | results, storages, {}, {})


def cost_of(operator, *args):
    (cost,) = predict_costs(tape_of(operation(operator, *args)))
    return cost


def convolution_backward(input_is_channels_last):
    gradient = meta(32, 64, 56, 56, dtype=torch.bfloat16, channels_last=True)
    images = meta(32, 32, 56, 56, dtype=torch.bfloat16, channels_last=input_is_channels_last)
    weight = meta(64, 32, 3, 3, dtype=torch.bfloat16, channels_last=True)
    options = [64], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, True]
    return operation(aten.convolution_backward.default, gradient, images, weight, *options)


@pytest.mark.parametrize("side", [4096, 65_536])  # The second is far beyond anything that was fitted.
@pytest.mark.parametrize(("dtype", "flops_per_us"), [(torch.bfloat16, 815e6), (torch.float32, 51e6)])
def test_a_large_product_runs_near_the_peak_rate(side, dtype, flops_per_us):
    matrix = meta(side, side, dtype=dtype)
    cost = cost_of(aten.mm.default, matrix, matrix)
    assert 0.8 < cost.time_us / (2 * side**3 / flops_per_us) < 1.6
    assert cost.fill > 0.8 and cost.familiar


@pytest.mark.parametrize("operator", [aten.relu.default, aten.hardswish.default, aten.acosh.default])
@pytest.mark.parametrize("elements", [2**26, 2**32])
def test_a_large_elementwise_operation_runs_near_the_bandwidth(operator, elements):
    cost = cost_of(operator, meta(elements // 1024, 1024))
    assert 0.8 < cost.time_us / (8 * elements / 4.17e6) < 1.6
    assert cost.familiar  # No fitted network calls acosh, but it is like other elementwise operators.


@pytest.mark.parametrize("batch", [64, 8192])
def test_a_large_convolution_runs_near_the_peak_rate(batch):
    images, weight = (
        meta(n, 512, side, side, dtype=torch.bfloat16, channels_last=True) for n, side in ((batch, 28), (512, 3))
    )
    cost = cost_of(aten.convolution.default, images, weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    assert 0.8 < cost.time_us / (2 * 9 * 512 * images.numel() / 815e6) < 1.8


def test_a_small_operation_costs_a_launch_and_leaves_the_gpu_empty():
    cost = cost_of(aten.add.Tensor, meta(32, 10), meta(32, 10))
    assert 0.5 < cost.time_us < 3 and cost.fill < 0.05 and cost.kernels == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("operator", "args"),
    [
        (aten.relu.default, [meta(0, 4)]),
        (aten.sum.default, [meta()]),
        (aten._softmax.default, [meta(4, 0), 1, False]),
        (aten.cumsum.default, [meta(), 0]),
        (aten.mm.default, [meta(0, 4), meta(4, 0)]),
        (aten.bmm.default, [meta(2, 3, 0), meta(2, 0, 3)]),
        (aten.convolution.default, [meta(0, 3, 8), meta(4, 3, 3), None, [1], [0], [1], False, [0], 1]),
        (aten.avg_pool2d.default, [meta(3, 8, 8), [2]]),
        (aten._foreach_norm.Scalar, [[meta(0), meta(5)]]),
        (aten._foreach_mul.Tensor, [[meta(3), meta(5)], meta()]),
        (aten.repeat_interleave.self_int, [meta(3, 2), 2, -1]),
        (aten.native_layer_norm.default, [meta(5), [5], None, None, 1e-5]),
    ],
)
def test_empty_and_unusual_tensors_have_a_small_finite_cost(operator, args):
    cost = cost_of(operator, *args)
    assert 0 < cost.time_us < 100 and 0 <= cost.fill <= 1 and 0 <= cost.active_sms <= 1


def test_unknown_operators_and_data_types_are_unfamiliar():
    assert not cost_of(aten.linalg_inv_ex.default, meta(8, 64, 64)).familiar
    assert not cost_of(aten.mm.default, *[meta(64, 64, dtype=torch.float64)] * 2).familiar
    assert cost_of(aten.reciprocal.default, meta(dtype=torch.float64)).familiar  # As in every fp16 step.
    relu = operation(aten.relu.default, meta(64))
    names = ("relu", "sum", "convolution", "_cudnn_rnn", "my_group_norm")  # Whatever its name, it is another kernel.
    own = [
        replace(relu, operator=ExternKernel(name, print, ("x", "kernel_size")), args=(*relu.args, 3)) for name in names
    ]
    assert [cost.familiar for cost in predict_costs(tape_of(relu, *own))] == [True] + [False] * len(names)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "dtype", "is_erratic"),
    [
        (18, 18, 1, torch.bfloat16, True),
        (64, 36, 1, torch.float16, True),
        (16, 24, 1, torch.bfloat16, False),
        (3, 64, 1, torch.bfloat16, False),
        (18, 18, 18, torch.bfloat16, False),
        (18, 18, 1, torch.float32, False),
    ],
)
def test_16_bit_convolutions_with_unaligned_channels_are_erratic(inputs, outputs, groups, dtype, is_erratic):
    images, weight = meta(8, inputs, 32, 32, dtype=dtype), meta(outputs, inputs // groups, 3, 3, dtype=dtype)
    cost = cost_of(aten.convolution.default, images, weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], groups)
    assert cost.is_erratic == is_erratic


def test_a_whole_backward_pass_costs_as_much_as_its_split_parts():
    whole = tape_of(convolution_backward(input_is_channels_last=True))
    parts = predict_costs(split_weight_gradients(whole))
    assert len(parts) == 3
    assert predict_costs(whole)[0].time_us == pytest.approx(sum(part.time_us for part in parts))


def test_an_input_in_the_other_memory_format_is_copied():
    signature = OperationSignature.of(convolution_backward(input_is_channels_last=False))
    kinds = [call.kind for call in library_calls(signature)]
    assert kinds == ["clone", "convolution_backward", "convolution_backward", "sum"]
    assert copied_bytes(signature) == 32 * 32 * 56 * 56 * 2


def test_trees_add_the_leaves_that_a_row_reaches():
    # The first tree is `x0 > 1 ? (x1 > 5 ? 30 : 20) : 10`, and the second is the constant 0.5.
    trees = BoostedTrees(
        roots=np.int32([0, 5]),
        features=np.int8([0, -1, 1, -1, -1, -1]),
        values=np.float32([1, 10, 5, 20, 30, 0.5]),
        right_offsets=np.uint8([2, 0, 2, 0, 0, 0]),
    )
    assert trees.predict(np.float32([[1, 9], [2, 5], [2, 6]])).tolist() == [10.5, 20.5, 30.5]


def test_the_model_is_small_plain_data_from_many_networks():
    assert MODEL_FILE.stat().st_size <= 2_000_000
    with np.load(MODEL_FILE, allow_pickle=False) as arrays:
        assert all(arrays[name].dtype != object for name in arrays)
    assert len(shipped_model().header.networks) >= 60
