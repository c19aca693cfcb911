"""Rewrites 1-D convolutions, which PyTorch always runs channels-first and so transposes for the tensor cores.

dense         conv1d   ─▶   unsqueeze ─ conv2d ─ squeeze      `choose_convolution_layouts` makes it channels-last
depthwise     conv1d   ─▶   a sum of shifted products         if it has few taps; Inductor fuses that
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ...device.torch_private import Operator
from ...tape.tape import Origin
from .convolution_layouts import describe_as_channels_last, uses_tensor_cores
from .graph_rewrites import insert_before, named_arguments
from .selections import KEEP_UNFUSED

_aten = torch.ops.aten
_MAX_DECOMPOSED_TAPS = 4  # The weight gradient takes a reduction for each.
_HEIGHT = 2  # The dimension that a 2-D convolution adds.
_PARAMETERS_WITH_HEIGHT = ("grad_output", "input", "weight")
_ADDED_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
_CONVOLUTIONS = (_aten.convolution.default, _aten.convolution_backward.default)

torch.library.define(
    "lanework_decomposed::depthwise_1d",
    "(Tensor signal, Tensor weight, Tensor? bias, int padding, int dilation) -> Tensor",
)
torch.library.define(
    "lanework_decomposed::depthwise_1d_backward",
    "(Tensor gradient, Tensor signal, Tensor weight, int padding, int dilation) -> (Tensor, Tensor, Tensor)",
)


def rewrite_1d_convolutions(graph: fx.Graph, origins: dict[str, Origin]) -> list[fx.Node]:
    """Edit the graph as the module's docstring shows, and return the convolutions that have become 2-D."""
    made_2d = []
    for node in [node for node in graph.nodes if node.target in _CONVOLUTIONS]:
        named = named_arguments(node)
        signal, weight = named["input"].meta["val"], named["weight"].meta["val"]
        if weight.dim() != 3 or not signal.numel() or not signal.is_floating_point():
            continue
        is_depthwise = weight.shape[:2] == (named["groups"], 1) and not named["transposed"]
        result = named.get("grad_output", node).meta["val"]
        has_two_formats = min(*signal.shape[1:], *result.shape[1:]) > 1
        if is_depthwise and list(named["stride"]) == [1] and weight.shape[2] <= _MAX_DECOMPOSED_TAPS:
            _decompose(node, named)
        elif named["groups"] == 1 and has_two_formats and uses_tensor_cores(signal.dtype):
            _split_off_bias(graph, origins, node)
            _make_2d(graph, origins, node)
            made_2d.append(node)
    return made_2d


def keep_channels_last(graph: fx.Graph, origins: dict[str, Origin], convolutions: Sequence[fx.Node]) -> None:
    """Make opaque ops of convolutions of one row, once they have channels-last arguments.

    Inductor would give the height any stride, and PyTorch would then take the tensor for channels-first.
    """
    for node in convolutions:
        node.meta[KEEP_UNFUSED] = True
        for result in _image_results(node):
            if not result.meta["val"].is_contiguous(memory_format=torch.channels_last):
                _insert_after(graph, origins, result, _aten.clone.default, memory_format=torch.contiguous_format)
                describe_as_channels_last(result)


def _results(backward: fx.Node, *indices: int) -> list[fx.Node]:
    return [user for user in backward.users if user.args[1] in indices and user.meta.get("val") is not None]


def _image_results(node: fx.Node) -> list[fx.Node]:
    return [node] if node.target == _aten.convolution.default else _results(node, 0, 1)


def _insert_after(
    graph: fx.Graph, origins: dict[str, Origin], source: fx.Node, target: Operator, *args: Any, **kwargs: Any
) -> None:
    """Apply an operator to `source`, and let the result take its place, with the value that `source` has now."""
    readers = list(source.users)
    with graph.inserting_after(source):
        node = graph.call_function(target, (source, *args), kwargs)
    origins[node.name] = origins[source.name]
    node.meta["val"] = source.meta["val"]
    for reader in readers:
        reader.replace_input_with(source, node)


