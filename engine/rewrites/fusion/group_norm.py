"""GroupNorm, as operators that keep the images' shape.

PyTorch's decomposition reshapes the images into groups. Inductor then reads channels-last images a few bytes at a
time, stores the result channels-first, and transposes it for the next convolution. Here each pass sums the images by
channel, and combines only those sums by group. It stores the resulting coefficients for each sample and channel, or
Inductor would compute them again at every pixel.
"""

import torch
from torch import Tensor, fx

from ...device.torch_private import stored_by_inductor
from .selections import KEEP_UNFUSED

_aten = torch.ops.aten

torch.library.define(
    "lanework_decomposed::group_norm",
    "(Tensor images, Tensor? weight, Tensor? bias, int groups, float eps, ScalarType statistics_dtype)"
    " -> (Tensor, Tensor, Tensor)",
)
torch.library.define(
    "lanework_decomposed::group_norm_backward",
    "(Tensor gradient, Tensor images, Tensor mean, Tensor rstd, Tensor? weight) -> (Tensor, Tensor, Tensor)",
)


def _by_channel(values: Tensor, images: Tensor) -> Tensor:
    """Return values that are indexed by sample, group and channel in the group, so that they broadcast over images."""
    batch, channels, *pixels = images.shape
    flat = values.expand(batch, values.shape[1], channels // values.shape[1]).reshape(batch, channels)
    return stored_by_inductor(flat.contiguous()).view(batch, channels, *[1] * len(pixels))


@torch.library.impl("lanework_decomposed::group_norm", "CompositeImplicitAutograd")
def _group_norm(
    images: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, statistics_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalised 4-D images, and each group's mean and rstd.

    The sums are taken around each channel's middle pixel, so that a large mean does not swamp the variance.
    """
    batch, channels, height, width = images.shape
    grouped = batch, groups, channels // groups
    x = images.to(torch.promote_types(images.dtype, torch.float32))
    middle = x[:, :, height // 2, width // 2].reshape(grouped)
    shifted = x - _by_channel(middle, images)
    shifted_means, squares = (terms.mean((2, 3)).view(grouped) for terms in (shifted, shifted * shifted))
    channel_means = middle + shifted_means
    mean = channel_means.mean(2, keepdim=True)
    variance = (squares - shifted_means.square() + (channel_means - mean).square()).mean(2, keepdim=True)
    rstd = (variance.clamp_min(0) + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight.view(grouped[1:])
    result = (x - _by_channel(mean, images)) * _by_channel(scale, images)
    if bias is not None:
        result = result + bias.view(channels, 1, 1)
    return result.to(images.dtype), mean.squeeze(2).to(statistics_dtype), rstd.squeeze(2).to(statistics_dtype)


@torch.library.impl("lanework_decomposed::group_norm_backward", "CompositeImplicitAutograd")
def _group_norm_backward(
    gradient: Tensor, images: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the images, the weight and the bias. `mean` and `rstd` have a column for each group.

    With y = (x - mean) * rstd * weight + bias, and each mean below taken over one group of one sample:

        dx = rstd * (weight * dy - mean(weight * dy) - (x - mean) * rstd² * mean(weight * dy * (x - mean)))
    """
    batch, channels = images.shape[:2]
    grouped = batch, mean.shape[1], channels // mean.shape[1]
    group_size = grouped[2] * images.shape[2:].numel()
    pixels = list(range(2, images.dim()))
    dtype = torch.promote_types(images.dtype, torch.float32)

    dy = gradient.to(dtype)
    mean, rstd = mean.to(dtype).unsqueeze(2), rstd.to(dtype).unsqueeze(2)
    scale = 1 if weight is None else weight.to(dtype).view(grouped[1:])
    centred = images.to(dtype) - _by_channel(mean, images)
    sums = dy.sum(pixels).view(grouped)
    moments = (dy * centred).sum(pixels).view(grouped)
    offset = (scale * sums).sum(2, keepdim=True) * rstd / group_size
    slope = (scale * moments).sum(2, keepdim=True) * rstd**3 / group_size
    dx = dy * _by_channel(scale * rstd, images) - centred * _by_channel(slope, images) - _by_channel(offset, images)
    weight_dtype = images.dtype if weight is None else weight.dtype
    weight_gradient, bias_gradient = (part.sum(0).view(channels).to(weight_dtype) for part in (moments * rstd, sums))
    return dx.to(images.dtype), weight_gradient, bias_gradient


def decompose_group_norms(graph: fx.Graph) -> None:
    """Replace both passes of each GroupNorm of images. Inductor drops the gradients that nothing reads.

    Its own forward pass is as good where the images are channels-first.
    """
    for node in graph.find_nodes(op="call_function", target=_aten.native_group_norm.default):
        images, weight, bias, *_, groups, eps = node.args
        value = images.meta["val"]
        if value.dim() == 4 and not value.is_contiguous() and not node.meta.get(KEEP_UNFUSED):
            node.target = torch.ops.lanework_decomposed.group_norm.default
            node.args = (images, weight, bias, groups, eps, node.meta["val"][1].dtype)
    for node in graph.find_nodes(op="call_function", target=_aten.native_group_norm_backward.default):
        if node.args[1].meta["val"].dim() > 2:
            node.target = torch.ops.lanework_decomposed.group_norm_backward.default
            node.args = node.args[:5]
