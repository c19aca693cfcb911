"""Activations and their derivatives, in fp32.

An exact division or a library's error function would take longer than the memory traffic. These need one fast
exponential and one fast square root each, and their absolute error is a few times fp32's machine epsilon.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_GELU_SCALE = tl.constexpr(1.5957691216057308)  # 2 √(2 / π)
_GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Return 1 / x, for x > 0."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1 + tl.exp2(x * -_LOG2_E))


@triton.jit
def _normal(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the standard normal's CDF and PDF, by Abramowitz and Stegun 26.2.17. The error is below 7.5e-8."""
    pdf = tl.exp2(x * x * (-0.5 * _LOG2_E) - 1.3257480647361593)  # The constant is log2 √(2π).
    t = _reciprocal(1 + 0.2316419 * tl.abs(x))
    tail = pdf * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, tail, 1 - tail), pdf


@triton.jit
def _tanh_gate(x: tl.tensor) -> tl.tensor:
    """Return (1 + tanh(√(2 / π) (x + 0.044715 x³))) / 2, computed as a sigmoid."""
    return _sigmoid(x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * x * x))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return activation(x), or x if ACTIVATION is None."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # NaN stays NaN.
    if ACTIVATION == "silu":
        x *= _sigmoid(x)
    if ACTIVATION == "gelu":
        x *= _normal(x)[0]
    if ACTIVATION == "gelu tanh":
        x *= _tanh_gate(x)
    return x


@triton.jit
def through_activation(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return grad * activation'(x). For a ReLU, x may be its output instead of its input."""
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0, tl.zeros_like(grad), grad)
    elif ACTIVATION is not None:
        if ACTIVATION == "silu":
            gate = _sigmoid(x)
            derivative = gate + gate * x * (1 - gate)
        elif ACTIVATION == "gelu":
            gate, pdf = _normal(x)
            derivative = gate + x * pdf
        else:
            gate = _tanh_gate(x)
            derivative = gate + gate * (1 - gate) * x * (_GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * x * x)
        grad = grad.to(tl.float32) * derivative
    return grad
