"""A rule for each type of Caffe layer, which validates its settings and infers the shapes of its tops and weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

from . import specs
from .block import PrototxtBlock
from .fillers import read_weight
from .raw_layer import RawLayer, ResolvedLayer
from .specs import HeightWidth, Shape

MAX_RANK = 32  # Caffe's own limit.
_BATCH_DEPENDENT = "would have weights that depend on the batch size"


def _height_and_width(settings: PrototxtBlock, name: str, *, default: int | None, minimum: int) -> HeightWidth:
    """Read a setting that may be given once for both axes, twice, or as a pair such as `pad_h` and `pad_w`."""
    prefix = name.removesuffix("_size")
    if name != "dilation" and (settings.has(f"{prefix}_h") or settings.has(f"{prefix}_w")):
        height = settings.integer(f"{prefix}_h", default, minimum=minimum)
        width = settings.integer(f"{prefix}_w", default, minimum=minimum)
        return height, width
    values = settings.integers(name, minimum=minimum) or [settings.integer(name, default, minimum=minimum)]
    if len(values) > 2:
        problem = f"{name} has {len(values)} values; only two-dimensional layers are supported."
        raise settings.error(problem, name, position=2)
    return values[0], values[-1]


def _weight_and_bias(settings: PrototxtBlock, weight_shape: Shape, outputs: int) -> tuple[specs.WeightSpec, ...]:
    weight = read_weight(settings, "weight_filler", weight_shape)
    bias = read_weight(settings, "bias_filler", (outputs,), default=0)
    return (weight, bias) if settings.flag("bias_term", True) else (weight,)


def _with_axis_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _convolution(layer: RawLayer, *, transposed: bool = False, depthwise: bool = False) -> ResolvedLayer:
    batch, channels, *input_size = layer.image_bottom()
    settings = layer.settings("convolution_param")
    layer.require(layer.axis(settings) == 1, "must convolve over axis 1")
    outputs = settings.integer("num_output", minimum=1)
    groups = settings.integer("group", channels if depthwise else 1, minimum=1)
    divisible = channels % groups == 0 and outputs % groups == 0
    layer.require(divisible, f"cannot split its channels into {groups} groups", settings, "group")
    kernel = _height_and_width(settings, "kernel_size", default=None, minimum=1)
    stride = _height_and_width(settings, "stride", default=1, minimum=1)
    padding = _height_and_width(settings, "pad", default=0, minimum=0)
    dilation = _height_and_width(settings, "dilation", default=1, minimum=1)

    output_size = []
    for axis, size in enumerate(input_size):
        dilated_kernel = dilation[axis] * (kernel[axis] - 1) + 1
        if transposed:
            output_size.append(stride[axis] * (size - 1) + dilated_kernel - 2 * padding[axis])
        else:
            output_size.append((size + 2 * padding[axis] - dilated_kernel) // stride[axis] + 1)
    layer.require(min(output_size) >= 1, "has a kernel larger than its input", settings, "kernel_size")

    weight_shape = (channels, outputs // groups, *kernel) if transposed else (outputs, channels // groups, *kernel)
    return ResolvedLayer(
        specs.ConvolutionSpec(stride, padding, dilation, groups, transposed),
        top_shapes=((batch, outputs, *output_size),),
        weights=_weight_and_bias(settings, weight_shape, outputs),
    )


def _pooling(layer: RawLayer) -> ResolvedLayer:
    batch, channels, height, width = layer.image_bottom()
    settings = layer.settings("pooling_param")
    method = settings.choice("pool", ("MAX", "AVE", "STOCHASTIC"))
    layer.require(method != "STOCHASTIC", "uses stochastic pooling, which is not supported", settings, "pool")
    if settings.flag("global_pooling", False):
        kernel = (height, width)
    else:
        kernel = _height_and_width(settings, "kernel_size", default=None, minimum=1)
    stride = _height_and_width(settings, "stride", default=1, minimum=1)
    padding = _height_and_width(settings, "pad", default=0, minimum=0)
    padding_fits = padding[0] < kernel[0] and padding[1] < kernel[1]
    layer.require(padding_fits, "needs a pad smaller than its kernel", settings, "pad")

    # Caffe rounds the output size up, unlike PyTorch. There are two ways to turn that off.
    ceil_mode = settings.flag("ceil_mode", True)
    if settings.choice("round_mode", ("CEIL", "FLOOR")) == "FLOOR":
        ceil_mode = False

    def window_count(size: int, axis: int) -> int:
        travel = size + 2 * padding[axis] - kernel[axis]
        if ceil_mode:
            travel += stride[axis] - 1
        count = travel // stride[axis] + 1
        last_starts_in_padding = any(padding) and (count - 1) * stride[axis] >= size + padding[axis]
        return count - 1 if last_starts_in_padding else count

    output_size = (window_count(height, axis=0), window_count(width, axis=1))
    layer.require(min(output_size) >= 1, "has a kernel larger than its input", settings, "kernel_size")
    spec = specs.PoolingSpec(
        average=method == "AVE",
        kernel=kernel,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        output_size=output_size,
    )
    return ResolvedLayer(spec, top_shapes=((batch, channels, *output_size),))


def _local_response_norm(layer: RawLayer) -> ResolvedLayer:
    settings = layer.settings("lrn_param")
    size = settings.integer("local_size", 5, minimum=1)
    layer.require(size % 2 == 1 and size < 1000, "needs an odd local_size below 1,000", settings, "local_size")
    spec = specs.LocalResponseNormSpec(
        within_channel=settings.choice("norm_region", ("ACROSS_CHANNELS", "WITHIN_CHANNEL")) == "WITHIN_CHANNEL",
        size=size,
        alpha=settings.number("alpha", 1),
        beta=settings.number("beta", 0.75),
        k=settings.number("k", 1),
    )
    return ResolvedLayer(spec, top_shapes=(layer.image_bottom(),))


def _batch_norm(layer: RawLayer) -> ResolvedLayer:
    shape = layer.only_bottom()
    settings = layer.settings("batch_norm_param")
    layer.require(len(shape) >= 2, "needs a bottom with channels")
    channels = shape[1]
    fraction = settings.number("moving_average_fraction", 0.999, minimum=0, maximum=1)
    eps = settings.number("eps", 1e-5, minimum=1e-30)

    # An explicit `use_global_stats` takes precedence over the layer's own phase.
    use_batch_statistics: bool | None
    if settings.flag("use_global_stats", False):
        use_batch_statistics = False
    else:
        use_batch_statistics = layer.forced_training_mode()
        if use_batch_statistics is False and settings.has("use_global_stats"):
            use_batch_statistics = True

    # NVIDIA's Caffe folds the Scale layer into this one, and takes either filler as a request for that.
    is_affine = settings.flag("scale_bias", False) or settings.has("scale_filler") or settings.has("bias_filler")
    weights: tuple[specs.WeightSpec, ...] = ()
    if is_affine:
        scale = read_weight(settings, "scale_filler", (channels,), default=1)
        bias = read_weight(settings, "bias_filler", (channels,), default=0)
        weights = (scale, bias)
    spec = specs.BatchNormSpec(channels, use_batch_statistics, fraction, eps)
    return ResolvedLayer(spec, top_shapes=(shape,), weights=weights)


def _dropout(layer: RawLayer) -> ResolvedLayer:
    settings = layer.settings("dropout_param")
    ratio = settings.number("dropout_ratio", 0.5)
    layer.require(0 <= ratio < 1, "needs a dropout_ratio of at least 0 and below 1", settings, "dropout_ratio")
    spec = specs.DropoutSpec(ratio, enabled=layer.forced_training_mode())
    return ResolvedLayer(spec, top_shapes=(layer.only_bottom(),))


def _affine(layer: RawLayer, *, multiplies: bool) -> ResolvedLayer:
    """Resolve a Scale or a Bias layer, whose operand is either a second bottom or a weight."""
    layer.require_bottoms(1, up_to=2)
    shape = layer.bottom_shapes[0]
    settings = layer.settings("scale_param" if multiplies else "bias_param")
    axis = layer.axis(settings)
    axis_count = settings.integer("num_axes", 1, minimum=-1)  # -1 means all the remaining axes.

    weights = []
    if len(layer.bottom_shapes) == 2:
        operand_shape = layer.bottom_shapes[1]
        matches = operand_shape == shape[axis : axis + len(operand_shape)]
        layer.require(matches, f"needs bottoms that match from axis {axis}")
    else:
        layer.require(axis > 0 or axis_count == 0, _BATCH_DEPENDENT)
        operand_shape = shape[axis:] if axis_count < 0 else shape[axis : axis + axis_count]
        weights.append(read_weight(settings, "filler", operand_shape, default=1.0 if multiplies else 0.0))
    if multiplies and settings.flag("bias_term", False):
        layer.require(axis > 0 or not operand_shape, _BATCH_DEPENDENT)
        weights.append(read_weight(settings, "bias_filler", operand_shape, default=0))
    return ResolvedLayer(specs.AffineSpec(multiplies, axis), top_shapes=(shape,), weights=tuple(weights))


def _inner_product(layer: RawLayer) -> ResolvedLayer:
    shape = layer.only_bottom()
    settings = layer.settings("inner_product_param")
    axis = layer.axis(settings)
    outputs = settings.integer("num_output", minimum=1)
    transposed = settings.flag("transpose", False)
    layer.require(axis > 0, _BATCH_DEPENDENT)
    inputs = math.prod(shape[axis:])
    weight_shape = (inputs, outputs) if transposed else (outputs, inputs)
    return ResolvedLayer(
        specs.InnerProductSpec(axis, transposed),
        top_shapes=((*shape[:axis], outputs),),
        weights=_weight_and_bias(settings, weight_shape, outputs),
    )


def _activation(function: str, **defaults: float) -> Callable[[RawLayer], ResolvedLayer]:
    """Return the rule for an activation. `defaults` names its settings, in the order of the function's arguments."""

    def rule(layer: RawLayer) -> ResolvedLayer:
        settings = layer.settings(f"{function}_param")
        constants = tuple(settings.number(name, default) for name, default in defaults.items())
        return ResolvedLayer(specs.ActivationSpec(function, constants), top_shapes=(layer.only_bottom(),))

    return rule


