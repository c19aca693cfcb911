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
    """Return activation(x), or x if ACTIVATION is None. A number stands for a leaky ReLU with that slope."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # NaN stays NaN.
    elif ACTIVATION == "relu6":
        x = tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif ACTIVATION == "hardswish":
        x *= tl.minimum(tl.maximum(x * (1 / 6) + 0.5, 0.0), 1.0)
    elif ACTIVATION == "silu":
        x *= _sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= _normal(x)[0]
    elif ACTIVATION == "gelu tanh":
        x *= _tanh_gate(x)
    elif ACTIVATION is not None:
        x = tl.where(x < 0, x * ACTIVATION, x)
    return x


@triton.jit
def _derivative(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        gate = _sigmoid(x)
        derivative = gate + gate * x * (1 - gate)
    elif ACTIVATION == "gelu":
        gate, pdf = _normal(x)
        derivative = gate + x * pdf
    elif ACTIVATION == "gelu tanh":
        gate = _tanh_gate(x)
        derivative = gate + gate * (1 - gate) * x * (_GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * x * x)
    else:
        derivative = tl.where(x > 0, 1.0, ACTIVATION)
    return derivative


@triton.jit
def through_activation(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return grad * activation'(x). For a ReLU or a leaky one, x may be its output instead of its input.

    Where the derivative jumps at 6 or ±3, x is first rounded as PyTorch stores it, so that it falls on the same side.
    """
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0, tl.zeros_like(grad), grad)
    elif ACTIVATION == "relu6":
        grad = tl.where((x <= 0) | (x.to(grad.dtype).to(tl.float32) >= 6), tl.zeros_like(grad), grad)
    elif ACTIVATION == "hardswish":
        x = x.to(grad.dtype).to(tl.float32)
        grad = tl.where(x <= -3, 0.0, grad.to(tl.float32) * tl.where(x < 3, x * (1 / 3) + 0.5, 1.0))
    elif ACTIVATION is not None:
        grad = grad.to(tl.float32) * _derivative(x, ACTIVATION)
    return grad
