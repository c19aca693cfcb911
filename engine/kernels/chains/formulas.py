"""The arithmetic of each operator that a chain can hold.

A formula takes the operator's arguments in the order of its schema, with an Expression in place of each tensor. It
raises UnfusableError for arguments that it does not support.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from ..transformer.gelu import fast_gelu, fast_gelu_backward
from .expressions import Expression, Operand, UnfusableError, apply, as_expression

_aten = torch.ops.aten
_GELU_VARIANTS = {"none": "gelu", "tanh": "gelu tanh"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MAX_EXPONENT = 4
_TANH_SERIES = (-17 / 315, 2 / 15, -1 / 3, 1)  # Of tanh(x) / x, in falling powers of x².

_where = partial(apply, "tl.where({} != 0, {}, {})")
_where_less = partial(apply, "tl.where({} < {}, {}, {})")
_fma = partial(apply, "tl.fma({}, {}, {})")
_abs = partial(apply, "tl.abs({})")
_exp = partial(apply, "tl.exp({})")
_sqrt = partial(apply, "tl.sqrt_rn({})")
_rsqrt = partial(apply, "tl.rsqrt({})")
_row_sum = partial(apply, "tl.sum(tl.where(mask, {}, 0.0), 1)[:, None]")
_row_max = partial(apply, 'tl.max(tl.where(mask, {}, float("-inf")), 1)[:, None]')


def _tanh(x: Expression) -> Expression:
    """Return 2 / (1 + exp(-2x)) - 1 or, near 0 where that cancels, a series. The relative error is about 10⁻⁶."""
    root = _rsqrt(1 + apply("tl.exp2({})", x * (-2 / math.log(2))))  # A division would take longer.
    square = x * x
    series = reduce(lambda total, term: _fma(total, square, term), _TANH_SERIES[1:], as_expression(_TANH_SERIES[0]))
    return _where_less(_abs(x), 0.25, x * series, _fma(root + root, root, -1))


def _power(x: Expression, exponent: float) -> Expression:
    if not (abs(exponent) <= _MAX_EXPONENT and float(2 * exponent).is_integer()):
        raise UnfusableError
    if exponent == -0.5:
        return _rsqrt(x)
    factors = [x] * int(abs(exponent))
    if exponent % 1:
        factors.append(_sqrt(x))
    product = reduce(operator.mul, factors) if factors else as_expression(1)
    return product if exponent >= 0 else 1 / product


def _compare(symbol: str, x: Expression, y: Operand) -> Expression:
    """PyTorch first converts both sides to one dtype. For a number, that is the tensor's."""
    if not isinstance(y, Expression) and x.dtype.is_floating_point:
        y = as_expression(y).rounded(x.dtype)
    if not isinstance(x, Expression) or as_expression(y).dtype != x.dtype:
        raise UnfusableError
    return apply(f"({{}} {symbol} {{}}).to(tl.float32)", x, y)


def _clamp(x: Expression, low: float | None = None, high: float | None = None) -> Expression:
    """A NaN stays a NaN."""
    if any(bound is not None and math.isnan(bound) for bound in (low, high)):
        raise UnfusableError
    x = x if low is None else _where_less(x, low, low, x)
    return x if high is None else _where_less(high, x, high, x)


def activated(x: Expression, activation: str, *_: Any) -> Expression:
    return apply(f'activated({{}}, "{activation}")', x)


def _through_activation(grad: Expression, x: Expression, activation: str, *_: Any) -> Expression:
    return apply(f'through_activation({{}}, {{}}, "{activation}")', grad, x)


def _with_tensor_or_scalar(name: str, formula: Callable[..., Operand]) -> dict[Any, Callable[..., Operand]]:
    packet = getattr(_aten, name)
    return {packet.Tensor: formula, packet.Scalar: formula}


