"""The Tape: a training step as a flat list of operations, in which every tensor is a view of a numbered buffer.

A buffer stands for one storage. Persistent buffers, such as weights and the batch, exist before the step, and the tape
holds their real memory. Every other buffer is allocated by one operation. Since two tensors alias exactly when their
views overlap in a buffer, dependencies between operations can be worked out from the tape alone (see `effects.py`).
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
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
from ..planning.graph import Access, Stripe
from ..runs.run import TOP_LEVEL, Layer, Phase

T = TypeVar("T")


class Key(NamedTuple):
    """The name of one of a step's outputs, or of one tensor of its state."""

    kind: Literal["loss", "result", "gradient", "parameter", "update", "optimizer state", "buffer", "random state"]
    name: str


LOSS_KEY = Key("loss", "loss")
Tensors = dict[Key, torch.Tensor]


@dataclass(frozen=True, slots=True)
class View:
    """A tensor without its memory. As in PyTorch, the offset and the strides count elements."""

    buffer: int
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    conjugate: bool = False  # PyTorch conjugates and negates lazily, by setting a bit on the view.
    negative: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, buffer: int = 0) -> "View":
        """Describe where a tensor lies in its storage. Its conjugate and negative bits are left out."""
        return cls(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def byte_range(self) -> tuple[int, int]:
        """The view's first byte, and the one after its last. An empty view gets byte 0, as it needs its buffer too."""
        if 0 in self.sizes:
            return 0, 1
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.sizes)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the byte range without gaps or overlaps, in any order of dimensions."""
        expected_stride = 1
        for stride, size in sorted(zip(self.strides, self.sizes, strict=True)):
            if size == 1:
                continue
            if stride != expected_stride:
                return False
            expected_stride *= size
        return expected_stride > 0

    @property
    def stripe(self) -> Stripe | None:
        """The bytes that the view takes from each row of a wider tensor, or None if it is no such slice.

        Channel slices of a channels-last tensor have overlapping byte ranges, but their stripes are disjoint.
        """
        dimensions = sorted((stride, size) for stride, size in zip(self.strides, self.sizes, strict=True) if size > 1)
        run_length = 1  # Of the contiguous run that the innermost dimensions make.
        while dimensions and dimensions[0][0] == run_length:
            _, size = dimensions.pop(0)
            run_length *= size
        period = math.gcd(*(stride for stride, _ in dimensions))
        if period == 0:
            return None
        start = self.offset % period
        if start + run_length > period:
            return None
        itemsize = self.dtype.itemsize
        return Stripe(period * itemsize, start * itemsize, (start + run_length) * itemsize)

    def narrow(self, dimension: int, start: int, length: int) -> "View":
        """Return a slice along one dimension, as `Tensor.narrow` does."""
        sizes = (*self.sizes[:dimension], length, *self.sizes[dimension + 1 :])
        return replace(self, offset=self.offset + start * self.strides[dimension], sizes=sizes)

    def flat(self) -> "View":
        """Return a dense view's elements as one dimension, in memory order."""
        return replace(self, sizes=(self.count,), strides=(1,))

    def laid_out_like(self, other: "View") -> bool:
        """Return whether sizes and strides match. The stride of a dimension of size 1 is arbitrary, and is ignored."""
        if self.sizes != other.sizes:
            return False
        dimensions = zip(self.sizes, self.strides, other.strides, strict=False)
        return all(size <= 1 or stride == other_stride for size, stride, other_stride in dimensions)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the step an operation came from."""

    layer: str
    phase: Phase
    fragment: int | None = None  # The micro-batch.
    site: int | None = None  # The layer call's place in the forward pass. That call's backward has the same site.
    keeps_kernel: bool = False  # No rewrite may replace PyTorch's kernel, as a replacement has failed the check.

    def __str__(self) -> str:
        if self.layer == TOP_LEVEL:
            return "the network's own forward()"
        if self.layer.startswith("("):  # Not a module, but a part of the step such as "(loss)".
            return f"the {self.layer[1:-1]}"
        return f"layer '{self.layer}'"


@dataclass(frozen=True)
class ExternKernel:
    """An operator that PyTorch's dispatcher does not know, such as a Triton kernel. It runs on the current stream."""

    name: str
    run: Callable[..., Any]
    parameters: tuple[str, ...]
    writes: frozenset[str] = frozenset()  # The names of the parameters that it writes.
    flops: int = 0
    draws_random: bool = False  # If it uses a generator's state, it keeps its place among the random operations.

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)


