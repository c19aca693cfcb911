"""The layouts that fusion gives a graph's tensors. Most of these tests run the graph as it is, without Inductor."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lanework.engine.capture.recorder import record_once
from lanework.engine.rewrites.fusion.convolution_layouts import choose_convolution_layouts
from lanework.engine.rewrites.fusion.convolutions_1d import keep_channels_last, rewrite_1d_convolutions
from lanework.engine.rewrites.fusion.graph_kernels import hide_marked_nodes, use_own_kernels
from lanework.engine.rewrites.fusion.group_norm import decompose_group_norm_backward
from lanework.engine.rewrites.fusion.inductor_options import options_for
from lanework.engine.rewrites.fusion.opaque_ops import unwrap_opaque_ops
from lanework.engine.rewrites.fusion.random_order import pin_draws
from lanework.engine.rewrites.fusion.recorded_layouts import pin_layouts
from lanework.engine.tape.tape import tensor_over
from lanework.engine.tape.work import CONVOLUTIONS
from tests.engine.kernels.own_steps import count_kinds
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net, conv, head, traced_passes


def assert_same_results(model, passes, traced):
    """Pin the edited graph's draws and layouts, compare its results with eager's, and return its tape."""
    pin_draws(traced.module.graph)
    pin_layouts(traced.module.graph, traced.origins)
    traced.module.recompile()

    torch.manual_seed(1)
    expected = passes()
    torch.manual_seed(1)
    actual = []
    with torch.no_grad():
        tape = record_once(
            lambda: actual.extend(traced.module(*traced.inputs)) or {}, model, [], torch.device("cpu")
        ).tape
    torch.testing.assert_close(actual, expected)
    return tape


def arguments_to_copy(tape, memory_format):
    """Return the convolutions' tensors that PyTorch would copy into this format, inside the operator."""

    def has_format(view):
        tensor = tensor_over(torch.UntypedStorage(view.byte_range[1], device="meta"), view)
        return tensor.dim() == 1 or tensor.is_contiguous(memory_format=memory_format)

    convolutions = [operation for operation in tape.operations if operation.kind in CONVOLUTIONS]
    assert convolutions
    return [view for operation in convolutions for view in operation.views() if not has_format(view)]


def written_through_a_flat_view(m, x):
    y = x * 2
    y.view(len(y), -1)[:, 5:20].mul_(3)
    return y