def _decompose(node: fx.Node, named: dict[str, Any]) -> None:
    geometry = named["padding"][0], named["dilation"][0]
    if node.target == _aten.convolution.default:
        node.target = torch.ops.lanework_decomposed.depthwise_1d.default
    else:
        node.target = torch.ops.lanework_decomposed.depthwise_1d_backward.default
    node.args = (*node.args[:3], *geometry)


def _split_off_bias(graph: fx.Graph, origins: dict[str, Origin], node: fx.Node) -> None:
    """Add the bias, or sum its gradient, in a node of its own, which Inductor can fuse."""
    named = named_arguments(node)
    if bias := named.get("bias"):
        column = insert_before(graph, origins, node, _aten.unsqueeze.default, bias, 1)
        column.meta["val"] = bias.meta["val"].unsqueeze(1)
        _insert_after(graph, origins, node, _aten.add.Tensor, column)
        named["bias"] = None
    elif mask := named.get("output_mask"):
        for gradient in _results(node, 2):
            gradient.target = _aten.sum.dim_IntList
            gradient.args = (named["grad_output"], [0, 2])
        named["output_mask"] = [*mask[:2], False]
        node.meta["val"] = [*node.meta["val"][:2], None]
    node.args = tuple(named.values())


def _make_2d(graph: fx.Graph, origins: dict[str, Origin], node: fx.Node) -> None:
    named = named_arguments(node)
    for name in _PARAMETERS_WITH_HEIGHT:
        if source := named.get(name):
            named[name] = insert_before(graph, origins, node, _aten.unsqueeze.default, source, _HEIGHT)
            named[name].meta["val"] = _with_height(source.meta["val"])
    for name, value in _ADDED_GEOMETRY.items():
        named[name] = [value, *named[name]]
    node.args = tuple(named.values())
    if node.target == _aten.convolution_backward.default:
        node.meta["val"] = list(map(_with_height, node.meta["val"]))
    for result in _image_results(node):
        _insert_after(graph, origins, result, _aten.squeeze.dim, _HEIGHT)
        result.meta["val"] = _with_height(result.meta["val"])


def _with_height(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.unsqueeze(_HEIGHT)


@torch.library.impl("lanework_decomposed::depthwise_1d", "CompositeImplicitAutograd")
def _depthwise(signal: Tensor, weight: Tensor, bias: Tensor | None, padding: int, dilation: int) -> Tensor:
    """Return y[t] = bias + Σₖ weight[k] * signal[t + k * dilation - padding], for each channel."""
    shifted = _shifted(signal, weight.shape[2], padding, dilation)
    result = _weighted_sum(shifted, weight)
    return (result if bias is None else result + bias.unsqueeze(1)).to(signal.dtype)


@torch.library.impl("lanework_decomposed::depthwise_1d_backward", "CompositeImplicitAutograd")
def _depthwise_backward(
    gradient: Tensor, signal: Tensor, weight: Tensor, padding: int, dilation: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the signal, the weight and the bias. Inductor drops those that nothing reads."""
    taps = weight.shape[2]
    reversed_gradients = _shifted(gradient, taps, dilation * (taps - 1) - padding, dilation)[::-1]
    signal_gradient = _weighted_sum(reversed_gradients, weight)
    tap_gradients = [(gradient * values).sum((0, 2)) for values in _shifted(signal, taps, padding, dilation)]
    weight_gradient = torch.stack(tap_gradients, 1).unsqueeze(1)
    return signal_gradient.to(signal.dtype), weight_gradient.to(weight.dtype), gradient.sum((0, 2))


def _shifted(signal: Tensor, taps: int, padding: int, dilation: int) -> list[Tensor]:
    """Return what each tap reads, in at least fp32. Negative padding cuts the signal."""
    padded = functional.pad(signal.to(torch.promote_types(signal.dtype, torch.float32)), (padding, padding))
    length = padded.shape[2] - dilation * (taps - 1)
    return [padded.narrow(2, tap * dilation, length) for tap in range(taps)]


def _weighted_sum(shifted: list[Tensor], weight: Tensor) -> Tensor:
    first, *others = (values * tap for values, tap in zip(shifted, weight.unbind(2), strict=True))
    return sum(others, first)
