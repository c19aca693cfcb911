"""Rewrites 1-D convolutions, which PyTorch always runs channels-first and so transposes for the tensor cores.

dense         conv1d   ─▶   unsqueeze ─ conv2d ─ squeeze      `choose_convolution_layouts` makes it channels-last
depthwise     conv1d   ─▶   a sum of shifted products         if it has few taps; Inductor fuses that
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ...tape.tape import Origin
from .convolution_layouts import uses_tensor_cores
from .graph_rewrites import insert_before

_aten = torch.ops.aten
_MAX_DECOMPOSED_TAPS = 4  # The weight gradient takes a reduction for each.
_HEIGHT = 2  # The dimension that a 2-D convolution adds.
_ADDED_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_FORWARD_PARAMETERS = ("input", "weight", "bias", *_GEOMETRY)
_BACKWARD_PARAMETERS = ("grad_output", "input", "weight", "bias_sizes", *_GEOMETRY, "output_mask")
_PARAMETERS = {_aten.convolution.default: _FORWARD_PARAMETERS, _aten.convolution_backward.default: _BACKWARD_PARAMETERS}

torch.library.define(
    "lanework_decomposed::depthwise_1d",
    "(Tensor signal, Tensor weight, Tensor? bias, int padding, int dilation) -> Tensor",
)
torch.library.define(
    "lanework_decomposed::depthwise_1d_backward",
    "(Tensor gradient, Tensor signal, Tensor weight, int padding, int dilation) -> (Tensor, Tensor, Tensor)",
)


def rewrite_1d_convolutions(graph: fx.Graph, origins: dict[str, Origin]) -> None:
    """Edit the graph as the module's docstring shows, and add the new nodes' origins to `origins`."""
    for node in [node for node in graph.nodes if node.target in _PARAMETERS]:
        named: dict[str, Any] = dict(zip(_PARAMETERS[node.target], node.args, strict=True))  # type: ignore[index]
        signal, weight = named["input"].meta["val"], named["weight"].meta["val"]
        if weight.dim() != 3 or not signal.numel() or not signal.is_floating_point():
            continue
        is_depthwise = weight.shape[:2] == (named["groups"], 1) and not named["transposed"]
        if is_depthwise and list(named["stride"]) == [1] and weight.shape[2] <= _MAX_DECOMPOSED_TAPS:
            _decompose(node, named)
        elif named["groups"] == 1 and uses_tensor_cores(signal.dtype):
            _make_2d(graph, origins, node, named)


def _decompose(node: fx.Node, named: dict[str, Any]) -> None:
    geometry = named["padding"][0], named["dilation"][0]
    if node.target == _aten.convolution.default:
        node.target = torch.ops.lanework_decomposed.depthwise_1d.default
    else:
        node.target = torch.ops.lanework_decomposed.depthwise_1d_backward.default
    node.args = (*node.args[:3], *geometry)


def _make_2d(graph: fx.Graph, origins: dict[str, Origin], node: fx.Node, named: dict[str, Any]) -> None:
    for name in named.keys() & {"grad_output", "input", "weight"}:
        source = named[name]
        named[name] = insert_before(graph, origins, node, _aten.unsqueeze.default, source, _HEIGHT)
        named[name].meta["val"] = _with_height(source.meta["val"])
    for name, value in _ADDED_GEOMETRY.items():
        named[name] = [value, *named[name]]
    node.args = tuple(named.values())
    if node.target == _aten.convolution.default:
        results = [node]
    else:
        results = [user for user in node.users if user.target == operator.getitem and user.args[1] != 2]
        node.meta["val"] = [_with_height(gradient) for gradient in node.meta["val"][:2]] + [node.meta["val"][2]]
    for result in results:
        if (value := result.meta.get("val")) is None:
            continue
        readers = list(result.users)
        with graph.inserting_after(result):
            squeezed = graph.call_function(_aten.squeeze.dim, (result, _HEIGHT))
        origins[squeezed.name] = origins[node.name]
        squeezed.meta["val"] = value
        result.meta["val"] = _with_height(value)
        for reader in readers:
            reader.replace_input_with(result, squeezed)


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