POINTWISE: dict[Any, Callable[..., Operand]] = {
    **_with_tensor_or_scalar("add", lambda x, y, alpha: x + y * alpha),
    **_with_tensor_or_scalar("sub", lambda x, y, alpha: x - y * alpha),
    **_with_tensor_or_scalar("rsub", lambda x, y, alpha: y - x * alpha),
    **_with_tensor_or_scalar("mul", operator.mul),
    **_with_tensor_or_scalar("div", operator.truediv),
    **_with_tensor_or_scalar("masked_fill", lambda x, mask, value: _where(mask, value, x)),
    _aten.clone.default: lambda x, *_: x,
    _aten._to_copy.default: lambda x, *_: x,
    _aten.scalar_tensor.default: lambda value, *_: value,
    _aten.zeros_like.default: lambda *_: 0,
    _aten.neg.default: lambda x: -1 * x,
    _aten.abs.default: _abs,
    _aten.sgn.default: lambda x: _where_less(x, 0, -1, _where_less(0, x, 1, 0)),
    _aten.reciprocal.default: lambda x: 1 / x,
    _aten.addcmul.default: lambda x, y, z, scale: x + y * scale * z,
    _aten.pow.Tensor_Scalar: _power,
    _aten.sqrt.default: _sqrt,
    _aten.rsqrt.default: _rsqrt,
    _aten.exp.default: _exp,
    _aten.log.default: partial(apply, "tl.log({})"),
    _aten.sin.default: partial(apply, "tl.sin({})"),
    _aten.cos.default: partial(apply, "tl.cos({})"),
    _aten.erf.default: partial(apply, "tl.erf({})"),
    _aten.where.self: _where,
    _aten.logical_and.default: partial(apply, "(({} != 0) & ({} != 0)).to(tl.float32)"),
    _aten.bitwise_not.default: lambda x: 1 - x,  # Of the supported dtypes, it takes only booleans.
    _aten.clamp.default: _clamp,
    _aten.clamp_min.default: _clamp,
    _aten.relu.default: lambda x: _clamp(x, 0),
    _aten.threshold_backward.default: lambda grad, x, threshold: _where(_compare("<=", x, threshold), 0, grad),
    _aten.tanh.default: _tanh,
    _aten.tanh_backward.default: lambda grad, y: grad * (1 - y * y),
    _aten.sigmoid.default: partial(apply, "tl.sigmoid({})"),
    _aten.sigmoid_backward.default: lambda grad, y: grad * (1 - y) * y,
    _aten.silu.default: lambda x: activated(x, "silu"),
    _aten.silu_backward.default: lambda grad, x: _through_activation(grad, x, "silu"),
    _aten.gelu.default: lambda x, variant: activated(x, _GELU_VARIANTS[variant]),
    _aten.gelu_backward.default: lambda grad, x, variant: _through_activation(grad, x, _GELU_VARIANTS[variant]),
    _aten.native_dropout_backward.default: lambda grad, mask, scale: grad * mask * scale,
    fast_gelu: activated,
    fast_gelu_backward: _through_activation,
}
for _name, _symbol in _COMPARISONS.items():
    POINTWISE |= _with_tensor_or_scalar(_name, partial(_compare, _symbol))


def _normalized(n: int, x: Expression, eps: float) -> tuple[Expression, Expression]:
    """Return x divided by its root mean square, and the factor that does so."""
    rstd = _rsqrt(_row_sum(x * x) / n + eps)
    return x * rstd, rstd


def _scaled(x: Expression, weight: Expression | None) -> Expression:
    return x if weight is None else x * weight


def _layer_norm(
    n: int, x: Expression, _: Any, weight: Expression | None, bias: Expression | None, eps: float
) -> tuple[Expression, ...]:
    mean = _row_sum(x) / n
    x_hat, rstd = _normalized(n, x - mean, eps)
    y = _scaled(x_hat, weight)
    return y if bias is None else y + bias, mean, rstd


def _layer_norm_backward(
    n: int,
    dy: Expression,
    x: Expression,
    _: Any,
    mean: Expression,
    rstd: Expression,
    weight: Expression | None,
    *rest: Any,
) -> tuple[Expression, ...]:
    x_hat, wdy = (x - mean) * rstd, _scaled(dy, weight)
    return (wdy - _row_sum(wdy) / n - x_hat * (_row_sum(wdy * x_hat) / n)) * rstd, dy * x_hat, dy


def _rms_norm(n: int, x: Expression, _: Any, weight: Expression | None, eps: float | None) -> tuple[Expression, ...]:
    x_hat, rstd = _normalized(n, x, torch.finfo(torch.float32).eps if eps is None else eps)
    return _scaled(x_hat, weight), rstd


def _rms_norm_backward(
    n: int, dy: Expression, x: Expression, _: Any, rstd: Expression, weight: Expression | None, *rest: Any
) -> tuple[Expression, ...]:
    x_hat, wdy = x * rstd, _scaled(dy, weight)
    return (wdy - x_hat * (_row_sum(wdy * x_hat) / n)) * rstd, dy * x_hat


def _softmax(n: int, logits: Expression, *_: Any) -> tuple[Expression, ...]:
    exponentials = _exp(logits - _row_max(logits))
    return (exponentials * (1 / _row_sum(exponentials)),)


def _variance(n: int, x: Expression, _: Any, correction: float | None, *rest: Any) -> tuple[Expression, ...]:
    centered = x - _row_sum(x) / n
    return (_row_sum(centered * centered) / max(n - (1 if correction is None else correction), 0),)


def _vector_norm(n: int, x: Expression, order: float, *_: Any) -> tuple[Expression, ...]:
    if order != 2:
        raise UnfusableError
    return (_sqrt(_row_sum(x * x)),)


# These reduce along the last dimension. They take its length first, and return an Expression for each result.
ROW_WISE: dict[Any, Callable[..., tuple[Expression, ...]]] = {
    _aten.sum.dim_IntList: lambda n, x, *_: (_row_sum(x),),
    _aten.mean.dim: lambda n, x, *_: (_row_sum(x) / n,),
    _aten.var.correction: _variance,
    _aten.linalg_vector_norm.default: _vector_norm,
    _aten._softmax.default: _softmax,
    _aten._softmax_backward_data.default: lambda n, dy, y, *_: (y * (dy - _row_sum(dy * y)),),
    _aten.native_layer_norm.default: _layer_norm,
    _aten.native_layer_norm_backward.default: _layer_norm_backward,
    _aten._fused_rms_norm.default: _rms_norm,
    _aten._fused_rms_norm_backward.default: _rms_norm_backward,
}
# Their results after the first are the parameters' gradients. The formula gives one row's term of each.
WITH_PARAMETER_GRADIENTS = (_aten.native_layer_norm_backward.default, _aten._fused_rms_norm_backward.default)
