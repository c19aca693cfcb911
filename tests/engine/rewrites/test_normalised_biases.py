"""Which biases fusion leaves out before a BatchNorm, and that the gradients and running statistics stay eager's."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from lanework.engine.rewrites.fusion.normalised_biases import drop_normalised_biases
from lanework.engine.tape.tape import Origin
from tests.engine.kernels.own_steps import count_kinds
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net, conv, head, traced_passes

aten = torch.ops.aten


def normalised(m, x):
    return m.norm(m.a(x))


def normalised_together(m, x):
    first, second = m.a(x), m.b(x)
    return m.norm(first) * m.norm(second)


def with_penalty(m, x):
    result = normalised(m, x)
    return result + torch.autograd.grad(result.sin().sum(), m.a.weight, create_graph=True)[0].square().sum()


# A forward function, the BatchNorm, and how many biases can be left out.
CASES = {
    "plain": (normalised, nn.BatchNorm2d(4), 1),
    "high momentum": (normalised, nn.BatchNorm2d(4, momentum=0.9), 1),
    "no running statistics": (normalised, nn.BatchNorm2d(4, track_running_stats=False), 1),
    "shared BatchNorm": (normalised_together, nn.BatchNorm2d(4), 2),
    "checkpointed": (lambda m, x: checkpoint(normalised, m, x, use_reentrant=False).sin(), nn.BatchNorm2d(4), 2),
    "momentum of one": (normalised, nn.BatchNorm2d(4, momentum=1.0), 0),
    "evaluation mode": (normalised, nn.BatchNorm2d(4).eval(), 0),
    "skip connection": (lambda m, x: m.norm(y := m.a(x)) + y, nn.BatchNorm2d(4), 0),
    "activation first": (lambda m, x: m.norm(m.a(x).relu_()), nn.BatchNorm2d(4), 0),
    "second derivative": (with_penalty, nn.BatchNorm2d(4), 0),
}


def count_without_bias(graph):
    return sum(node.args[2] is None for node in graph.find_nodes(op="call_function", target=aten.convolution.default))


@pytest.mark.parametrize("name", CASES)
def test_the_gradients_and_running_statistics_are_eager_s(name):
    forward, norm, dropped = CASES[name]
    torch.manual_seed(0)
    model = Net(forward, a=conv(2), b=nn.ConvTranspose2d(2, 4, 3, padding=1), norm=copy.deepcopy(norm))
    images = torch.randn(3, 2, 6, 6).contiguous(memory_format=torch.channels_last)
    passes, traced = traced_passes(model, images)
    before = count_without_bias(traced.module.graph)
    drop_normalised_biases(traced.module.graph, traced.origins)
    traced.module.recompile()
    assert count_without_bias(traced.module.graph) - before == dropped

    start = copy.deepcopy(model.state_dict())
    expected = passes(), copy.deepcopy(model.state_dict())
    model.load_state_dict(start)
    with torch.no_grad():
        torch.testing.assert_close((traced.module(*traced.inputs), model.state_dict()), expected)


def test_cudnn_s_batch_norm_is_matched_too():
    graph = fx.Graph()
    images, weight, bias, scale, mean, variance, gradient = map(graph.placeholder, "abcdefg")
    convolution = graph.call_function(aten.convolution.default, (images, weight, bias, [1], [0], [1], False, [0], 1))
    convolution.meta["val"] = torch.empty(2, 4, 6, 6, memory_format=torch.channels_last)
    mean.meta["val"] = torch.empty(4)
    norm = graph.call_function(aten.cudnn_batch_norm.default, (convolution, scale, scale, mean, variance, True, 0.2, 0))
    saved_mean, rstd, reserve = (fx.Proxy(norm)[index].node for index in (1, 2, 3))
    backward_arguments = convolution, gradient, scale, mean, variance, saved_mean, rstd, 0, reserve
    graph.call_function(aten.cudnn_batch_norm_backward.default, backward_arguments)
    drop_normalised_biases(graph, {norm.name: Origin("norm", "forward")})
    assert convolution.args[2] is None
    assert (norm.prev.target, norm.prev.args, norm.prev.kwargs) == (aten.add_.Tensor, (mean, bias), {"alpha": 0.25})


@with_simulated_gpu
def test_no_kernel_goes_over_the_images_between_a_convolution_and_its_batch_norm(device):
    torch.manual_seed(0)
    model = nn.Sequential(conv(2, 8), nn.BatchNorm2d(8), nn.ReLU(), conv(8, 8), nn.BatchNorm2d(8), nn.ReLU(), head(8))
    tape = assert_fuses(model.to(memory_format=torch.channels_last), device, precision="fp16", batch=8).tape
    results = {op.results[0].buffer for op in tape.operations if op.kind in ("convolution", "stem_convolution")}
    norms = [operation for operation in tape.operations if operation.kind == "batch_norm"]
    assert {norm.argument("source").buffer for norm in norms} == results
    assert count_kinds(tape)["batch_norm"] == 2 and all(norm.argument("activation") == "relu" for norm in norms)
