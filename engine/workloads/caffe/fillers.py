"""Caffe's fillers, which say how a weight starts."""

import math

from .actions import Filler, Shape, Weight
from .section import Section

_KINDS = ("constant", "gaussian", "uniform", "xavier", "msra", "positive_unitball", "bilinear")


def weight(settings: Section, name: str, shape: Shape, default: float | None = None) -> Weight:
    """`default` is the constant to use if the file names no filler."""
    if not settings.has(name):
        return Weight(shape, None if default is None else Filler(centre=default))
    return Weight(shape, _filler(settings.section(name), shape))


def he_filler(shape: Shape) -> Filler:
    return Filler("gaussian", spread=math.sqrt(2 / math.prod(shape[1:])))


def _filler(section: Section, shape: Shape) -> Filler:
    kind, rows = section.choice("type", _KINDS), shape[0] if shape else 1
    if kind == "constant":
        return Filler(centre=section.number("value", 0))
    if kind == "gaussian":
        sparse = section.integer("sparse", -1, least=-1)
        keep = min(sparse / rows, 1.0) if sparse >= 0 else 1.0
        return Filler(kind, section.number("mean", 0), section.number("std", 1, least=0), keep)
    if kind == "uniform":
        low = section.number("min", 0)
        high = section.number("max", 1, least=low)
        return Filler(kind, (low + high) / 2, (high - low) / 2)
    if kind in ("xavier", "msra"):
        fan_in, fan_out = math.prod(shape) / rows, math.prod(shape) / (shape[1] if len(shape) > 1 else 1)
        fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
        fan = fans[section.choice("variance_norm", list(fans))]
        return (
            Filler("uniform", spread=math.sqrt(3 / fan))
            if kind == "xavier"
            else Filler("gaussian", spread=math.sqrt(2 / fan))
        )
    if kind == "bilinear" and len(shape) != 4:
        raise section.error("a bilinear filler is for a convolution's weights.", "type")
    return Filler(kind)