def _prelu(layer: RawLayer) -> ResolvedLayer:
    shape = layer.only_bottom()
    settings = layer.settings("prelu_param")
    layer.require(len(shape) >= 2, "needs a bottom with channels")
    slope_count = 1 if settings.flag("channel_shared", False) else shape[1]
    slopes = read_weight(settings, "filler", (slope_count,), default=0.25)
    return ResolvedLayer(specs.ActivationSpec("prelu"), top_shapes=(shape,), weights=(slopes,))


def _eltwise(layer: RawLayer) -> ResolvedLayer:
    layer.require_bottoms(2, up_to=math.inf)
    settings = layer.settings("eltwise_param")
    layer.require(len(set(layer.bottom_shapes)) == 1, "needs bottoms of the same shape")
    operation = settings.choice("operation", ("PROD", "SUM", "MAX"), default="SUM")
    coefficients = tuple(settings.numbers("coeff"))
    counts_match = len(coefficients) in (0, len(layer.bottom_shapes))
    layer.require(counts_match, "needs one coeff for each bottom", settings, "coeff")
    return ResolvedLayer(specs.EltwiseSpec(operation, coefficients), top_shapes=(layer.bottom_shapes[0],))


def _axpy(layer: RawLayer) -> ResolvedLayer:
    layer.require_bottoms(3)
    scale_shape, x_shape, y_shape = layer.bottom_shapes
    scales_channels = scale_shape in (x_shape[:2], (*x_shape[:2], 1, 1))
    layer.require(
        scales_channels and len(x_shape) == 4 and x_shape == y_shape,
        "needs one scale per channel, followed by two bottoms of the same shape",
    )
    return ResolvedLayer(specs.AxpySpec(), top_shapes=(x_shape,))


