"""Reads Caffe's fillers, which say how a weight is initialised."""

import math

from .block import PrototxtBlock
from .specs import FillerSpec, Shape, WeightSpec

_FILLER_TYPES = ("constant", "gaussian", "uniform", "xavier", "msra", "positive_unitball", "bilinear")


def read_weight(settings: PrototxtBlock, filler_name: str, shape: Shape, default: float | None = None) -> WeightSpec:
    """Return a weight with the filler that `settings` gives under that name, or else with the constant `default`."""
    if settings.has(filler_name):
        return WeightSpec(shape, _read_filler(settings.block(filler_name), shape))
    if default is None:
        return WeightSpec(shape, filler=None)
    return WeightSpec(shape, FillerSpec("constant", mean=default))


def msra_filler(fan: float) -> FillerSpec:
    """Return He initialisation, which Caffe calls msra."""
    return FillerSpec("gaussian", spread=math.sqrt(2 / fan))


def _read_filler(block: PrototxtBlock, shape: Shape) -> FillerSpec:
    kind = block.choice("type", _FILLER_TYPES)
    outputs = shape[0] if shape else 1
    if kind == "constant":
        return FillerSpec(kind, mean=block.number("value", 0))
    if kind == "gaussian":
        sparse = block.integer("sparse", -1, minimum=-1)  # The mean number of non-zero weights per input.
        density = min(sparse / outputs, 1.0) if sparse >= 0 else 1.0
        return FillerSpec(kind, mean=block.number("mean", 0), spread=block.number("std", 1, minimum=0), density=density)
    if kind == "uniform":
        low = block.number("min", 0)
        high = block.number("max", 1, minimum=low)
        return FillerSpec(kind, mean=(low + high) / 2, spread=(high - low) / 2)
    if kind == "xavier":
        return FillerSpec("uniform", spread=math.sqrt(3 / _fan(block, shape)))
    if kind == "msra":
        return msra_filler(_fan(block, shape))
    if kind == "bilinear" and len(shape) != 4:
        raise block.error("a bilinear filler is only for a convolution's weights.", "type")
    return FillerSpec(kind)


def _fan(block: PrototxtBlock, shape: Shape) -> float:
    """Return the fan-in, the fan-out or their mean, as the filler's `variance_norm` chooses."""
    outputs = shape[0] if shape else 1
    inputs = shape[1] if len(shape) > 1 else 1
    fan_in = math.prod(shape) / outputs
    fan_out = math.prod(shape) / inputs
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[block.choice("variance_norm", list(fans))]