BETWEEN_CONVOLUTIONS = {
    "a slice of a concatenation": lambda m, x: m.narrow(torch.cat([x, m.grow(functional.max_pool2d(x, 2))], 1)),
    "GroupNorm": lambda m, x: functional.silu(functional.group_norm(x, 2)),
    "dropout": lambda m, x: functional.dropout(x.relu_(), 0.3) + torch.randn_like(x),
    "a flat view": lambda m, x: x * x.tanh().view(len(x), -1).flip(1).view(x.shape),
    "a write through a flat view": written_through_a_flat_view,
    "tokens": lambda m, x: x.flatten(2).mT.contiguous().softmax(-1).mT.unflatten(2, (6, 6)),
    "a change between two readers": lambda m, x: m.last(y := x.mT) + m.last(y.detach().clone().mul_(2)),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("between", BETWEEN_CONVOLUTIONS)
def test_convolutions_get_channels_last_tensors_and_the_results_stay(between, memory_format):
    torch.manual_seed(0)
    layers = {"first": conv(2), "last": conv(), "narrow": conv(8), "grow": nn.ConvTranspose2d(4, 4, 2, 2)}
    model = Net(lambda m, x: m.last(BETWEEN_CONVOLUTIONS[between](m, m.first(x))), **layers)
    model.to(memory_format=memory_format)
    if memory_format == torch.channels_last and "flat view" in between:
        model.first.register_forward_hook(lambda *hooked: hooked[-1].contiguous())
    passes, traced = traced_passes(model, torch.randn(2, 2, 6, 6))
    choose_convolution_layouts(traced.module.graph, traced.origins, torch.device("cpu"))
    tape = assert_same_results(model, passes, traced)
    assert not arguments_to_copy(tape, torch.channels_last)


CONVOLUTIONS_1D = {
    "dilated": lambda: nn.Conv1d(4, 4, 3, dilation=2, padding=2),
    "strided": lambda: nn.Conv1d(4, 4, 4, stride=3, bias=False),
    "transposed": lambda: nn.ConvTranspose1d(4, 4, 3, stride=2, output_padding=1),
    "causal depthwise": lambda: nn.Conv1d(4, 4, 4, padding=3, groups=4),
    "dilated depthwise": lambda: nn.Conv1d(4, 4, 3, dilation=2, groups=4, bias=False),
    "depthwise with much padding": lambda: nn.Conv1d(4, 4, 2, padding=3, groups=4),
    "depthwise with one tap": lambda: nn.Conv1d(4, 4, 1, groups=4),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS_1D)
def test_1d_convolutions_become_channels_last_or_elementwise_and_the_results_stay(kind):
    def forward(m, x):
        y = m.middle(functional.dropout(m.first(x.mT).relu_(), 0.3))
        return m.last(y * y.view(len(y), -1).flip(1).view(y.shape))

    torch.manual_seed(0)
    model = Net(forward, first=nn.Conv1d(2, 4, 1), middle=CONVOLUTIONS_1D[kind](), last=nn.Conv1d(4, 3, 1))
    passes, traced = traced_passes(model, torch.randn(2, 9, 2))
    graph = traced.module.graph
    made_2d = rewrite_1d_convolutions(graph, traced.origins)
    choose_convolution_layouts(graph, traced.origins, torch.device("cpu"))
    keep_channels_last(graph, traced.origins, made_2d)
    hide_marked_nodes(graph, traced.origins, torch.device("cpu"))
    tape = assert_same_results(model, passes, traced)
    convolutions = [operation for operation in unwrap_opaque_ops(tape).operations if operation.kind in CONVOLUTIONS]
    assert len(convolutions) == (4 if "depthwise" in kind else 6)
    assert all(view.strides[1] == 1 for op in convolutions for view in (*op.views(), *filter(None, op.results)))


@with_simulated_gpu
def test_1d_convolutions_are_fused_and_pass_the_check(device):
    def forward(m, x):
        signal, gate = m.dilated(m.causal(m.entry(x.flatten(2)))[..., :36]).chunk(2, 1)
        return m.out(m.by_position((signal.tanh() * gate.sigmoid()).mT).mT).mean(2)

    torch.manual_seed(0)
    layers = {"entry": nn.Conv1d(2, 8, 1), "causal": nn.Conv1d(8, 8, 3, padding=2, groups=8)}
    model = Net(
        forward, dilated=nn.Conv1d(8, 16, 3, dilation=2), by_position=nn.Linear(8, 8), out=nn.Conv1d(8, 3, 3), **layers
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        tape = assert_fuses(model, device).tape
    assert count_kinds(tape)["convolution"] == 3 and not tape.unfused_parts
    images = [op.argument("input") for op in tape.operations if op.kind in CONVOLUTIONS]
    assert all(view.strides[1:] == (1, view.sizes[1] * view.sizes[3], view.sizes[1]) for view in images)


@with_simulated_gpu
def test_a_view_of_a_padded_buffer_reads_it_as_it_is_stored(device):
    """Inductor pads long rows of odd length. Torch 2.11 stored this sum channels-last, and read it channels-first."""

    def forward(m, x):
        features = m.stem(nn.functional.interpolate(x.flatten(2), 1027)[:, :1])
        for layer in m.layers:
            features = features + layer(features)
        return features.mean(2)

    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Conv1d(4, 4, 3, padding=1) for _ in range(3))
    assert_fuses(Net(forward, stem=nn.Conv1d(1, 4, 1), layers=layers), device, precision="bf16")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_backward_pass_of_a_convolution_of_single_pixels_gets_a_channels_first_weight(memory_format):
    model = nn.Sequential(nn.ConvTranspose2d(2, 4, 3), conv(), nn.AdaptiveAvgPool2d(1), conv())
    _, traced = traced_passes(model.to(memory_format=memory_format), torch.randn(2, 2, 1, 1))
    choose_convolution_layouts(traced.module.graph, traced.origins, torch.device("cpu"))
    backward = traced.module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default)
    assert [node.args[2].meta["val"].is_contiguous() for node in backward] == [True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions_of_single_pixels_are_fused_whole(memory_format):
    layers = [nn.AdaptiveAvgPool2d(1), conv(2, 8), nn.BatchNorm2d(8), nn.ReLU(), conv(8, 8), nn.Tanh()]
    model = nn.Sequential(*layers, nn.ConvTranspose2d(8, 8, 6), conv(8, 8), head(8)).to(memory_format=memory_format)
    assert not assert_fuses(model, "cuda", precision="bf16", batch=16).tape.unfused_parts


def test_without_tensor_cores_convolutions_stay_channels_first(without_tf32):
    _, traced = traced_passes(nn.Sequential(conv(2), nn.Tanh(), conv()), torch.randn(2, 2, 6, 6))
    choose_convolution_layouts(traced.module.graph, traced.origins, torch.device("cpu"))
    assert not traced.module.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    assert options_for(traced.module.graph)["layout_optimization"] is False


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(2, 6, 3, 4), (3, 6, 5)])
def test_group_norm_s_decomposed_backward_is_pytorch_s(shape, affine):
    norm = nn.GroupNorm(2, 6, affine=affine)
    model = Net(lambda m, x: m.norm(x * m.scale), norm=norm, scale=nn.Parameter(torch.randn(shape))).double()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    passes, traced = traced_passes(model, torch.randn(shape, dtype=torch.float64))
    decompose_group_norm_backward(traced.module.graph)
    traced.module.recompile()
    assert "native_group_norm_backward.default" not in traced.module.code
    torch.testing.assert_close(list(traced.module(*traced.inputs)), passes())


