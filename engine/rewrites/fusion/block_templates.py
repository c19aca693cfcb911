"""Compiles a repeated block once, since Inductor's time grows with the number of operations that it sees.

recorded   embed ─ F1 ─ F2 ─ loss ─ B2 ─ B1 ─ ···
① outer    embed ─ ○  ─ ○  ─ loss ─ ○  ─ ○  ─ ···     each span of a block becomes a stand-in
② template         ○ ─ F1 ─ boundary ─ B1             both passes together, so Inductor can still recompute
③ both are fused, and each stand-in of the outer tape gets a copy of the template's kernels, with its own buffers
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from ...capture.random_draws import is_state_transfer
from ...errors import UnavailableError
from ...tape.effects import accesses, draws_random
from ...tape.passes import boundary, boundary_of
from ...tape.tape import Key, Operation, Tape, View, map_leaves
from .repeated_blocks import RepeatedBlock, find_repeated_blocks
from .stand_ins import is_stand_in, stand_in

_ALIGNMENT_BYTES = 16  # Triton's kernels are compiled for it.


@dataclass(frozen=True)
class _Place:
    """Where a buffer's first byte has moved to."""

    buffer: int
    start_bytes: int = 0

    @classmethod
    def of(cls, view: View) -> "_Place":
        if view.offset * view.dtype.itemsize % _ALIGNMENT_BYTES:
            raise UnavailableError("a tensor between two blocks is not aligned")
        return cls(view.buffer, view.offset * view.dtype.itemsize)


def fuse_by_blocks(tape: Tape, fuse: Callable[[Tape], Tape]) -> Tape | None:
    """Return the fused tape, or None if too little of it is repeated.

    Raises UnavailableError if a template's kernels cannot be used in a block's place.
    """
    # Checkpointing rewinds the generator to a state that another block saved. A part by itself must not really do that.
    transfers = [operation.operator for operation in tape.operations if is_state_transfer(operation)]
    inert = list(map(_without_effect, transfers))
    tape = replace(tape, operations=_with_operators(tape.operations, transfers, inert))
    if not (groups := find_repeated_blocks(tape)):
        return None
    blocks = [block for group in groups for block in group]
    templates = [_FusedTemplate(group[0], fuse(_template_of(group[0], tape)), tape) for group in groups]
    splicer = _Splicer(fuse(_with_stand_ins(tape, blocks)), tape)
    fused = splicer.expand(blocks, [template for template, group in zip(templates, groups, strict=True) for _ in group])
    fused = replace(fused, operations=_with_operators(fused.operations, inert, transfers))
    unfused_parts = [part for template in templates for part in template.tape.unfused_parts]
    return replace(fused, unfused_parts=(*fused.unfused_parts, *unfused_parts))


def _without_effect(kernel: Any) -> Any:
    return replace(kernel, run=lambda: None)


def _with_operators(operations: Iterable[Operation], old: Sequence[Any], new: Sequence[Any]) -> tuple[Operation, ...]:
    by_identity = dict(zip(map(id, old), new, strict=True))  # Not every extern kernel can be hashed.
    return tuple(
        replace(operation, operator=by_identity[id(operation.operator)])
        if id(operation.operator) in by_identity
        else operation
        for operation in operations
    )


def _with_stand_ins(tape: Tape, blocks: Sequence[RepeatedBlock]) -> Tape:  # ①
    """A stand-in's number is that of its block. The backward one reads all that the template's backward pass may."""
    operations: list[Operation | None] = list(tape.operations)
    for number, block in enumerate(blocks):
        reads = [*block.inputs, *block.weights]
        for span, span_reads, results in (
            (block.forward, reads, block.outputs),
            (block.backward, [*block.late_inputs, *block.outputs, *reads], block.gradients),
        ):
            replaced = tape.operations[span.start : span.stop]
            draws = any(map(draws_random, replaced))
            operations[span.start : span.stop] = [None] * len(span)
            operations[span.start] = stand_in(number, span_reads, results, replaced[0].origin, draws=draws)
    return replace(tape, operations=tuple(filter(None, operations)))


def _template_of(block: RepeatedBlock, tape: Tape) -> Tape:  # ②
    forward, backward = block.operations[: len(block.forward)], block.operations[len(block.forward) :]
    source = stand_in(0, block.weights[:1], block.inputs, forward[0].origin)
    between = boundary(block.outputs, block.late_inputs, tuple(view.buffer for view in block.late_inputs))
    outputs = {Key("result", str(number)): view for number, view in enumerate(block.outputs)}
    outputs |= {Key("gradient", str(number)): view for number, view in enumerate(block.gradients)}
    sources = [source] if block.inputs else []
    return replace(tape, operations=(*sources, *forward, between, *backward), outputs=outputs)


