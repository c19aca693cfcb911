"""Expressions for one element of a tensor, in terms of elements of the tensors that are stored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ...tape.tape import View
from .indexing import Coordinates, Index, address_of, coordinates_at

_ROUNDING = {
    torch.bfloat16: "{}.to(tl.bfloat16).to(tl.float32)",
    torch.float16: "{}.to(tl.float16).to(tl.float32)",
    torch.bool: "({} != 0).to(tl.float32)",
}


class UnfusableError(Exception):
    """These operations cannot share a kernel."""


@dataclass(frozen=True, eq=False)
class Expression:
    """Triton code for an fp32 value, with a `{}` for each operand. A boolean is 0 or 1."""

    template: str
    operands: tuple["Expression", ...] = ()
    dtype: torch.dtype = torch.float32  # The dtype that it has been rounded to.

    def rounded(self, dtype: torch.dtype) -> "Expression":
        if dtype in (self.dtype, torch.float32):
            return replace(self, dtype=dtype)
        return Expression(_ROUNDING[dtype], (self,), dtype)

    def __add__(self, other: "Operand") -> "Expression":
        return apply("{} + {}", self, other)

    def __sub__(self, other: "Operand") -> "Expression":
        return apply("{} - {}", self, other)

    def __rsub__(self, other: float) -> "Expression":
        return apply("{} - {}", other, self)

    def __mul__(self, other: "Operand") -> "Expression":
        return self if other == 1 else apply("{} * {}", self, other)

    def __truediv__(self, other: "Operand") -> "Expression":
        if isinstance(other, Expression) or other == 0:
            return apply("tl.div_rn({}, {})", self, other)
        return self * (1 / other)  # As in PyTorch's CUDA kernel.

    def __rtruediv__(self, other: float) -> "Expression":
        return apply("tl.div_rn({}, {})", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Expression | float


def as_expression(operand: Operand) -> Expression:
    if isinstance(operand, Expression):
        return operand
    number = repr(float(operand)) if math.isfinite(operand) else f'float("{operand}")'
    return Expression(f"tl.full((), {number}, tl.float32)")


def apply(template: str, *operands: Operand) -> Expression:
    return Expression(template, tuple(map(as_expression, operands)))


class Condition(NamedTuple):
    """start <= index < stop."""

    value: Index
    start: int
    stop: int

    @property
    def always_holds(self) -> bool:
        return self.start <= self.value.constant and self.value.limit <= self.stop

    @property
    def never_holds(self) -> bool:
        return self.value.limit <= self.start or self.stop <= self.value.constant

    def __str__(self) -> str:
        return f"({self.value} >= {self.start}) & ({self.value} < {self.stop})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Load(Expression):
    """An element of a stored tensor. Its address is always in bounds, so the conditions only save memory traffic."""

    view: View
    address: Index
    conditions: tuple[Condition, ...]


class Space(NamedTuple):
    """The elements that a kernel goes over, as a matrix."""

    rows: int
    columns: int

    @property
    def row(self) -> Index:
        return Index.along("row", self.rows)

    @property
    def col(self) -> Index:
        return Index.along("col", self.columns)


@dataclass(frozen=True)
class Definition:
    """How to compute any element of one result of an operation."""

    result: View  # It fills its buffer.
    element: Callable[["ElementReader", Coordinates], Expression]
    space: Space | None = None  # What a reduction goes over.
    sums_rows: bool = False  # If so, `element` gives the current row's term. Otherwise a reduction is along each row.
    reads_per_input: int = 1


@dataclass(frozen=True)
class ElementReader:
    """Reads elements of views. Those of a buffer that has a definition are computed, and the others are loaded."""

    definitions: Mapping[int, Definition]
    conditions: tuple[Condition, ...] = ()  # What is read is used only where these hold.
    _computed: dict[object, Expression] = field(default_factory=dict)

    def __call__(self, view: View, coordinates: Coordinates) -> Expression:
        definition = self.definitions.get(view.buffer)
        if not definition:
            address = address_of(coordinates, view.strides)
            return Load("", dtype=view.dtype, view=view, address=address, conditions=self.conditions)
        if definition.sums_rows or definition.result.dtype != view.dtype:
            raise UnfusableError
        return self.computed(definition, address_of(coordinates, view.strides, view.offset)).rounded(view.dtype)

    def computed(self, definition: Definition, address: Index) -> Expression:
        """Return an element of the definition's result, before it is rounded."""
        result = definition.result
        key = result.buffer, address, self.conditions
        if key not in self._computed:
            self._computed[key] = definition.element(self, coordinates_at(address, result.sizes, result.strides))
        return self._computed[key]

    def under(self, *conditions: Condition) -> "ElementReader":
        """Return a reader with these conditions in place of its own."""
        return replace(self, conditions=conditions)
