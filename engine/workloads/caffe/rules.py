"""A rule for each Caffe layer type: from its settings and bottoms to its action, tops and weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from . import actions as a
from .actions import Pair, Shape
from .fillers import weight
from .section import Section


@dataclass(frozen=True)
class Resolved:
    action: a.Action
    tops: tuple[Shape, ...]
    weights: tuple[a.Weight, ...] = ()


@dataclass(frozen=True)
class Call:
    layer: Section
    bottoms: tuple[Shape, ...]
    top_count: int

    def require(self, holds: bool, problem: str, settings: Section | None = None, setting: str | None = None) -> None:
        """The error stands at the line of `setting`, if one setting is to blame."""
        if not holds:
            raise (settings or self.layer).error(self._about(problem), setting)

    def own_phase(self) -> bool | None:
        """Whether it acts as in training, if its own `phase` overrides the network's."""
        return self.layer.choice("phase", a.PHASES) == "TRAIN" if self.layer.has("phase") else None

    def _about(self, problem: str) -> str:
        shapes = ", ".join("×".join(map(str, shape)) or "a scalar" for shape in self.bottoms) or "none"
        return f"layer {self.layer.text('name')!r} {problem} (its bottoms: {shapes})."

    def count(self, least: int, most: float | None = None) -> Shape:
        """Check the number of bottoms, and give the first."""
        wanted = f"{least} bottom{'s' * (least > 1)}" + (" or more" if most else "")
        if len(self.bottoms) < least:
            raise self.layer.lacking(self._about(f"needs {wanted}"))
        self.require(len(self.bottoms) <= (most or least), f"needs {wanted}")
        return self.bottoms[0]

    def images(self) -> Shape:
        self.require(len(self.count(1)) == 4, "needs a bottom of batch×channels×height×width")
        return self.bottoms[0]

    def axis(self, settings: Section, name: str = "axis", default: int = 1) -> int:
        axis, rank = settings.integer(name, default), len(self.bottoms[0])
        self.require(-rank <= axis < rank, f"has no axis {axis}", settings, name)
        return axis % rank


def _pair(settings: Section, name: str, default: int | None, least: int) -> Pair:
    stem = name.removesuffix("_size")
    if name != "dilation" and (settings.has(f"{stem}_h") or settings.has(f"{stem}_w")):
        return settings.integer(f"{stem}_h", default, least), settings.integer(f"{stem}_w", default, least)
    values = settings.integers(name, least) or [settings.integer(name, default, least)]
    if len(values) > 2:
        raise settings.error(f"{name} has {len(values)} values; only two-dimensional layers are supported.", name, 2)
    return values[0], values[-1]


def _weights_and_bias(settings: Section, shape: Shape, outputs: int) -> tuple[a.Weight, ...]:
    both = weight(settings, "weight_filler", shape), weight(settings, "bias_filler", (outputs,), 0)
    return both if settings.flag("bias_term", True) else both[:1]