class _FusedTemplate:
    def __init__(self, block: RepeatedBlock, tape: Tape, recorded: Tape) -> None:
        self.block = block
        self.tape = tape
        position = boundary_of(tape)
        assert position is not None
        self.forward = [operation for operation in tape.operations[:position] if not is_stand_in(operation)]
        self.backward = tape.operations[position + 1 :]
        self.inputs: list[View] = next((op.argument("results") for op in tape.operations if is_stand_in(op)), [])
        self.late_inputs: list[View] = tape.operations[position].argument("gradients")
        self.outputs = [view for key, view in tape.outputs.items() if key.kind == "result"]
        self.gradients = [view for key, view in tape.outputs.items() if key.kind == "gradient"]
        # For each of the fused tape's persistent buffers that the block has too, its place in `block.buffers`.
        indices = {
            recorded.persistent[buffer].data_ptr(): index
            for index, buffer in enumerate(block.buffers)
            if buffer in recorded.persistent
        }
        self.weight_indices = {
            buffer: indices[storage.data_ptr()]
            for buffer, storage in tape.persistent.items()
            if storage.data_ptr() in indices
        }
        self._require_own_results()

    def _require_own_results(self) -> None:
        borrowed = {view.buffer for view in (*self.inputs, *self.late_inputs)}.union(self.tape.persistent)
        touched = (access for op in (*self.forward, *self.backward) for access in accesses(op, self.tape))
        if not borrowed.isdisjoint(self.tape.kept.union(access.buffer for access in touched if access.writes)):
            raise UnavailableError("a block's fused kernels change or return one of its inputs")


class _Splicer:  # ③
    def __init__(self, outer: Tape, recorded: Tape) -> None:
        self._outer = outer
        self._recorded = recorded
        self._buffer_bytes = dict(outer.buffer_bytes)
        self._persistent = dict(outer.persistent)
        self._constants = dict(outer.constants)
        self._by_address = {storage.data_ptr(): buffer for buffer, storage in outer.persistent.items()}
        self._new_buffers = count(max(outer.buffer_bytes) + 1)
        self._moved: dict[int, _Place] = {}  # The stand-ins' results, which now lie in the copies' buffers.

    def expand(self, blocks: Sequence[RepeatedBlock], templates: Sequence[_FusedTemplate]) -> Tape:
        """Replace each stand-in. Both sequences are indexed by its number."""
        operations: list[Operation] = []
        places_by_block: dict[int, dict[int, _Place]] = {}
        for outer_operation in self._outer.operations:
            operation = _moved_operation(outer_operation, self._moved)
            if not is_stand_in(operation):
                operations.append(operation)
                continue
            number, reads, results = operation.args
            block, template = blocks[number], templates[number]
            if number in places_by_block:
                kernels, inputs, outputs = template.backward, template.late_inputs, template.gradients
            else:
                kernels, inputs, outputs = template.forward, template.inputs, template.outputs
                places_by_block[number] = self._new_places(block, template)
            places = places_by_block[number]
            places |= {view.buffer: _Place.of(read) for view, read in zip(inputs, reads, strict=False)}
            operations += _copies_for(block, template.block, kernels, places)
            for result, output in zip(results, outputs, strict=True):
                self._moved[result.buffer] = _Place.of(_moved_view(output, places))
        return replace(
            self._outer,
            operations=tuple(operations),
            buffer_bytes=self._buffer_bytes,
            persistent=self._persistent,
            constants=self._constants,
            outputs={key: _moved_view(view, self._moved) for key, view in self._outer.outputs.items()},
        )

    def _new_places(self, block: RepeatedBlock, template: _FusedTemplate) -> dict[int, _Place]:
        """Give each of the template's buffers a place: this block's weight, a shared constant, or a new temporary."""
        places = {}
        for buffer, size in template.tape.buffer_bytes.items():
            if buffer in template.weight_indices:
                new = self._persistent_buffer(self._recorded, block.buffers[template.weight_indices[buffer]])
            elif buffer in template.tape.persistent:
                new = self._persistent_buffer(template.tape, buffer)
            else:
                new = next(self._new_buffers)
                self._buffer_bytes[new] = size
            places[buffer] = _Place(new)
        return places

    def _persistent_buffer(self, source: Tape, buffer: int) -> int:
        storage: torch.UntypedStorage = source.persistent[buffer]
        if storage.data_ptr() not in self._by_address:
            new = self._by_address[storage.data_ptr()] = next(self._new_buffers)
            self._persistent[new] = storage
            self._buffer_bytes[new] = source.buffer_bytes[buffer]
            if buffer in source.constants:
                self._constants[new] = source.constants[buffer]
        return self._by_address[storage.data_ptr()]


def _copies_for(
    block: RepeatedBlock, model: RepeatedBlock, kernels: Sequence[Operation], places: Mapping[int, _Place]
) -> tuple[Operation, ...]:
    """Return kernels that were compiled for `model`, with the buffers, origins and extern kernels of `block`."""
    origins = {one.origin: other.origin for one, other in zip(model.operations, block.operations, strict=True)}
    copies = (
        replace(_moved_operation(kernel, places), origin=origins.get(kernel.origin, kernel.origin))
        for kernel in kernels
    )
    old, new = ([operation.operator for operation in source.operations] for source in (model, block))
    return _with_operators(copies, old, new)


def _moved_view(view: View, places: Mapping[int, _Place]) -> View:
    if view.buffer not in places:
        return view
    place = places[view.buffer]
    return replace(view, buffer=place.buffer, offset=view.offset + place.start_bytes // view.dtype.itemsize)


def _moved_operation(operation: Operation, places: Mapping[int, _Place]) -> Operation:
    parts = operation.args, tuple(operation.kwargs.values()), operation.results, operation.creates
    args, keyword_values, results, creates = map_leaves(parts, View, lambda view: _moved_view(view, places))
    return replace(
        operation,
        args=args,
        kwargs=dict(zip(operation.kwargs, keyword_values, strict=True)),
        results=results,
        creates=creates,
        allocates=tuple(places[buffer].buffer if buffer in places else buffer for buffer in operation.allocates),
    )
