"""GroupNorm's backward, as operators that keep the images' shape.

PyTorch's decomposition reshapes the images into groups. Inductor then loses track of their layout, stores the result
channels-first, and transposes it for the next convolution. Here only the statistics are reshaped.
"""

import torch
from torch import Tensor, fx

torch.library.define(
    "lanework_decomposed::group_norm_backward",
    "(Tensor gradient, Tensor images, Tensor mean, Tensor rstd, Tensor? weight) -> (Tensor, Tensor, Tensor)",
)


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

    def by_channel(values: Tensor) -> Tensor:
        return values.expand(grouped).reshape(batch, channels, *[1] * len(pixels))

    dy = gradient.to(dtype)
    mean, rstd = mean.to(dtype).unsqueeze(2), rstd.to(dtype).unsqueeze(2)
    scale = 1 if weight is None else weight.to(dtype).view(grouped[1:])
    centred = images.to(dtype) - by_channel(mean)
    sums = dy.sum(pixels).view(grouped)
    moments = (dy * centred).sum(pixels).view(grouped)
    offset = (scale * sums).sum(2, keepdim=True) * rstd / group_size
    slope = (scale * moments).sum(2, keepdim=True) * rstd**3 / group_size
    dx = dy * by_channel(scale * rstd) - centred * by_channel(slope) - by_channel(offset)
    weight_dtype = images.dtype if weight is None else weight.dtype
    weight_gradient, bias_gradient = (part.sum(0).view(channels).to(weight_dtype) for part in (moments * rstd, sums))
    return dx.to(images.dtype), weight_gradient, bias_gradient


def decompose_group_norm_backward(graph: fx.Graph) -> None:
    """Replace each backward of a GroupNorm of images. Inductor drops the gradients that nothing reads."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.native_group_norm_backward.default):
        if node.args[1].meta["val"].dim() > 2:
            node.target = torch.ops.lanework_decomposed.group_norm_backward.default
            node.args = node.args[:5]
