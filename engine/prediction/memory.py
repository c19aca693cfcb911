"""Predicts a step's peak GPU memory, by following its plan through a model of PyTorch's caching allocator.

The allocator reserves segments, and cuts blocks out of them. It never returns a segment, and it reuses a freed block
only on the stream that allocated it. That is why more streams need more memory.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..device.hardware import MIB
from ..planning.plan import Plan
from ..tape.tape import Tape
from ..tape.work import MATRIX_PRODUCTS

# From c10/core/AllocatorConfig.h.
_BLOCK_ROUNDING = 512
_MAX_SMALL_BLOCK = 1 * MIB
_SMALL_SEGMENT = 2 * MIB
_MAX_MEDIUM_BLOCK = 10 * MIB
_MEDIUM_SEGMENT = 20 * MIB
_SEGMENT_ROUNDING = 2 * MIB

_CUBLAS_WORKSPACE = 32 * MIB  # For each stream that multiplies matrices, and then for the default stream too.
_CAPTURE_STATE = _SMALL_SEGMENT  # The generator's seed and offset, on the stream that captures the graph.
# The first eager step cuts the optimizer's state out of its activations' segments, whose rest can then not be returned.
# This is that rest as a share of the persistent memory: the median over the networks that the cost model was fitted on.
_STRANDED_SHARE = 0.35


def predict_peak_mib(tape: Tape, plan: Plan, workspace_bytes: Sequence[int], input_bytes: Sequence[int]) -> float:
    """Return the memory that PyTorch would reserve for the step. `workspace_bytes` has an entry for each operation."""
    outside_graph = _StreamAllocator()
    persistent_bytes = [tape.buffer_bytes[buffer] for buffer in tape.persistent]
    for size in (*persistent_bytes, *input_bytes):
        outside_graph.allocate(size)

    allocators: dict[int, _StreamAllocator] = defaultdict(_StreamAllocator)
    blocks: dict[int, _Block] = {}
    lanes_with_cublas = set()
    for launch in plan.launches:
        allocator, operation = allocators[launch.lane], tape.operations[launch.operation]
        for buffer in launch.frees:
            allocator.free(blocks.pop(buffer))
        for buffer in operation.allocates:
            blocks[buffer] = allocator.allocate(tape.buffer_bytes[buffer])
        if operation.kind in MATRIX_PRODUCTS and launch.lane not in lanes_with_cublas:
            lanes_with_cublas.add(launch.lane)
            allocator.allocate(_CUBLAS_WORKSPACE)
        allocator.free(allocator.allocate(workspace_bytes[launch.operation]))
    pool_bytes = sum(allocator.reserved_bytes for allocator in allocators.values())
    activation_bytes = pool_bytes - sum(tape.buffer_bytes[buffer] for buffer in tape.kept if buffer in blocks)
    stranded_bytes = min(_STRANDED_SHARE * sum(persistent_bytes), activation_bytes / 2)
    fixed_bytes = _CAPTURE_STATE + (_CUBLAS_WORKSPACE if lanes_with_cublas else 0)
    return round((outside_graph.reserved_bytes + stranded_bytes + pool_bytes + fixed_bytes) / MIB)


class _Block(NamedTuple):
    size: int
    address: int
    is_small: bool


class _StreamAllocator:
    """Gives each request the smallest free block that fits, and merges neighbouring blocks when they are freed."""

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self._next_address = 0
        self._free: dict[bool, list[_Block]] = {True: [], False: []}  # Small and large blocks, each sorted by size.
        self._free_by_start: dict[int, _Block] = {}
        self._free_by_end: dict[int, _Block] = {}

    def allocate(self, size_bytes: int) -> _Block:
        size = _round_up(size_bytes, _BLOCK_ROUNDING)
        is_small = size <= _MAX_SMALL_BLOCK
        if size == 0:
            return _Block(0, 0, is_small)
        candidates = self._free[is_small]
        index = bisect_left(candidates, _Block(size, 0, is_small))
        block = self._take(candidates[index]) if index < len(candidates) else self._reserve_segment(size)
        remainder = block.size - size
        if remainder < (_BLOCK_ROUNDING if is_small else _MAX_SMALL_BLOCK + 1):
            return block
        self.free(_Block(remainder, block.address + size, is_small))
        return _Block(size, block.address, is_small)

    def free(self, block: _Block) -> None:
        if block.size == 0:
            return
        start, end = block.address, block.address + block.size
        if before := self._free_by_end.get(start):
            start = self._take(before).address
        if after := self._free_by_start.get(end):
            end += self._take(after).size
        merged = self._free_by_start[start] = self._free_by_end[end] = _Block(end - start, start, block.is_small)
        insort(self._free[block.is_small], merged)

    def _take(self, block: _Block) -> _Block:
        candidates = self._free[block.is_small]
        del candidates[bisect_left(candidates, block)]
        del self._free_by_start[block.address], self._free_by_end[block.address + block.size]
        return block

    def _reserve_segment(self, size: int) -> _Block:
        is_small = size <= _MAX_SMALL_BLOCK
        if is_small:
            segment_size = _SMALL_SEGMENT
        elif size < _MAX_MEDIUM_BLOCK:
            segment_size = _MEDIUM_SEGMENT
        else:
            segment_size = _round_up(size, _SEGMENT_ROUNDING)
        address = self._next_address
        self._next_address += segment_size + 1  # The gap keeps blocks of two segments from merging.
        self.reserved_bytes += segment_size
        return _Block(segment_size, address, is_small)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