def _convolution(call: Call, transposed: bool = False, depthwise: bool = False) -> Resolved:
    batch, channels, *size = call.images()
    settings = call.layer.section("convolution_param")
    call.require(call.axis(settings) == 1, "must convolve over axis 1")
    outputs, groups = (
        settings.integer("num_output", least=1),
        settings.integer("group", channels if depthwise else 1, 1),
    )
    divisible = channels % groups == 0 == outputs % groups
    call.require(divisible, f"cannot split its channels into {groups} groups", settings, "group")
    kernel, stride = _pair(settings, "kernel_size", None, 1), _pair(settings, "stride", 1, 1)
    pad, dilation = _pair(settings, "pad", 0, 0), _pair(settings, "dilation", 1, 1)
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    output = [
        s * (n - 1) + r - 2 * p if transposed else (n + 2 * p - r) // s + 1
        for n, r, s, p in zip(size, reach, stride, pad, strict=True)
    ]
    call.require(min(output) >= 1, "has a kernel larger than its input", settings, "kernel_size")
    shape = (channels, outputs // groups, *kernel) if transposed else (outputs, channels // groups, *kernel)
    action = a.Convolution(stride, pad, dilation, groups, transposed)
    return Resolved(action, ((batch, outputs, *output),), _weights_and_bias(settings, shape, outputs))


def _pooling(call: Call) -> Resolved:
    batch, channels, height, width = call.images()
    settings = call.layer.section("pooling_param")
    method = settings.choice("pool", ("MAX", "AVE", "STOCHASTIC"))
    call.require(method != "STOCHASTIC", "uses stochastic pooling, which is not supported", settings, "pool")
    kernel = (height, width) if settings.flag("global_pooling", False) else _pair(settings, "kernel_size", None, 1)
    stride, pad = _pair(settings, "stride", 1, 1), _pair(settings, "pad", 0, 0)
    call.require(pad[0] < kernel[0] and pad[1] < kernel[1], "needs a pad smaller than its kernel", settings, "pad")
    round_up = settings.flag("ceil_mode", True) & (settings.choice("round_mode", ("CEIL", "FLOOR")) == "CEIL")

    def windows(n: int, k: int, s: int, p: int) -> int:
        count = (n + 2 * p - k + (s - 1) * round_up) // s + 1
        return count - (any(pad) and (count - 1) * s >= n + p)  # The last may not start in the padding.

    rows, columns = map(windows, (height, width), kernel, stride, pad)
    call.require(min(rows, columns) >= 1, "has a kernel larger than its input", settings, "kernel_size")
    action = a.Pooling(method == "AVE", kernel, stride, pad, round_up, (rows, columns))
    return Resolved(action, ((batch, channels, rows, columns),))


def _local_response(call: Call) -> Resolved:
    settings = call.layer.section("lrn_param")
    size = settings.integer("local_size", 5, 1)
    call.require(size % 2 == 1 and size < 1000, "needs an odd local_size, below 1,000", settings, "local_size")
    within = settings.choice("norm_region", ("ACROSS_CHANNELS", "WITHIN_CHANNEL")) == "WITHIN_CHANNEL"
    constants = settings.number("alpha", 1), settings.number("beta", 0.75), settings.number("k", 1)
    return Resolved(a.LocalResponse(within, size, *constants), (call.images(),))


def _batch_norm(call: Call) -> Resolved:
    shape, settings = call.count(1), call.layer.section("batch_norm_param")
    call.require(len(shape) >= 2, "needs a bottom with channels")
    fraction, eps = (
        settings.number("moving_average_fraction", 0.999, 0, 1),
        settings.number("eps", 1e-5, 1e-30),
    )
    training = False if settings.flag("use_global_stats", False) else call.own_phase()
    if training is False and not settings.flag("use_global_stats", True):
        training = True
    # NVIDIA's Caffe folds Scale into this layer, and takes either filler as asking for that.
    scaled = settings.flag("scale_bias", False) or settings.has("scale_filler") or settings.has("bias_filler")
    weights = weight(settings, "scale_filler", shape[1:2], 1), weight(settings, "bias_filler", shape[1:2], 0)
    return Resolved(a.BatchNorm(shape[1], training, fraction, eps), (shape,), weights if scaled else ())


def _dropout(call: Call) -> Resolved:
    settings = call.layer.section("dropout_param")
    ratio = settings.number("dropout_ratio", 0.5)
    call.require(0 <= ratio < 1, "needs a dropout_ratio from 0 to below 1", settings, "dropout_ratio")
    return Resolved(a.Dropout(ratio, call.own_phase()), (call.count(1),))


def _affine(call: Call, scales: bool) -> Resolved:
    shape, settings = call.count(1, 2), call.layer.section("scale_param" if scales else "bias_param")
    axis, axes = call.axis(settings), settings.integer("num_axes", 1, -1)
    if len(call.bottoms) == 2:
        operand, weights = call.bottoms[1], []
        call.require(operand == shape[axis : axis + len(operand)], f"needs bottoms that match from axis {axis}")
    else:
        call.require(axis > 0 or axes == 0, "would have weights that depend on the batch size")
        operand = shape[axis:] if axes < 0 else shape[axis : axis + axes]
        weights = [weight(settings, "filler", operand, float(scales))]
    if scales and settings.flag("bias_term", False):
        call.require(axis > 0 or not operand, "would have weights that depend on the batch size")
        weights.append(weight(settings, "bias_filler", operand, 0))
    return Resolved(a.Affine(scales, axis), (shape,), tuple(weights))


def _inner_product(call: Call) -> Resolved:
    shape, settings = call.count(1), call.layer.section("inner_product_param")
    axis, outputs, transposed = (
        call.axis(settings),
        settings.integer("num_output", least=1),
        settings.flag("transpose", False),
    )
    call.require(axis > 0, "would have weights that depend on the batch size")
    matrix = (outputs, math.prod(shape[axis:]))[:: -1 if transposed else 1]
    return Resolved(
        a.InnerProduct(axis, transposed),
        ((*shape[:axis], outputs),),
        _weights_and_bias(settings, matrix, outputs),
    )


def _pointwise(function: str, **defaults: float) -> Callable[[Call], Resolved]:
    def rule(call: Call) -> Resolved:
        settings = call.layer.section(f"{function}_param")
        constants = tuple(settings.number(name, default) for name, default in defaults.items())
        return Resolved(a.Pointwise(function, constants), (call.count(1),))

    return rule


def _prelu(call: Call) -> Resolved:
    shape, settings = call.count(1), call.layer.section("prelu_param")
    call.require(len(shape) >= 2, "needs a bottom with channels")
    slopes = weight(settings, "filler", (1 if settings.flag("channel_shared", False) else shape[1],), 0.25)
    return Resolved(a.Pointwise("prelu"), (shape,), (slopes,))


def _eltwise(call: Call) -> Resolved:
    shape, settings = call.count(2, math.inf), call.layer.section("eltwise_param")
    call.require(len(set(call.bottoms)) == 1, "needs bottoms of one shape")
    operation, coefficients = (
        settings.choice("operation", ("PROD", "SUM", "MAX"), "SUM"),
        settings.numbers("coeff"),
    )
    call.require(len(coefficients) in (0, len(call.bottoms)), "needs one coeff for each bottom", settings, "coeff")
    return Resolved(a.Combine(operation, tuple(coefficients)), (shape,))


def _axpy(call: Call) -> Resolved:
    scale, (_, x, y) = call.count(3), call.bottoms
    call.require(
        x == y and len(x) == 4 and scale in (x[:2], (*x[:2], 1, 1)),
        "needs a scale a channel, then two equal shapes",
    )
    return Resolved(a.Combine("AXPY"), (x,))


def _concat(call: Call) -> Resolved:
    shape, settings = call.count(1, math.inf), call.layer.section("concat_param")
    axis = call.axis(settings, "concat_dim" if settings.has("concat_dim") else "axis")
    others = {(len(bottom), bottom[:axis], bottom[axis + 1 :]) for bottom in call.bottoms}
    call.require(len(others) == 1, f"needs bottoms that differ only on axis {axis}")
    return Resolved(a.Concat(axis), ((*shape[:axis], sum(b[axis] for b in call.bottoms), *shape[axis + 1 :]),))


def _slice(call: Call) -> Resolved:
    shape, settings = call.count(1), call.layer.section("slice_param")
    axis = call.axis(settings, "slice_dim" if settings.has("slice_dim") else "axis")
    call.require(axis > 0, "slices the batch, which is not supported")
    points, parts = settings.integers("slice_point", 1), max(call.top_count, 1)
    sizes = (
        tuple(end - start for start, end in pairwise([0, *points, shape[axis]]))
        if points
        else (shape[axis] // parts,) * parts
    )
    call.require(
        len(sizes) == parts and min(sizes) > 0 and sum(sizes) == shape[axis],
        f"cannot cut {parts} tops",
        settings,
        "slice_point",
    )
    return Resolved(a.Slice(axis, sizes), tuple((*shape[:axis], size, *shape[axis + 1 :]) for size in sizes))


def _reshaped(call: Call, shape: Shape, copies: int = 1) -> Resolved:
    call.require(bool(shape) and math.prod(shape) == math.prod(call.bottoms[0]), f"cannot take the shape {shape}")
    return Resolved(a.Reshape(shape[1:], copies), (shape,) * copies)


def _flatten(call: Call) -> Resolved:
    shape, settings = call.count(1), call.layer.section("flatten_param")
    first, last = call.axis(settings), call.axis(settings, "end_axis", -1)
    return _reshaped(call, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def _reshape(call: Call) -> Resolved:
    shape, settings = call.count(1), call.layer.section("reshape_param")
    axis, axes = settings.integer("axis", 0), settings.integer("num_axes", -1, -1)
    first = axis if axis >= 0 else len(shape) + axis + 1
    sizes = settings.section("shape").integers("dim", -1)
    copies_fit = all(first + at < len(shape) for at, size in enumerate(sizes) if size == 0)
    call.require(
        first >= 0 and copies_fit and sizes.count(-1) <= 1 and len(sizes) <= 32,
        f"cannot take the shape {sizes}",
    )
    new = [
        *shape[:first],
        *(size or shape[first + at] for at, size in enumerate(sizes)),
        *(shape[first + axes :] if axes >= 0 else ()),
    ]
    return _reshaped(call, tuple(math.prod(shape) // -math.prod(new) if size == -1 else size for size in new))


def _shuffle(call: Call) -> Resolved:
    groups = call.layer.section("shuffle_channel_param").integer("group", 1, 1)
    call.require(call.images()[1] % groups == 0, f"cannot split its channels into {groups} groups")
    return Resolved(a.Shuffle(groups), (call.images(),))


def _softmax(call: Call) -> Resolved:
    shape, settings = call.count(1), call.layer.section("softmax_param")
    return Resolved(a.Softmax(call.axis(settings)), (shape,))


def _loss(function: str, call: Call) -> Resolved:
    scores, settings = call.count(3 if function == "contrastive" else 2), call.layer.section("loss_param")
    call.require(len(scores) >= 1, "needs a batch")
    normalization = "VALID" if function == "softmax" else "BATCH_SIZE"
    if settings.has("normalize"):
        normalization = "VALID" if settings.flag("normalize", True) else "BATCH_SIZE"
    normalization = settings.choice("normalization", ("FULL", "VALID", "BATCH_SIZE", "NONE"), normalization)
    ignored, margin = settings.integer("ignore_label") if settings.has("ignore_label") else None, 1.0
    if function in ("softmax", "hinge"):
        one_each = len(scores) >= 2 and math.prod(scores[2:]) == 1 and math.prod(call.bottoms[1]) == scores[0]
        call.require(one_each, "needs class scores and one label for each sample; a loss a pixel is not supported")
        call.layer.section("softmax_param")  # Any axis that it can name is that of the classes.
        if function == "hinge" and call.layer.section("hinge_loss_param").choice("norm", ("L1", "L2"), first=1) == "L2":
            function += "_l2"
    else:
        call.require(math.prod(scores) == math.prod(call.bottoms[1]), "needs two bottoms of one size")
    if function == "contrastive":
        pairs = call.layer.section("contrastive_loss_param")
        margin, function = (
            pairs.number("margin", 1),
            function + "_legacy" * pairs.flag("legacy_version", False),
        )
        call.require(math.prod(call.bottoms[2]) == scores[0], "needs one similarity for each pair")
    return Resolved(a.Loss(function, normalization, ignored, margin), ((),))


def _observer(call: Call) -> Resolved:
    call.layer.section("accuracy_param")  # The run measures accuracy itself.
    return Resolved(a.Observer(), ((),) * call.top_count)


RULES: dict[str, Callable[[Call], Resolved]] = {
    "Convolution": _convolution,
    "ConvolutionDepthwise": partial(_convolution, depthwise=True),
    "DepthwiseConvolution": partial(_convolution, depthwise=True),
    "Deconvolution": partial(_convolution, transposed=True),
    "Pooling": _pooling,
    "LRN": _local_response,
    "BatchNorm": _batch_norm,
    "Scale": partial(_affine, scales=True),
    "Bias": partial(_affine, scales=False),
    "InnerProduct": _inner_product,
    "ReLU": _pointwise("relu", negative_slope=0),
    "ReLU6": _pointwise("relu6"),
    "PReLU": _prelu,
    "ELU": _pointwise("elu", alpha=1),
    "Sigmoid": _pointwise("sigmoid"),
    "TanH": _pointwise("tanh"),
    "Swish": _pointwise("swish", beta=1),
    "AbsVal": _pointwise("abs"),
    "BNLL": _pointwise("softplus"),
    "Power": _pointwise("power", power=1, scale=1, shift=0),
    "Dropout": _dropout,
    "Eltwise": _eltwise,
    "Axpy": _axpy,
    "Concat": _concat,
    "Slice": _slice,
    "Split": lambda call: _reshaped(call, call.count(1), call.top_count),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "ShuffleChannel": _shuffle,
    "Softmax": _softmax,
    "SoftmaxWithLoss": partial(_loss, "softmax"),
    "HingeLoss": partial(_loss, "hinge"),
    "SigmoidCrossEntropyLoss": partial(_loss, "sigmoid"),
    "EuclideanLoss": partial(_loss, "euclidean"),
    "ContrastiveLoss": partial(_loss, "contrastive"),
    "Accuracy": _observer,
    "Silence": _observer,
}
