"""Caffe's layers as PyTorch modules, with Caffe's semantics wherever the two differ."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import specs
from .fillers import msra_filler
from .losses import compute_loss
from .nodes import CaffeNode

# Each takes the input, then the layer's constants, and then its weights.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": lambda x, slope: functional.leaky_relu(x, slope) if slope else x.relu(),
    "relu6": functional.relu6,
    "elu": functional.elu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": lambda x, beta: x * torch.sigmoid(beta * x),
    "abs": torch.abs,
    "softplus": functional.softplus,
    "power": lambda x, power, scale, shift: (shift + scale * x) ** power,
    "prelu": functional.prelu,
}
_ELTWISE_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "PROD": torch.mul,
    "MAX": torch.maximum,
}


def initial_tensor(weight: specs.WeightSpec) -> Tensor:
    """Return a weight's initial values, as its filler specifies them."""
    filler = weight.filler or msra_filler(fan=math.prod(weight.shape[1:]))
    tensor = torch.empty(weight.shape)
    if filler.kind == "gaussian":
        tensor.normal_(filler.mean, filler.spread)
        if filler.density < 1:
            tensor = tensor * (torch.rand_like(tensor) < filler.density)
        return tensor
    if filler.kind == "uniform":
        return tensor.uniform_(-1, 1) * filler.spread + filler.mean
    if filler.kind == "positive_unitball":  # The weights of each output are positive, and add up to 1.
        rows = tensor.uniform_().reshape(weight.shape[0] if weight.shape else 1, -1)
        return (rows / rows.sum(1, keepdim=True)).reshape(weight.shape)
    if filler.kind == "bilinear":
        height, width = weight.shape[2:]
        return tensor.copy_(_triangle(height)[:, None] * _triangle(width))
    return tensor.fill_(filler.mean)


def _triangle(size: int) -> Tensor:
    """Return the one-dimensional kernel of linear interpolation."""
    distance_from_centre = (torch.arange(size) - (size - 1) / 2).abs()
    return 1 - distance_from_centre / math.ceil(size / 2)


