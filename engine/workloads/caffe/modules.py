"""Caffe's layers in PyTorch, with Caffe's semantics."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import actions as a
from .fillers import he_filler
from .net import Node

_POINTWISE: dict[str, Callable[..., Tensor]] = {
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


def filled(weight: a.Weight) -> Tensor:
    filler, tensor = weight.filler or he_filler(weight.shape), torch.empty(weight.shape)
    if filler.kind == "gaussian":
        tensor.normal_(filler.centre, filler.spread)
        return tensor * (torch.rand_like(tensor) < filler.keep) if filler.keep < 1 else tensor
    if filler.kind == "uniform":
        return tensor.uniform_(-1, 1) * filler.spread + filler.centre
    if filler.kind == "positive_unitball":
        rows = tensor.uniform_().reshape(weight.shape[0] if weight.shape else 1, -1)
        return (rows / rows.sum(1, keepdim=True)).reshape(weight.shape)
    if filler.kind == "bilinear":
        down, across = (1 - (torch.arange(n) - (n - 1) / 2).abs() / math.ceil(n / 2) for n in weight.shape[2:])
        return tensor.copy_(down[:, None] * across)
    return tensor.fill_(filler.centre)


class CaffeLayer(nn.Module):
    mean: Tensor
    variance: Tensor
    updates: Tensor

    def __init__(self, node: Node, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.layer_kind, self.action, self._stopped = node.kind, node.action, node.stopped
        for name, weight in zip(("weight", "bias"), weights, strict=False):
            self.register_parameter(name, weight)
        if isinstance(node.action, a.BatchNorm):
            self.register_buffer("mean", torch.zeros(node.action.channels))
            self.register_buffer("variance", torch.zeros(node.action.channels))
            self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def forward(self, *bottoms: Tensor) -> Sequence[Tensor]:
        x, *others = (bottom.detach() if at in self._stopped else bottom for at, bottom in enumerate(bottoms))
        weights = list(self.parameters(recurse=False))
        bias = weights[1] if len(weights) > 1 else None
        match action := self.action:
            case a.Convolution(stride, pad, dilation, groups, transposed=False):
                return [functional.conv2d(x, weights[0], bias, stride, pad, dilation, groups)]
            case a.Convolution(stride, pad, dilation, groups):
                return [functional.conv_transpose2d(x, weights[0], bias, stride, pad, 0, groups, dilation)]
            case a.InnerProduct(axis, transposed):
                return [functional.linear(x.flatten(axis), weights[0].T if transposed else weights[0], bias)]
            case a.Pooling():
                return [_pool(x, action)]
            case a.LocalResponse(False, size, alpha, beta, k):
                return [functional.local_response_norm(x, size, alpha, beta, k)]
            case a.LocalResponse(True, size, alpha, beta):  # Caffe takes no k here.
                return [x * (1 + alpha * functional.avg_pool2d(x * x, size, 1, size // 2)) ** -beta]
            case a.BatchNorm():
                return [self._normalise(x, action, weights[0] if weights else None, bias)]
            case a.Affine(scales, axis):
                first, *rest = (
                    t.to(x.dtype).reshape(t.shape + (1,) * (x.dim() - axis - t.dim())) for t in (*others, *weights)
                )
                return [torch.addcmul(rest[0], x, first) if rest else x * first if scales else x + first]
            case a.Dropout(ratio, training):
                return [functional.dropout(x, ratio, self.training if training is None else training)]
            case a.Pointwise(function, constants):
                return [_POINTWISE[function](x, *constants, *weights)]
            case a.Combine():
                return [_combine([x, *others], action)]
            case a.Concat(axis):
                return [torch.cat([x, *others], axis)]
            case a.Slice(axis, sizes):
                return x.split(list(sizes), axis)
            case a.Reshape(shape, copies):
                return [x.reshape(-1, *shape)] * copies
            case a.Shuffle(groups):
                return [x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)]
            case a.Softmax(axis):
                return [x.softmax(axis)]
            case a.Loss():
                return [_loss(x.float().reshape(len(x), -1), others, action)]
        raise AssertionError(f"{action} is no part of training")

    def _normalise(self, x: Tensor, action: a.BatchNorm, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        """Caffe's averages start at zero, and are divided by their total weight when they are used."""
        momentum = max(1 - action.fraction, 1e-6)
        if self.training and action.training is not False:
            self.updates.add_(1)
            return functional.batch_norm(x, self.mean, self.variance, scale, bias, True, momentum, action.eps)
        if action.training and x.numel() > x.shape[1]:  # The last held-out batch may be one sample.
            return functional.batch_norm(x, None, None, scale, bias, True, eps=action.eps)
        total = (1 - (1 - momentum) ** self.updates.double()).float().clamp(min=1e-12)
        variance = torch.where(self.updates > 0, self.variance / total, 1.0)
        return functional.batch_norm(x, self.mean / total, variance, scale, bias, eps=action.eps)