@pytest.mark.parametrize(("norm", "recomputes"), [(nn.GroupNorm(2, 4, affine=False), True), (nn.BatchNorm2d(4), False)])
def test_inductor_recomputes_only_the_normalised_images_that_are_left_to_it(norm, recomputes):
    _, traced = traced_passes(nn.Sequential(conv(2), norm, nn.SiLU(), conv()), torch.randn(2, 2, 6, 6))
    for edit in (choose_convolution_layouts, use_own_kernels):
        edit(traced.module.graph, traced.origins, torch.device("cpu"))
    assert ("realize_reads_threshold" in options_for(traced.module.graph)) == recomputes


@pytest.mark.parametrize(("shape", "hidden"), [((6, 6), 2), ((2, 2, 6, 6), 0)], ids=["rotary table", "activation"])
def test_only_a_sine_that_is_broadcast_is_kept_from_inductor(shape, hidden):
    model = Net(lambda m, x: x * m.weight * (2 * angles.sin()) + angles.cos(), weight=nn.Parameter(torch.ones(())))
    angles = torch.randn(shape)
    _, traced = traced_passes(model, torch.randn(2, 2, 6, 6))
    use_own_kernels(traced.module.graph, traced.origins, torch.device("cpu"))
    assert sum("opaque" in str(node.target) for node in traced.module.graph.nodes) == hidden


@with_simulated_gpu
def test_a_channels_first_u_net_is_fused_without_copies_by_pytorch(device):
    def forward(m, x):
        skip = m.down(x)
        return m.head(m.up(torch.cat([skip, m.grow(functional.max_pool2d(skip, 2))], 1)).view(len(x), -1))

    torch.manual_seed(0)
    down = nn.Sequential(conv(2, 8), nn.BatchNorm2d(8), nn.ReLU())
    up = nn.Sequential(nn.GroupNorm(2, 16), nn.SiLU(), conv(16, 2))
    model = Net(forward, down=down, grow=nn.ConvTranspose2d(8, 8, 2, 2), up=up, head=head(2))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        tape = assert_fuses(model, device).tape
    kinds = set(count_kinds(tape))
    assert {"batch_norm", "batch_norm_backward", "max_pool"} <= kinds and not kinds & {"clone", "copy_", "cat"}, kinds
    assert not arguments_to_copy(tape, torch.channels_last)


@with_simulated_gpu
def test_windows_of_49_tokens_are_not_copied_out_of_a_padded_buffer(device):
    def forward(m, images):
        tokens = m.entry(images.flatten(1)).view(-1, 14, 7, 24).tanh()
        windows = tokens.unflatten(1, (7, 2)).transpose(1, 2).reshape(-1, 49, 24)
        return m.out(m.second(m.first(windows.sin() * windows)).view(len(images), -1))

    torch.manual_seed(0)
    layers = {"first": nn.Linear(24, 8), "second": nn.Linear(8, 1), "out": nn.Linear(98, 3)}
    tape = assert_fuses(Net(forward, entry=nn.Linear(72, 14 * 7 * 24), **layers), device, replay=False).tape
    assert all(view.is_dense for operation in tape.operations for view in operation.creates)