class CaffeLayer(nn.Module):
    """One layer of any type. It takes its bottoms, and returns a sequence of its tops."""

    # Only a BatchNorm has these. Saved weights use their names.
    mean: Tensor
    variance: Tensor
    updates: Tensor

    def __init__(self, node: CaffeNode, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.layer_kind = node.kind
        self.spec = node.spec
        self._detached_positions = node.detached_positions
        for name, weight in zip(("weight", "bias"), weights, strict=False):
            self.register_parameter(name, weight)
        if isinstance(node.spec, specs.BatchNormSpec):
            self.register_buffer("mean", torch.zeros(node.spec.channels))
            self.register_buffer("variance", torch.zeros(node.spec.channels))
            self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def forward(self, *bottoms: Tensor) -> Sequence[Tensor]:
        inputs = [
            bottom.detach() if position in self._detached_positions else bottom
            for position, bottom in enumerate(bottoms)
        ]
        x = inputs[0]
        weights = list(self.parameters(recurse=False))
        bias = weights[1] if len(weights) > 1 else None
        spec = self.spec
        match spec:
            case specs.ConvolutionSpec():
                return [_convolve(spec, x, weights[0], bias)]
            case specs.InnerProductSpec():
                return [functional.linear(x.flatten(spec.axis), weights[0].T if spec.transposed else weights[0], bias)]
            case specs.PoolingSpec():
                return [_pool(spec, x)]
            case specs.LocalResponseNormSpec():
                return [_local_response_norm(spec, x)]
            case specs.BatchNormSpec():
                return [self._batch_norm(spec, x, weights[0] if weights else None, bias)]
            case specs.AffineSpec():
                return [_affine(spec, x, operands=[*inputs[1:], *weights])]
            case specs.DropoutSpec():
                return [functional.dropout(x, spec.ratio, self.training if spec.enabled is None else spec.enabled)]
            case specs.ActivationSpec():
                return [_ACTIVATIONS[spec.function](x, *spec.constants, *weights)]
            case specs.EltwiseSpec():
                return [_eltwise(spec, inputs)]
            case specs.AxpySpec():
                scale, x, y = inputs
                return [torch.addcmul(y, scale.reshape(*x.shape[:2], 1, 1), x)]
            case specs.ConcatSpec():
                return [torch.cat(inputs, spec.axis)]
            case specs.SliceSpec():
                return x.split(list(spec.sizes), spec.axis)
            case specs.ReshapeSpec():
                return [x.reshape(-1, *spec.sample_shape)] * spec.copies
            case specs.ChannelShuffleSpec():
                return [x.unflatten(1, (spec.groups, -1)).transpose(1, 2).flatten(1, 2)]
            case specs.SoftmaxSpec():
                return [x.softmax(spec.axis)]
            case specs.LossSpec():
                return [compute_loss(spec, inputs)]
        raise AssertionError(f"A {self.layer_kind} layer does not take part in training")

    def _batch_norm(self, spec: specs.BatchNormSpec, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        momentum = max(1 - spec.moving_average_fraction, 1e-6)
        if self.training and spec.use_batch_statistics is not False:
            self.updates.add_(1)
            return functional.batch_norm(
                x, self.mean, self.variance, scale, bias, training=True, momentum=momentum, eps=spec.eps
            )

        has_variance = x.numel() > x.shape[1]  # The last held-out batch may be a single sample.
        if spec.use_batch_statistics and has_variance:
            return functional.batch_norm(x, None, None, scale, bias, training=True, eps=spec.eps)

        # Caffe's running averages start at zero, and are corrected for that bias when they are used, as in Adam.
        correction = (1 - (1 - momentum) ** self.updates.double()).float().clamp(min=1e-12)
        variance = torch.where(self.updates > 0, self.variance / correction, 1.0)
        return functional.batch_norm(x, self.mean / correction, variance, scale, bias, eps=spec.eps)


def _convolve(spec: specs.ConvolutionSpec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    convolve: Callable[..., Tensor] = functional.conv_transpose2d if spec.transposed else functional.conv2d
    return convolve(
        x, weight, bias, stride=spec.stride, padding=spec.padding, dilation=spec.dilation, groups=spec.groups
    )


def _pool(spec: specs.PoolingSpec, x: Tensor) -> Tensor:
    if spec.average and spec.kernel == x.shape[2:] and not any(spec.padding):
        return x.mean((2, 3), keepdim=True)

    padding = spec.padding
    pad_h, pad_w = padding
    if 2 * pad_h > spec.kernel[0] or 2 * pad_w > spec.kernel[1]:  # PyTorch pads by at most half of the kernel.
        x = functional.pad(x, (pad_w, pad_w, pad_h, pad_h), value=0 if spec.average else -math.inf)
        padding = (0, 0)
    pool: Callable[..., Tensor] = functional.avg_pool2d if spec.average else functional.max_pool2d
    pooled = pool(x, spec.kernel, spec.stride, padding, ceil_mode=spec.ceil_mode)
    if pooled.shape[2:] == spec.output_size:
        return pooled

    # If the stride exceeds the kernel, Caffe keeps a last window that lies entirely outside the image.
    height, width = spec.output_size
    return functional.pad(pooled, (0, width - pooled.shape[3], 0, height - pooled.shape[2]))


def _local_response_norm(spec: specs.LocalResponseNormSpec, x: Tensor) -> Tensor:
    if not spec.within_channel:
        return functional.local_response_norm(x, spec.size, spec.alpha, spec.beta, spec.k)
    mean_square = functional.avg_pool2d(x * x, spec.size, stride=1, padding=spec.size // 2)
    return x * (1 + spec.alpha * mean_square) ** -spec.beta  # Caffe ignores k in this mode.


def _affine(spec: specs.AffineSpec, x: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """Apply a Scale or a Bias layer. Caffe aligns an operand with `x` from `axis` on, and not at the last axis."""
    aligned = []
    for operand in operands:
        trailing_dims = (1,) * (x.dim() - spec.axis - operand.dim())
        aligned.append(operand.to(x.dtype).reshape(operand.shape + trailing_dims))
    if len(aligned) == 2:
        scale, bias = aligned
        return torch.addcmul(bias, x, scale)
    return x * aligned[0] if spec.multiplies else x + aligned[0]


def _eltwise(spec: specs.EltwiseSpec, tensors: list[Tensor]) -> Tensor:
    if spec.operation == "SUM" and spec.coefficients:
        tensors = [
            tensor if coefficient == 1 else coefficient * tensor
            for tensor, coefficient in zip(tensors, spec.coefficients, strict=True)
        ]
    return reduce(_ELTWISE_OPERATIONS[spec.operation], tensors)
