"""Stands in for a Python number that the step only compares, so that the recorder sees each comparison."""

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

_COMPARED_EXACTLY = (bool, int, float, np.float64)


class ComparedNumber:
    """Give one only to code that `is_only_compared` has accepted.

    `number < p` is recorded like `bool(tensor < p)`, so a replay depends on the yes or no, and not on the number. It
    is no subclass of float, since C code could then read its value unseen.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave the comparison to this class.

    def __init__(self, scalar: Tensor) -> None:
        self._tensor = scalar.detach().to(torch.float64 if scalar.is_floating_point() else torch.int64, copy=True)

    def _compare(self, compare: Callable[[Any, Any], Any], other: object) -> Any:
        if isinstance(other, ComparedNumber):
            return bool(compare(self._tensor.double(), other._tensor.to(self._tensor.device, torch.float64)))
        if type(other) not in _COMPARED_EXACTLY:
            return compare(self._tensor.item(), other)
        result = bool(compare(self._tensor.double() if isinstance(other, float) else self._tensor, other))
        return np.bool_(result) if isinstance(other, np.float64) else result

    __lt__ = partialmethod(_compare, operator.lt)
    __le__ = partialmethod(_compare, operator.le)
    __gt__ = partialmethod(_compare, operator.gt)
    __ge__ = partialmethod(_compare, operator.ge)
    __eq__ = partialmethod(_compare, operator.eq)
    __ne__ = partialmethod(_compare, operator.ne)
    __hash__ = None  # type: ignore[assignment]