def _pool(x: Tensor, pooling: a.Pooling) -> Tensor:
    (rows, columns), pad = pooling.output, pooling.pad
    if pooling.average and pooling.kernel == x.shape[2:] and not any(pad):
        return x.mean((2, 3), keepdim=True)
    if any(2 * p > k for p, k in zip(pad, pooling.kernel, strict=True)):  # More than PyTorch will pad.
        x, pad = (
            functional.pad(x, (pad[1], pad[1], pad[0], pad[0]), value=0 if pooling.average else -math.inf),
            (0, 0),
        )
    pool: Callable[..., Tensor] = functional.avg_pool2d if pooling.average else functional.max_pool2d
    pooled = pool(x, pooling.kernel, pooling.stride, pad, ceil_mode=pooling.round_up)
    if pooled.shape[2:] == (rows, columns):
        return pooled
    # With a stride beyond its kernel, Caffe keeps a last window that lies wholly outside the image.
    return functional.pad(pooled, (0, columns - pooled.shape[3], 0, rows - pooled.shape[2]))


def _combine(tensors: list[Tensor], action: a.Combine) -> Tensor:
    if action.operation == "AXPY":
        scale, x, y = tensors
        return torch.addcmul(y, scale.reshape(*x.shape[:2], 1, 1), x)
    if action.operation == "SUM" and action.coefficients:
        tensors = [t if c == 1 else c * t for t, c in zip(tensors, action.coefficients, strict=True)]
    joins: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "SUM": torch.add,
        "PROD": torch.mul,
        "MAX": torch.maximum,
    }
    return reduce(joins[action.operation], tensors)


def _loss(scores: Tensor, others: Sequence[Tensor], loss: a.Loss) -> Tensor:
    batch, target = len(scores), others[0].reshape(len(scores), -1)
    if loss.function == "euclidean":
        return (scores - target).square().sum() / (2 * batch)
    if loss.function.startswith("contrastive"):
        squared = (scores - target).square().sum(1)
        legacy = loss.function.endswith("legacy")
        apart = (loss.margin - squared).relu() if legacy else (loss.margin - (squared + 1e-12).sqrt()).relu().square()
        return torch.where(others[1].flatten() != 0, squared, apart).sum() / (2 * batch)
    if loss.function.startswith("hinge"):
        is_label = torch.arange(scores.shape[1], device=scores.device) == target
        margins = (1 + torch.where(is_label, -scores, scores)).relu()
        return (margins.square() if loss.function.endswith("l2") else margins).sum() / batch
    ignored = -100 if loss.ignore_label is None else loss.ignore_label
    if loss.function == "softmax":
        total = functional.cross_entropy(scores, target[:, 0].long(), ignore_index=ignored, reduction="sum")
    else:
        each = functional.binary_cross_entropy_with_logits(scores, target.float(), reduction="none")
        total = (each if loss.ignore_label is None else each * (target != ignored)).sum()
    if loss.normalization == "VALID" and loss.ignore_label is not None:
        return total / (target != ignored).sum().clamp(min=1)
    return total / {"BATCH_SIZE": batch, "NONE": 1}.get(loss.normalization, target.numel())