def _concat(layer: RawLayer) -> ResolvedLayer:
    layer.require_bottoms(1, up_to=math.inf)
    settings = layer.settings("concat_param")
    axis = layer.axis(settings, "concat_dim" if settings.has("concat_dim") else "axis")
    other_dims = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in layer.bottom_shapes}
    layer.require(len(other_dims) == 1, f"needs bottoms that differ only on axis {axis}")
    total = sum(shape[axis] for shape in layer.bottom_shapes)
    return ResolvedLayer(specs.ConcatSpec(axis), top_shapes=(_with_axis_size(layer.bottom_shapes[0], axis, total),))


def _slice(layer: RawLayer) -> ResolvedLayer:
    shape = layer.only_bottom()
    settings = layer.settings("slice_param")
    axis = layer.axis(settings, "slice_dim" if settings.has("slice_dim") else "axis")
    layer.require(axis > 0, "slices the batch, which is not supported")
    slice_points = settings.integers("slice_point", minimum=1)
    part_count = max(layer.top_count, 1)
    if slice_points:
        sizes = tuple(end - start for start, end in pairwise([0, *slice_points, shape[axis]]))
    else:
        sizes = (shape[axis] // part_count,) * part_count
    is_partition = len(sizes) == part_count and min(sizes) > 0 and sum(sizes) == shape[axis]
    layer.require(is_partition, f"cannot slice its bottom into {part_count} tops", settings, "slice_point")
    top_shapes = tuple(_with_axis_size(shape, axis, size) for size in sizes)
    return ResolvedLayer(specs.SliceSpec(axis, sizes), top_shapes)


def _reshaped_to(layer: RawLayer, shape: Shape, copies: int = 1) -> ResolvedLayer:
    same_size = math.prod(shape) == math.prod(layer.bottom_shapes[0])
    layer.require(bool(shape) and same_size, f"cannot reshape its bottom to {shape}")
    return ResolvedLayer(specs.ReshapeSpec(shape[1:], copies), top_shapes=(shape,) * copies)


def _split(layer: RawLayer) -> ResolvedLayer:
    return _reshaped_to(layer, layer.only_bottom(), copies=layer.top_count)


def _flatten(layer: RawLayer) -> ResolvedLayer:
    shape = layer.only_bottom()
    settings = layer.settings("flatten_param")
    start = layer.axis(settings)
    end = layer.axis(settings, "end_axis", default=-1) + 1
    return _reshaped_to(layer, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def _reshape(layer: RawLayer) -> ResolvedLayer:
    """Resolve a Reshape layer. Among its dims, 0 copies the bottom's size on that axis, and -1 is inferred."""
    shape = layer.only_bottom()
    settings = layer.settings("reshape_param")
    axis = settings.integer("axis", 0)
    axis_count = settings.integer("num_axes", -1, minimum=-1)  # -1 means all the remaining axes.
    start = axis if axis >= 0 else len(shape) + axis + 1
    dims = settings.block("shape").integers("dim", minimum=-1)

    copied_axes_exist = all(start + offset < len(shape) for offset, dim in enumerate(dims) if dim == 0)
    is_valid = start >= 0 and copied_axes_exist and dims.count(-1) <= 1 and len(dims) <= MAX_RANK
    layer.require(is_valid, f"cannot reshape its bottom to {dims}")

    new_shape = list(shape[:start])
    new_shape += [shape[start + offset] if dim == 0 else dim for offset, dim in enumerate(dims)]
    if axis_count >= 0:
        new_shape += shape[start + axis_count :]
    if -1 in new_shape:
        known_size = math.prod(size for size in new_shape if size != -1)
        new_shape[new_shape.index(-1)] = math.prod(shape) // known_size
    return _reshaped_to(layer, tuple(new_shape))


def _channel_shuffle(layer: RawLayer) -> ResolvedLayer:
    groups = layer.settings("shuffle_channel_param").integer("group", 1, minimum=1)
    shape = layer.image_bottom()
    layer.require(shape[1] % groups == 0, f"cannot split its channels into {groups} groups")
    return ResolvedLayer(specs.ChannelShuffleSpec(groups), top_shapes=(shape,))


def _softmax(layer: RawLayer) -> ResolvedLayer:
    shape = layer.only_bottom()
    axis = layer.axis(layer.settings("softmax_param"))
    return ResolvedLayer(specs.SoftmaxSpec(axis), top_shapes=(shape,))


def _loss(layer: RawLayer, *, kind: specs.LossKind) -> ResolvedLayer:
    layer.require_bottoms(3 if kind == "contrastive" else 2)
    prediction_shape, target_shape = layer.bottom_shapes[:2]
    settings = layer.settings("loss_param")
    layer.require(len(prediction_shape) >= 1, "needs a batch")
    batch = prediction_shape[0]

    normalization = "VALID" if kind == "softmax" else "BATCH_SIZE"
    if settings.has("normalize"):  # The older setting, which `normalization` overrides.
        normalization = "VALID" if settings.flag("normalize", True) else "BATCH_SIZE"
    spec = specs.LossSpec(
        kind,
        normalization=settings.choice("normalization", ("FULL", "VALID", "BATCH_SIZE", "NONE"), default=normalization),
        ignore_label=settings.integer("ignore_label") if settings.has("ignore_label") else None,
    )

    if spec.takes_class_labels:
        layer.require(
            class_count(prediction_shape) > 0 and math.prod(target_shape) == batch,
            "needs logits and one label for each sample; a per-pixel loss is not supported",
        )
        layer.settings("softmax_param")  # Read it to avoid a warning. Its axis can only be that of the classes.
    else:
        layer.require(math.prod(prediction_shape) == math.prod(target_shape), "needs two bottoms of the same size")

    if kind == "hinge":
        norm = layer.settings("hinge_loss_param").choice("norm", ("L1", "L2"), first_number=1)
        spec = replace(spec, squared=norm == "L2")
    elif kind == "contrastive":
        contrastive = layer.settings("contrastive_loss_param")
        spec = replace(spec, margin=contrastive.number("margin", 1), legacy=contrastive.flag("legacy_version", False))
        layer.require(math.prod(layer.bottom_shapes[2]) == batch, "needs one similarity label for each pair")
    return ResolvedLayer(spec, top_shapes=((),))


def class_count(shape: Shape) -> int:
    """Return the number of classes if a blob can be one row of logits per sample, and otherwise 0."""
    return shape[1] if len(shape) >= 2 and math.prod(shape[2:]) == 1 else 0


def _skipped(layer: RawLayer) -> ResolvedLayer:
    layer.settings("accuracy_param")  # Read it to avoid a warning. The run measures the accuracy itself.
    return ResolvedLayer(specs.SkippedLayerSpec(), top_shapes=((),) * layer.top_count)


RULES: dict[str, Callable[[RawLayer], ResolvedLayer]] = {
    "Convolution": _convolution,
    "ConvolutionDepthwise": partial(_convolution, depthwise=True),
    "DepthwiseConvolution": partial(_convolution, depthwise=True),
    "Deconvolution": partial(_convolution, transposed=True),
    "Pooling": _pooling,
    "LRN": _local_response_norm,
    "BatchNorm": _batch_norm,
    "Scale": partial(_affine, multiplies=True),
    "Bias": partial(_affine, multiplies=False),
    "InnerProduct": _inner_product,
    "ReLU": _activation("relu", negative_slope=0),
    "ReLU6": _activation("relu6"),
    "PReLU": _prelu,
    "ELU": _activation("elu", alpha=1),
    "Sigmoid": _activation("sigmoid"),
    "TanH": _activation("tanh"),
    "Swish": _activation("swish", beta=1),
    "AbsVal": _activation("abs"),
    "BNLL": _activation("softplus"),
    "Power": _activation("power", power=1, scale=1, shift=0),
    "Dropout": _dropout,
    "Eltwise": _eltwise,
    "Axpy": _axpy,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "ShuffleChannel": _channel_shuffle,
    "Softmax": _softmax,
    "SoftmaxWithLoss": partial(_loss, kind="softmax"),
    "HingeLoss": partial(_loss, kind="hinge"),
    "SigmoidCrossEntropyLoss": partial(_loss, kind="sigmoid"),
    "EuclideanLoss": partial(_loss, kind="euclidean"),
    "ContrastiveLoss": partial(_loss, kind="contrastive"),
    "Accuracy": _skipped,
    "Silence": _skipped,
}
