"""Independent layers of random shapes. They reach sizes and operators that the fitted networks do not."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.engine.workloads.workload import Workload

RANDOM_LAYERS_PREFIX = "layers:"
UNALIGNED_CONVOLUTIONS = "unaligned-convolution"

_LAYERS_PER_NETWORK = 32
_MAX_ELEMENTS = 2**26
_MAX_WEIGHTS = 2**22  # Larger weights are slow to initialise.
_MAX_MULTIPLY_ADDS = 1e11
_MAX_UNALIGNED_ELEMENTS = 2**24  # There are thousands of these layers, and their kernels are slow.


@dataclass(frozen=True)
class RandomLayer:
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]  # Of its inputs.
    multiply_adds: float = 0

    @property
    def is_too_large(self) -> bool:
        weights = self.function.parameters() if isinstance(self.function, nn.Module) else ()
        return (
            max(map(math.prod, self.shapes)) > _MAX_ELEMENTS
            or self.multiply_adds > _MAX_MULTIPLY_ADDS
            or sum(weight.numel() for weight in weights) > _MAX_WEIGHTS
        )


class ShapeSampler(random.Random):
    """Draws sizes such as networks have."""

    def size(self, low: int, high: int) -> int:
        """Return a size that is uniform on a log scale. Most are powers of two or multiples of eight."""
        exact = math.exp(self.uniform(math.log(low), math.log(high)))
        rounded = self.choice([2 ** round(math.log2(exact)), 2 ** round(math.log2(exact)), 8 * round(exact / 8), exact])
        return min(max(round(rounded), low), high)

    def channels(self, high: int) -> int:
        return 8 * self.size(1, high // 8) if self.random() < 0.8 else self.size(2, high // 2)

    def unaligned_channels(self, high: int) -> int:
        """Return an odd multiple of 1, 2 or 4."""
        alignment = self.choice([1, 2, 2, 4])
        return alignment * (round(math.exp(self.uniform(math.log(4), math.log(high))) / alignment) | 1)

    def images(self, dimensions: int = 2) -> tuple[int, ...]:
        side = self.size(4, {1: 8192, 2: 256, 3: 48}[dimensions])
        return self.size(1, 512 if dimensions < 3 else 16), self.channels(1024), *[side] * dimensions

    def tokens(self) -> tuple[int, ...]:
        return self.size(1, 128), self.size(4, 1024), self.size(8, 4096)

    def rows(self) -> tuple[int, ...]:
        return self.size(2, 32_768), self.size(2, 65_536)


def _convolution(draw: ShapeSampler, dimensions: int = 2, *, style: str = "dense") -> RandomLayer:
    batch, inputs, *sides = draw.images(dimensions)
    outputs = draw.choice([inputs, 2 * inputs, draw.channels(1024), draw.channels(1024)])
    width, stride, dilation, groups = draw.choice([1, 1, 3, 3, 3, 3, 5, 7]), draw.choice([1, 1, 1, 2]), 1, 1
    if style == "stem":
        inputs, outputs, width = draw.choice([1, 3]), draw.channels(128), draw.choice([3, 3, 4, 5, 7])
    elif style == "depthwise":
        outputs, groups, width = inputs, inputs, draw.choice([3, 3, 5, 7, 9])
    elif style == "grouped":
        groups = draw.size(2, 64)
        inputs = outputs = groups * draw.size(2, 64)
    elif style == "dilated":
        width, stride, dilation = 3, 1, draw.size(2, 32)
    elif style == "transposed":
        width, stride = draw.choice([2, 3, 4]), 2
    kinds: list[Callable[..., Any]] = [nn.Conv1d, nn.Conv2d, nn.Conv3d]
    if style == "transposed":
        kinds = [nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d]
    layer = kinds[dimensions - 1](
        inputs,
        outputs,
        width,
        stride,
        dilation * (width // 2),
        dilation=dilation,
        groups=groups,
        bias=draw.random() < 0.4,
    )
    positions = batch * math.prod(sides)
    output_elements = positions * outputs * (stride**dimensions if style == "transposed" else 1)
    multiply_adds = math.inf if output_elements > _MAX_ELEMENTS else positions * layer.weight.numel()
    return RandomLayer(layer, ((batch, inputs, *sides),), multiply_adds)


class FixedLayoutConv2d(nn.Conv2d):
    """Runs in one memory format, whichever the precision would give it."""

    memory_format = torch.contiguous_format

    def forward(self, input: Tensor) -> Tensor:
        images, weight = (tensor.contiguous(memory_format=self.memory_format) for tensor in (input, self.weight))
        return functional.conv2d(images, weight, None, self.stride, self.padding, self.dilation, self.groups)


def _unaligned_convolution(draw: ShapeSampler) -> RandomLayer:
    """Return a convolution with a channel count that is no multiple of 8. cuDNN pads it, or picks a slow kernel."""
    unaligned = draw.unaligned_channels(400)
    nearby = draw.choice([2 * unaligned, draw.unaligned_channels(4 * unaligned)])
    other = draw.choice([unaligned, unaligned, nearby, draw.unaligned_channels(400), 8 * draw.size(1, 64)])
    inputs, outputs = draw.sample([unaligned, other], 2)
    width, stride = draw.choice([1, 1, 3, 3, 3, 3, 3, 5, 7]), draw.choice([1, 1, 1, 2])
    batch, side = draw.size(2, 512), draw.choice([draw.size(4, 256), draw.randint(4, 128)])
    sides, groups = [side, side], 1
    kind: Callable[..., Any] = nn.Conv2d
    styles = {"dense": 65, "fixed layout": 18, "depthwise": 4, "grouped": 4, "transposed": 5, "1d": 4}
    (style,) = draw.choices(list(styles), list(styles.values()))
    if style == "fixed layout":
        kind = FixedLayoutConv2d
    elif style == "depthwise":
        inputs = outputs = groups = unaligned
    elif style == "grouped":
        groups = draw.size(2, 16)
        inputs = outputs = groups * draw.unaligned_channels(48)
    elif style == "transposed":
        kind, width, stride = nn.ConvTranspose2d, draw.choice([2, 3, 4]), 2
    elif style == "1d":
        kind, sides = nn.Conv1d, [draw.size(16, 8192)]
    layer = kind(inputs, outputs, width, stride, width // 2, groups=groups, bias=False)
    if style == "fixed layout":
        layer.memory_format = draw.choice([torch.contiguous_format, torch.channels_last])
    positions = batch * math.prod(sides)
    elements = positions * max(inputs, outputs * (4 if style == "transposed" else 1))
    multiply_adds = math.inf if elements > _MAX_UNALIGNED_ELEMENTS else positions * layer.weight.numel()
    return RandomLayer(layer, ((batch, inputs, *sides),), multiply_adds)


def _linear(draw: ShapeSampler) -> RandomLayer:
    rows, inputs, outputs = draw.size(1, 65_536), draw.size(4, 16_384), draw.size(1, 32_768)
    shapes = [(rows, inputs), (outputs, inputs), (outputs,)]
    return RandomLayer(functional.linear, tuple(shapes[: draw.choice([2, 3])]), rows * max(inputs, 1024) * outputs)


def _batched_product(draw: ShapeSampler) -> RandomLayer:
    batch, rows, depth, columns = draw.size(2, 4096), *(draw.size(2, 1024) for _ in range(3))
    return RandomLayer(torch.bmm, ((batch, rows, depth), (batch, depth, columns)), batch * rows * 1024 * columns)


def _attention(draw: ShapeSampler) -> RandomLayer:
    batch, heads, length = draw.size(1, 256), draw.size(1, 32), draw.size(8, 4096)
    width = draw.choice([16, 24, 32, 48, 64, 64, 64, 80, 128, 128, 256])
    masking, dropout = draw.choice(["none", "causal", "mask"]), draw.choice([0.0, 0.0, 0.1])

    def attend(packed: Tensor) -> Tensor:
        query, key, value = packed.unflatten(2, (3, heads, width)).permute(2, 0, 3, 1, 4)
        mask = packed.new_ones(batch, 1, length, length, dtype=torch.bool) if masking == "mask" else None
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout, masking == "causal")

    return RandomLayer(attend, ((batch, length, 3 * heads * width),), batch * heads * length**2 * max(4 * width, 512))


def _recurrent(draw: ShapeSampler) -> RandomLayer:
    shape = draw.size(1, 512), draw.size(4, 128), draw.size(8, 512)
    kind = draw.choice([nn.LSTM, nn.LSTM, nn.GRU, nn.GRU, nn.RNN])
    layer = kind(
        shape[2], draw.size(32, 1024), draw.choice([1, 1, 2, 2, 3]), batch_first=True, bidirectional=draw.random() < 0.3
    )
    return RandomLayer(layer, (shape,), shape[0] * shape[1] * sum(weight.numel() for weight in layer.parameters()))


def _image_normalization(draw: ShapeSampler) -> RandomLayer:
    shape = draw.images()
    channels = shape[1]
    group_norm = nn.GroupNorm(math.gcd(channels, draw.choice([1, 8, 32])), channels)
    layers = [nn.BatchNorm2d(channels), nn.BatchNorm2d(channels), group_norm, nn.InstanceNorm2d(channels, affine=True)]
    return RandomLayer(draw.choice([*layers, nn.BatchNorm2d(channels).eval()]), (shape,))


def _token_normalization(draw: ShapeSampler) -> RandomLayer:
    shape = draw.choice([draw.tokens(), draw.rows()])
    layers = [nn.LayerNorm(shape[-1]), nn.LayerNorm(shape[-1]), nn.RMSNorm(shape[-1]), nn.BatchNorm1d(shape[1])]
    return RandomLayer(draw.choice(layers), (shape,))


def _one_of(
    shape_of: Callable[[ShapeSampler], tuple[int, ...]], *functions: Callable[[Tensor], Any]
) -> Callable[[ShapeSampler], RandomLayer]:
    return lambda draw: RandomLayer(draw.choice(functions), (shape_of(draw),))


def _indices(like: Tensor, limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, device=like.device)


def _small_rows(draw: ShapeSampler) -> tuple[int, ...]:
    return draw.size(8, 16_384), draw.size(8, 1024)


def _small_images(draw: ShapeSampler) -> tuple[int, ...]:
    side = draw.size(4, 64)
    return draw.size(1, 32), 8 * draw.size(1, 16), side, side


LAYER_KINDS: dict[str, Callable[[ShapeSampler], RandomLayer]] = {
    "convolution": _convolution,
    UNALIGNED_CONVOLUTIONS: _unaligned_convolution,
    "stem": partial(_convolution, style="stem"),
    "depthwise": partial(_convolution, style="depthwise"),
    "grouped": partial(_convolution, style="grouped"),
    "dilated": partial(_convolution, style="dilated"),
    "transposed": partial(_convolution, style="transposed"),
    "convolution-1d": lambda draw: _convolution(draw, 1, style=draw.choice(["dense", "depthwise", "transposed"])),
    "convolution-3d": lambda draw: _convolution(draw, 3, style=draw.choice(["dense", "dense", "stem", "transposed"])),
    "linear": _linear,
    "batched-product": _batched_product,
    "attention": _attention,
    "recurrent": _recurrent,
    "image-normalization": _image_normalization,
    "instance-normalization": _one_of(ShapeSampler.images, functional.instance_norm),
    "token-normalization": _token_normalization,
    "pooling": _one_of(
        ShapeSampler.images,
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(3, 1, 1),
        nn.MaxPool2d(5, 1, 2),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 1, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d(3),
        nn.AdaptiveMaxPool2d(1),
    ),
    "sequences": _one_of(
        partial(ShapeSampler.images, dimensions=1),
        nn.AdaptiveMaxPool1d(1),
        nn.AdaptiveAvgPool1d(1),
        nn.MaxPool1d(2),
        nn.AvgPool1d(4),
        lambda x: x.sum((0, 2)),
        lambda x: x.mT.contiguous(),
        lambda x: functional.batch_norm(x, None, None, training=True),
        lambda x: x[:, _indices(x, x.shape[1], x.shape[1])],
        lambda x: x.index_select(1, _indices(x, x.shape[1], x.shape[1])),
    ),
    "volumes": _one_of(
        partial(ShapeSampler.images, dimensions=3),
        nn.MaxPool3d(2),
        nn.AvgPool3d(2),
        nn.AdaptiveAvgPool3d(2),
        nn.Upsample(scale_factor=0.5, mode="trilinear"),
    ),
    "resampling": _one_of(
        _small_images,
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample(scale_factor=4, mode="bilinear"),
        nn.Upsample(size=56, mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bicubic"),
        nn.PixelShuffle(2),
        nn.Unfold(3),
        nn.LocalResponseNorm(5),
    ),
    "movement": _one_of(
        ShapeSampler.images,
        nn.ReflectionPad2d(1),
        nn.ReplicationPad2d(1),
        nn.ZeroPad2d(1),
        lambda x: x.flip(3),
        lambda x: x.roll((1, 1), (2, 3)),
        lambda x: x.transpose(1, 3).contiguous(),
        lambda x: x.contiguous(),
        lambda x: x[:, :, ::2, ::2].clone(),
        lambda x: torch.cat([x, x[:, :1]], 1),
        lambda x: torch.cat(x.chunk(4, 1), 1),
    ),
    "activations": _one_of(
        ShapeSampler.tokens,
        nn.GELU("tanh"),
        nn.ELU(),
        nn.Mish(),
        nn.PReLU(),
        nn.Softplus(),
        nn.LogSigmoid(),
        nn.Hardswish(),
        nn.Dropout(),
        lambda x: x.abs().add(1).log().sqrt().sin().erf(),
        lambda x: torch.where(x > 0, x.clamp(max=1), x.pow(3)),
        lambda x: x.masked_fill(x[:1] > 0, 0).tril(),
        lambda x: torch.maximum(x, x[:, :, :1]),
    ),
    "reductions": _one_of(
        ShapeSampler.tokens,
        lambda x: x.sum(0),
        lambda x: x.mean(1),
        lambda x: x.sum(2),
        lambda x: x.amax(2),
        lambda x: x.max(1).values,
        lambda x: x.var(2),
        lambda x: x.std(1),
        lambda x: x.norm(dim=2),
        lambda x: x.logsumexp(2),
        lambda x: x.softmax(1),
        lambda x: x.softmax(2),
    ),
    "losses": _one_of(
        ShapeSampler.rows,
        lambda x: functional.cross_entropy(x, _indices(x, x.shape[1], len(x))),
        lambda x: functional.cross_entropy(x, _indices(x, x.shape[1], len(x)), label_smoothing=0.1),
        lambda x: functional.binary_cross_entropy_with_logits(x, torch.rand_like(x)),
        lambda x: functional.smooth_l1_loss(x, torch.rand_like(x)),
        lambda x: functional.mse_loss(x, torch.rand_like(x)),
        lambda x: x.softmax(1),
    ),
    "vocabularies": _one_of(
        lambda draw: (draw.size(32, 4096), draw.size(4000, 260_000)),
        lambda x: functional.cross_entropy(x, _indices(x, x.shape[1], len(x))),
        lambda x: functional.cross_entropy(x.float(), _indices(x, x.shape[1], len(x))),
    ),
    "indexing": _one_of(
        _small_rows,
        lambda x: functional.embedding(_indices(x, len(x), 8 * x.shape[1]), x),
        lambda x: x[_indices(x, len(x), len(x))],
        lambda x: x.index_select(0, _indices(x, len(x), len(x))),
        lambda x: x.index_add(0, _indices(x, len(x), len(x)), x),
        lambda x: x.gather(1, _indices(x, x.shape[1], *x.shape)),
        lambda x: x.scatter_add(0, _indices(x, len(x), *x.shape), x),
    ),
    "embedding-bags": _one_of(
        _small_rows, lambda x: functional.embedding_bag(_indices(x, len(x), x.shape[1], 8), x.float(), mode="sum")
    ),
    "ordering": _one_of(
        _small_rows,
        lambda x: x.sort(1).values,
        lambda x: x.flatten().sort().values,
        lambda x: x.topk(4, 1).values,
        lambda x: x.cumsum(0),
        lambda x: x.cumsum(1),
        lambda x: x.argmax(1, keepdim=True) * x,
    ),
    "vectors": _one_of(
        _small_rows,
        lambda x: x @ x[0],
        lambda x: x.flatten() @ x.flatten(),
        lambda x: functional.cosine_similarity(x, x.roll(1, 0)),
        lambda x: functional.glu(torch.stack([x, x]), 0),
        lambda x: functional.kl_div(x.log_softmax(1), torch.rand_like(x), reduction="batchmean"),
        lambda x: functional.huber_loss(x, torch.rand_like(x)),
        lambda x: x.min(0).values,
        lambda x: x.diagonal().clone(),
        lambda x: x * x.gt(0).any(1, keepdim=True) * x.gt(0).all(0),
        lambda x: x * torch.empty_like(x).uniform_() * torch.empty_like(x).exponential_(),
        lambda x: x.scatter_reduce(0, _indices(x, len(x), *x.shape), x, "amax"),
    ),
    "distances": _one_of(
        lambda draw: (draw.size(1, 32), draw.size(8, 256), draw.size(3, 128)),
        lambda x: torch.cdist(x, x),
        lambda x: torch.cdist(x, x, p=1),
    ),
    "warping": _one_of(
        _small_images,
        lambda x: functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False),
        lambda x: functional.max_unpool2d(
            *functional.max_pool2d(x, 2, return_indices=True), (2, 2), output_size=x.shape
        ),
        lambda x: functional.interpolate(x.flatten(2), scale_factor=2),
        lambda x: functional.interpolate(x.flatten(2), scale_factor=2, mode="linear"),
        lambda x: functional.pad(x.flatten(2), (2, 2), "reflect"),
        nn.ChannelShuffle(2),
        nn.Dropout2d(),
    ),
    "fourier": _one_of(_small_rows, lambda x: torch.fft.irfft(torch.fft.rfft(x.float()))),
}


class IndependentLayers(nn.Module):
    """Runs each layer on noise of its own, and returns a loss that depends on them all."""

    def __init__(self, layers: list[RandomLayer]) -> None:
        super().__init__()
        self.layers = layers
        self.weighted = nn.ModuleList(layer.function for layer in layers if isinstance(layer.function, nn.Module))
        self.offset = nn.Parameter(torch.zeros(()))  # It makes the noise need a gradient.

    def forward(self, batch: Tensor) -> Tensor:
        losses = []
        for layer in self.layers:
            output = layer.function(*map(self._noise, layer.shapes))
            output = output[0] if isinstance(output, tuple) else output
            if output.ndim == 4 and output.is_contiguous(memory_format=torch.channels_last):
                output = output.permute(0, 2, 3, 1)  # Its gradient is then channels-last too, as in a network.
            losses.append((output * output).mean().float())
        return torch.stack(losses).mean()

    def _noise(self, shape: tuple[int, ...]) -> Tensor:
        """Return noise with the data type and memory format that `run` gives to activations."""
        device = self.offset.device
        if not torch.is_autocast_enabled(device.type):
            return torch.randn(shape, device=device) + self.offset
        memory_format = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        dtype = torch.get_autocast_dtype(device.type)
        return torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format).normal_() + self.offset


def random_layers(name: str, seed: int) -> Workload:
    """Return the network `layers:KIND`, whose shapes follow from the seed."""
    draw = ShapeSampler(f"{name} {seed}")
    draw_layer = LAYER_KINDS[name.removeprefix(RANDOM_LAYERS_PREFIX)]
    layers: list[RandomLayer] = []
    while len(layers) < _LAYERS_PER_NETWORK:
        with torch.device("meta"):  # Many layers are too large, and their weights must cost nothing.
            layer = draw_layer(draw)
        if not layer.is_too_large:
            layers.append(layer)
    model = IndependentLayers(layers)
    module: Any
    for module in model.weighted.modules():
        if any(weight.is_meta for weight in module.parameters(recurse=False)):
            module.to_empty(device="cpu").reset_parameters()
    return Workload(model, loss=lambda loss: loss, data=torch.zeros(10, 1))
