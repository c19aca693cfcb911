"""The Tape: a step's operations, with every tensor reduced to a view of a numbered buffer."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from ..device.torch_private import (
    Operator,
    declared_writes,
    operator_name,
    parameter_default,
    parameter_names,
    with_lazy_bits,
)
from ..errors import SourceLine
from ..planning.graph import Stripe
from ..runs.run import TOP_LEVEL, Layer, Phase

T = TypeVar("T")


class Key(NamedTuple):
    """Names one of a step's outputs, or one tensor of its state."""

    kind: Literal["loss", "result", "gradient", "parameter", "update", "optimizer state", "buffer", "random state"]
    name: str


LOSS_KEY = Key("loss", "loss")
Tensors = dict[Key, torch.Tensor]


@dataclass(frozen=True, slots=True)
class View:
    buffer: int
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    conjugate: bool = False  # PyTorch conjugates and negates lazily, by a bit on the view.
    negative: bool = False

    @property
    def byte_range(self) -> tuple[int, int]:
        """From its first byte to past its last. An empty view still depends on its buffer existing."""
        if 0 in self.sizes:
            return 0, 1
        last = self.offset + sum((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_dense(self) -> bool:
        """Its elements fill its byte range, in whatever order."""
        expected = 1
        for stride, size in sorted(pair for pair in zip(self.strides, self.sizes, strict=True) if pair[1] != 1):
            if stride != expected:
                return False
            expected *= size
        return expected > 0

    @property
    def stripe(self) -> Stripe | None:
        """For a slice of each row of something wider, such as some channels of each pixel: which bytes of a row."""
        steps = sorted((stride, size) for stride, size in zip(self.strides, self.sizes, strict=True) if size > 1)
        length = 1
        while steps and steps[0][0] == length:
            length *= steps.pop(0)[1]
        period = math.gcd(*(stride for stride, _ in steps))
        if not period or (start := self.offset % period) + length > period:
            return None
        size = self.dtype.itemsize
        return Stripe(period * size, start * size, (start + length) * size)

    def narrow(self, dimension: int, start: int, length: int) -> "View":
        sizes = (*self.sizes[:dimension], length, *self.sizes[dimension + 1 :])
        return replace(self, offset=self.offset + start * self.strides[dimension], sizes=sizes)

    def flat(self) -> "View":
        """A dense view's elements, in the order of memory."""
        return replace(self, sizes=(self.count,), strides=(1,))

    def laid_out_like(self, other: "View") -> bool:
        """The stride of a dimension with one element is arbitrary."""
        pairs = zip(self.sizes, self.strides, other.strides, strict=False)
        return self.sizes == other.sizes and all(size <= 1 or ours == theirs for size, ours, theirs in pairs)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the step an operation came from."""

    layer: str
    phase: Phase
    fragment: int | None = None
    site: int | None = None  # Its layer call's place in the forward pass. That call's backward has the same.

    def __str__(self) -> str:
        if self.layer == TOP_LEVEL:
            return "the network's own forward()"
        return f"the {self.layer[1:-1]}" if self.layer.startswith("(") else f"layer '{self.layer}'"


@dataclass(frozen=True)
class ExternKernel:
    """An operator that PyTorch's dispatcher does not know. It must run on the current stream."""

    name: str
    run: Callable[..., Any]
    parameters: tuple[str, ...]
    writes: frozenset[str] = frozenset()
    flops: int = 0
    draws_random: bool = False  # It uses a generator's state, so it keeps its place among the random operations.

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)


@dataclass(frozen=True, slots=True)
class Operation:
    operator: Operator | ExternKernel
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[View | None, ...]
    allocates: tuple[int, ...]
    origin: Origin
    role: str | None = None  # Set by a rewrite, such as "weight gradient".
    part: int | None = None  # Set by a rewrite that cuts an operation up.
    creates: tuple[View, ...] = ()  # Of what it allocates, the empty tensors that it is handed to fill.
    per_sample: bool = False  # It is a BatchNorm operator, but InstanceNorm called it.
    lines: tuple[SourceLine, ...] = field(default=(), compare=False)  # Where the user's code called it.

    @property
    def kind(self) -> str:
        return self.operator.name if isinstance(self.operator, ExternKernel) else operator_name(self.operator)

    @property
    def name(self) -> str:
        """For people to read. Code matches `operator`, `kind`, `role` and `part`."""
        details = [*([self.role] if self.role else []), *([] if self.part is None else [f"part {self.part}"])]
        return f"{self.kind} ({', '.join(details)})" if details else self.kind

    @property
    def tags(self) -> list[torch.Tag]:
        if isinstance(self.operator, ExternKernel):
            return [torch.Tag.nondeterministic_seeded] * self.operator.draws_random
        return self.operator.tags

    @property
    def declared_writes(self) -> frozenset[str]:
        return self.operator.writes if isinstance(self.operator, ExternKernel) else declared_writes(self.operator)

    @property
    def label(self) -> str:
        return f"{self.name} in {self.origin}"

    def named_arguments(self) -> dict[str, Any]:
        names = self.operator.parameters if isinstance(self.operator, ExternKernel) else parameter_names(self.operator)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    def argument(self, name: str) -> Any:
        default = None if isinstance(self.operator, ExternKernel) else parameter_default(self.operator, name)
        return self.named_arguments().get(name, default)

    def views(self) -> Iterator[View]:
        return leaves((self.args, tuple(self.kwargs.values())), View)


@dataclass(frozen=True)
class ValueGuard:
    """A value that Python read from the batch. The tape is right only for batches that give the same."""

    question: "Tape"  # What its last operation returns is the value.
    answer: str | bytes
    lines: tuple[SourceLine, ...] = ()

    @property
    def origin(self) -> Origin:
        return self.question.operations[-1].origin


@dataclass(frozen=True)
class Tape:
    device: torch.device
    operations: tuple[Operation, ...]
    buffer_bytes: Mapping[int, int]
    persistent: Mapping[int, torch.UntypedStorage]  # Weights, optimizer state, the batch, constants.
    constants: Mapping[int, torch.Tensor]  # Those of them that the step made from Python values.
    outputs: Mapping[Key, View]
    layers: tuple[Layer, ...] = ()
    unfused: "Tape | None" = None  # If this is a recording of fused kernels, that of the step that they came from.
    value_guards: tuple[ValueGuard, ...] = ()  # In the order that Python read them.
    exact: "Tape | None" = None  # If its kernels round otherwise than eager's, the last tape whose kernels did not.
    rewrites: tuple[str, ...] = ()  # The names of those that made it, in order.
    generators: tuple[torch.Generator, ...] = ()  # Those that it draws from, besides PyTorch's default ones.
    drops_gradients: bool = False  # Its gradients are outputs for the check alone, so they need not be in fp32.
    own_memsets: bool = False  # In its CUDA graph, kernels take the place of the libraries' memsets.

    @property
    def kept(self) -> set[int]:
        """The buffers of its outputs, which outlive the step."""
        return {view.buffer for view in self.outputs.values()}


def tensor_over(storage: torch.UntypedStorage, view: View) -> torch.Tensor:
    empty = torch.empty(0, dtype=view.dtype, device=storage.device)
    empty.set_(storage, view.offset, view.sizes, view.strides)
    return with_lazy_bits(empty, conjugate=view.conjugate, negative=view.negative)


def leaves(value: Any, kind: type[T]) -> Iterator[T]:
    """Each `kind` in an operator's argument or result, which may be a nest of lists."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, kind)


def map_leaves(value: Any, kind: type[T], convert: Callable[[T], Any]) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([map_leaves(item, kind, convert) for item in value])
    return value


def flatten_results(result: Any) -> list[torch.Tensor | None]:
    """An operator's returns in a flat list, with None in the place of any that is no tensor."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in flatten_results(item)]
    return [result if isinstance(result, torch.Tensor) else None]
