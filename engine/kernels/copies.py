"""Follow a kernel's results through the copies that are their only readers, so that it can write to the far end.

kernel ─ dq, dk, dv ─ stack ─ permute ─ clone ─▶ b        kernel ─▶ three views of b
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..tape.tape import View
from .flow import Flow, Position

_aten = torch.ops.aten


@dataclass(frozen=True)
class Destinations:
    """Where a kernel's results end up."""

    views: tuple[View, ...]  # One for each result.
    tensors: tuple[View, ...]  # The whole tensors that the views fill.
    copies: tuple[Position, ...] = ()  # The operations on the way, which are then not needed.


def follow_copies(
    flow: Flow, position: Position, results: Sequence[View], can_write: Callable[[View], bool]
) -> Destinations:
    """Return the furthest destinations of an operation's results for which `can_write` holds."""
    found = Destinations(tuple(results), tuple(results))
    while True:
        further = (step for step in _one_copy_further(flow, position, found) if all(map(can_write, step.views)))
        if not (step := next(further, None)):
            return found
        found = step


def _one_copy_further(flow: Flow, position: Position, found: Destinations) -> Iterator[Destinations]:
    members = {position, *found.copies}
    # By buffer, of the tensors that have one reader.
    readers = {
        tensor.buffer: others[0]
        for tensor in found.tensors
        if len(others := [user for user in flow.users(tensor) if user not in members]) == 1
        if not flow.outlives_step(tensor)
    }
    for copy in dict.fromkeys(readers.values()):
        parts = _copied_parts(flow, copy)
        by_buffer = {source.buffer: (source, target) for source, target in parts}
        if not parts or len(by_buffer) < len(parts):
            continue
        if not all(source.buffer in readers and flow.fills_buffer(source) for source, _ in parts):
            continue
        views = [_in_copy(view, *by_buffer[view.buffer]) if view.buffer in by_buffer else view for view in found.views]
        if all(views):
            kept = (tensor for tensor in found.tensors if tensor.buffer not in by_buffer)
            yield Destinations(tuple(filter(None, views)), (*kept, flow.result(copy)), (*found.copies, copy))


def _copied_parts(flow: Flow, position: Position) -> list[tuple[View, View]]:
    """Return each input of a clone, concatenation or stack with its place in the result, and none for anything else."""
    copy = flow[position]
    if not flow.kind(position) or copy.operator not in (_aten.clone.default, _aten.cat.default, _aten.stack.default):
        return []
    result = flow.result(position)
    if any(view.dtype != result.dtype or view.negative for view in copy.views()):
        return []
    if copy.operator == _aten.clone.default:
        return [(copy.args[0], result)]
    dim = copy.argument("dim") % len(result.sizes)
    parts, start = [], 0
    for source in copy.args[0]:
        if copy.operator == _aten.stack.default:
            sizes, strides = source.sizes, source.strides
            source = replace(source, sizes=(*sizes[:dim], 1, *sizes[dim:]), strides=(*strides[:dim], 1, *strides[dim:]))
        if len(source.sizes) != len(result.sizes):  # A concatenation skips an empty vector.
            return []
        parts.append((source, result.narrow(dim, start, source.sizes[dim])))
        start += source.sizes[dim]
    return parts


def _in_copy(view: View, source: View, target: View) -> View | None:
    """Return where a view of a dense `source` lies once that is copied to `target`, or None if no view describes it."""
    if view.dtype != source.dtype:
        return None
    offset, strides = target.offset, [0] * len(view.sizes)
    unplaced = {dim for dim, size in enumerate(view.sizes) if size > 1}
    for size, source_stride, target_stride in _merged_dimensions(source, target):
        index = view.offset // source_stride % size
        offset += index * target_stride
        for dim in [dim for dim in unplaced if source_stride <= view.strides[dim] < source_stride * size]:
            step, remainder = divmod(view.strides[dim], source_stride)
            index += step * (view.sizes[dim] - 1)
            if remainder or index >= size:
                return None
            strides[dim] = step * target_stride
            unplaced.remove(dim)
    return None if unplaced else replace(view, buffer=target.buffer, offset=offset, strides=tuple(strides))


def _merged_dimensions(source: View, target: View) -> list[tuple[int, int, int]]:
    """Return each dimension's size and its two strides, with those merged that are adjacent in both tensors."""
    merged: list[tuple[int, int, int]] = []
    for source_stride, size, target_stride in sorted(zip(source.strides, source.sizes, target.strides, strict=True)):
        if size == 1:
            continue
        if merged and target_stride == merged[-1][0] * merged[-1][2]:
            inner_size, *inner_strides = merged[-1]
            merged[-1] = (inner_size * size, inner_strides[0], inner_strides[1])
        else:
            merged.append((size, source_stride, target_stride))
    return merged