@dataclass(frozen=True)
class Operation:
    """One call of an operator. Views stand in for the tensors among its arguments and results."""

    operator: Operator | ExternKernel
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[View | None, ...]  # Flattened, with None for a result that is not a tensor.
    allocates: tuple[int, ...]  # The buffers that come into being here.
    origin: Origin
    role: str | None = None  # Set by a rewrite, such as "weight gradient".
    part: int | None = None  # Set by a rewrite that splits an operation.
    creates: tuple[View, ...] = ()  # Those of its allocations that the executor makes and passes in to be filled.
    per_sample: bool = False  # Whether this BatchNorm operator was called by InstanceNorm.
    lines: tuple[SourceLine, ...] = field(default=(), compare=False)  # Where the user's code called it.

    @cached_property
    def kind(self) -> str:
        """The operator's bare name, such as `convolution`."""
        return self.operator.name if isinstance(self.operator, ExternKernel) else operator_name(self.operator)

    @property
    def name(self) -> str:
        """A name for people to read. Code should match on `operator`, `kind`, `role` and `part`."""
        details = []
        if self.role:
            details.append(self.role)
        if self.part is not None:
            details.append(f"part {self.part}")
        return f"{self.kind} ({', '.join(details)})" if details else self.kind

    @cached_property
    def tags(self) -> list[torch.Tag]:
        if isinstance(self.operator, ExternKernel):
            return [torch.Tag.nondeterministic_seeded] if self.operator.draws_random else []
        return self.operator.tags

    @property
    def declared_writes(self) -> frozenset[str]:
        """The parameters that the operator says it writes. `effects.written_parameters` adds the undeclared ones."""
        return self.operator.writes if isinstance(self.operator, ExternKernel) else declared_writes(self.operator)

    @property
    def label(self) -> str:
        return f"{self.name} in {self.origin}"

    def named_arguments(self) -> dict[str, Any]:
        """Return the arguments that were passed, by parameter name."""
        names = self.operator.parameters if isinstance(self.operator, ExternKernel) else parameter_names(self.operator)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    def argument(self, name: str) -> Any:
        """Return one argument, its default if it was not passed, or None if there is no such parameter."""
        default = None if isinstance(self.operator, ExternKernel) else parameter_default(self.operator, name)
        return self.named_arguments().get(name, default)

    def views(self) -> Iterator[View]:
        """Yield the views among the arguments."""
        return iter(self._views)

    @cached_property
    def known_accesses(self) -> dict[object, tuple[Access, ...]]:
        """The cache of `effects.accesses`, which each pass over a tape calls again."""
        return {}

    @cached_property
    def known_work(self) -> dict[str, int]:
        """The cache of `work.bytes_moved`. Most operations are on several schedules' tapes."""
        return {}

    @cached_property
    def _views(self) -> tuple[View, ...]:
        return tuple(leaves((self.args, tuple(self.kwargs.values())), View))


@dataclass(frozen=True)
class Tape:
    """A step's operations in an order that is valid to run, with the memory that they use."""

    device: torch.device
    operations: tuple[Operation, ...]
    buffer_bytes: Mapping[int, int]
    persistent: Mapping[int, torch.UntypedStorage]  # Weights, optimizer state, the batch, and constants.
    constants: Mapping[int, torch.Tensor]  # The persistent buffers that the step made from Python values.
    outputs: Mapping[Key, View]
    layers: tuple[Layer, ...] = ()
    unfused: "Tape | None" = None  # For a tape of fused kernels, the tape of the step before fusion.
    unfused_parts: tuple[str, ...] = ()  # What fusion had to leave as it was recorded, and why.
    exact: "Tape | None" = None  # If the kernels round differently from eager's, the last tape whose kernels did not.
    rewrites: tuple[str, ...] = ()  # The names of the rewrites applied so far, in order.
    generators: tuple[torch.Generator, ...] = ()  # Those that it draws from, besides PyTorch's default ones.
    drops_gradients: bool = False  # Whether gradients are outputs only for the check, and so need not be in fp32.
    own_memsets: bool = False  # Whether kernels replace the libraries' memsets in its CUDA graph.

    @property
    def kept(self) -> set[int]:
        """The buffers of the outputs, which outlive the step."""
        return {view.buffer for view in self.outputs.values()}


def tensor_over(storage: torch.UntypedStorage, view: View) -> torch.Tensor:
    """Return the tensor that `view` describes, using `storage` as its buffer."""
    tensor = torch.empty(0, dtype=view.dtype, device=storage.device)
    tensor.set_(storage, view.offset, view.sizes, view.strides)
    return with_lazy_bits(tensor, conjugate=view.conjugate, negative=view.negative)


def bytes_over(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return the whole storage as a tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def leaves(value: Any, kind: type[T]) -> Iterator[T]:
    """Yield each instance of `kind` in nested lists and tuples, such as an operator's arguments."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, kind):  # Most items are leaves, and a generator for each would be slow.
                yield item
            elif isinstance(item, list | tuple):
                yield from leaves(item, kind)


def map_leaves(value: Any, kind: type[T], convert: Callable[[T], Any]) -> Any:
    """Return a copy of nested lists and tuples, with `convert` applied to each instance of `kind`."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([map_leaves(item, kind, convert) for item in value])
    return value


def flatten_results(result: Any) -> list[torch.Tensor | None]:
    """Return an operator's results as a flat list, with None in place of any that is not a tensor."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in flatten_results(item)]
    return [result if isinstance(result, torch.Tensor) else None]
