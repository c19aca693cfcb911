"""The activations and their slopes, in fp32.

A full division, or a library's error function, would take longer than the memory does. These need one fast
exponential and one fast root each, and are within a few of fp32's rounding errors of 1.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_TWICE_ROOT = tl.constexpr(1.5957691216057308)  # 2 √(2 / π)
_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _reciprocal(positive: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def _sigmoid(value: tl.tensor) -> tl.tensor:
    return _reciprocal(1 + tl.exp2(value * -_LOG2_E))


@triton.jit
def _normal(value: tl.tensor) -> tuple[tl.tensor, ...]:
    """The standard normal's distribution function and its density: Abramowitz and Stegun 26.2.17, within 7.5e-8."""
    density = tl.exp2(value * value * (-0.5 * _LOG2_E) - 1.3257480647361593)  # That is log2 √(2π).
    t = _reciprocal(1 + 0.2316419 * tl.abs(value))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(value < 0, tail, 1 - tail), density


@triton.jit
def _tanh_gate(value: tl.tensor) -> tl.tensor:
    return _sigmoid(value * (_TWICE_ROOT + _TWICE_ROOT * _CUBIC * value * value))


@triton.jit
def activated(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        value = tl.where(value < 0, 0.0, value)  # NaN stays NaN.
    if ACTIVATION == "silu":
        value *= _sigmoid(value)
    if ACTIVATION == "gelu":
        value *= _normal(value)[0]
    if ACTIVATION == "gelu tanh":
        value *= _tanh_gate(value)
    return value


@triton.jit
def through_activation(gradient: tl.tensor, value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`value` is the activation's input. For a ReLU, its result will do."""
    if ACTIVATION == "relu":
        gradient = tl.where(value <= 0, tl.zeros_like(gradient), gradient)
    elif ACTIVATION is not None:
        if ACTIVATION == "silu":
            gate = _sigmoid(value)
            slope = gate + gate * value * (1 - gate)
        elif ACTIVATION == "gelu":
            gate, density = _normal(value)
            slope = gate + value * density
        else:
            gate = _tanh_gate(value)
            slope = gate + gate * (1 - gate) * value * (_TWICE_ROOT + 3 * _TWICE_ROOT * _CUBIC * value * value)
        gradient = gradient.to(tl.float32) * slope
    return gradient
