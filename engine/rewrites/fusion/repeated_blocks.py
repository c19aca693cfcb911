"""Finds the blocks of a network that run the same operations on the same shapes, such as a transformer's layers.

A block is a numbered submodule. Its operations lie in two spans of the tape, and it meets the rest at four places:

    inputs ─▶ forward span ─▶ outputs ─▶ ··· ─▶ late inputs ─▶ backward span ─▶ gradients
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor

from ...device.torch_private import Operator
from ...tape.effects import accesses
from ...tape.tape import ExternKernel, Operation, Tape, View, leaves, map_leaves
from ...tape.work import CONVOLUTIONS
from .division import allocated_views, views_in

# No kernel is fused across a block's edges. That costs a few launches, so it must save about a minute of compiling.
_MIN_SAVED_OPERATIONS = 3500
_MIN_BLOCK_OPERATIONS = 50
_NUMBERED_NAME = re.compile(r"(?:^|\.)\d+(?=\.|$)")


@dataclass(frozen=True, eq=False)
class RepeatedBlock:
    forward: range  # Of positions on the tape.
    backward: range
    operations: tuple[Operation, ...]  # Of both spans.
    buffers: tuple[int, ...]  # In the order of their first use, so that those of two alike blocks correspond.
    weights: list[View]  # All that it reads of persistent buffers.
    # Each of these is the view that allocated a temporary buffer.
    inputs: list[View]
    outputs: list[View]
    late_inputs: list[View]  # Those that do not exist yet when the forward span begins.
    gradients: list[View]


def find_repeated_blocks(tape: Tape) -> list[list[RepeatedBlock]]:
    """Return groups of alike blocks, or none if compiling each group once would save little. No two blocks overlap."""
    if len(tape.operations) < _MIN_SAVED_OPERATIONS:
        return []
    finder = _BlockFinder(tape)
    alike: dict[str, list[RepeatedBlock]] = defaultdict(list)
    for forward, backward in _spans_of_numbered_modules(tape):
        if block := finder.block_at(forward, backward):
            alike[finder.signature(block)].append(block)

    groups = []
    taken: set[int] = set()
    for blocks in sorted(alike.values(), key=_saved_operations, reverse=True):
        positions = [position for block in blocks for position in chain(block.forward, block.backward)]
        if len(blocks) > 1 and taken.isdisjoint(positions) and len(set(positions)) == len(positions):
            groups.append(blocks)
            taken.update(positions)
    return groups if sum(map(_saved_operations, groups)) >= _MIN_SAVED_OPERATIONS else []


def _saved_operations(blocks: list[RepeatedBlock]) -> int:
    return (len(blocks) - 1) * len(blocks[0].operations)


def _spans_of_numbered_modules(tape: Tape) -> list[tuple[range, range]]:
    """Return, for each module such as `layers.3`, the spans from its first to its last operation in each pass."""
    spans: dict[str, dict[str, range]] = defaultdict(dict)
    for position, operation in enumerate(tape.operations):
        layer, phase = operation.origin.layer, operation.origin.phase
        for match in _NUMBERED_NAME.finditer(layer):
            by_phase = spans[layer[: match.end()]]
            by_phase[phase] = range(by_phase[phase].start if phase in by_phase else position, position + 1)
    return [
        (found["forward"], found["backward"]) for found in spans.values() if found.keys() == {"forward", "backward"}
    ]


class _BlockFinder:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._allocated = allocated_views(tape)
        self._users: dict[int, list[int]] = defaultdict(list)  # By buffer, positions in order.
        self._writers: dict[int, list[int]] = defaultdict(list)
        for position, operation in enumerate(tape.operations):
            for access in accesses(operation, tape):
                self._users[access.buffer].append(position)
                if access.writes:
                    self._writers[access.buffer].append(position)

    def block_at(self, forward: range, backward: range) -> RepeatedBlock | None:
        """Return the block with these spans, or None if it cannot be cut out of the tape."""
        tape = self._tape
        operations = tuple(tape.operations[position] for position in chain(forward, backward))
        if forward.stop > backward.start or len(operations) < _MIN_BLOCK_OPERATIONS:
            return None
        if not all(map(_can_be_in_block, operations)):
            return None

        def is_inside(position: int) -> bool:
            return position in forward or position in backward

        views = list(dict.fromkeys(views_in(operations)))
        buffers = tuple(dict.fromkeys(view.buffer for view in views))
        weights = [view for view in views if view.buffer in tape.persistent]
        block = RepeatedBlock(forward, backward, operations, buffers, weights, [], [], [], [])
        kept = tape.kept
        for buffer in buffers:
            writers = self._writers[buffer]
            if buffer in tape.persistent:
                if any(forward.start <= position < backward.stop for position in writers):
                    return None
                continue
            if is_inside(writers[0]) and buffer not in kept and all(map(is_inside, self._users[buffer])):
                continue
            if len(self._allocated.get(buffer, ())) != 1:
                return None
            (whole,) = self._allocated[buffer]
            if whole.offset or not whole.is_dense or whole.conjugate or whole.negative:
                return None
            # Fused kernels may read a tensor later than eager's did, so nothing may change it in the meantime.
            if writers[0] < forward.start:
                edge, is_changed = block.inputs, any(forward.start <= at < backward.stop for at in writers)
            elif writers[0] in forward:
                edge, is_changed = block.outputs, any(forward.stop <= at < backward.stop for at in writers)
            elif writers[0] in backward:
                edge, is_changed = block.gradients, False
            else:
                edge, is_changed = block.late_inputs, any(at in backward for at in writers)
            if is_changed:
                return None
            edge.append(whole)
        return block if weights and block.outputs and block.late_inputs and block.gradients else None

    def signature(self, block: RepeatedBlock) -> str:
        """Return a text that is the same for two blocks only if one's compiled code can do the other's work."""
        numbers = {buffer: number for number, buffer in enumerate(block.buffers)}

        def renumbered(value: object) -> object:
            return map_leaves(value, View, lambda view: replace(view, buffer=numbers[view.buffer]))

        kernel_numbers: dict[int, int] = {}

        def described(operator: Operator | ExternKernel) -> object:
            """An extern kernel is not compiled, so each block may have its own, as for checkpointing's rewinds."""
            if not isinstance(operator, ExternKernel):
                return operator
            number = kernel_numbers.setdefault(id(operator), len(kernel_numbers))
            return number, operator.name, operator.parameters, sorted(operator.writes), operator.draws_random

        calls = [
            (
                described(op.operator),
                op.origin.phase,
                op.per_sample,
                renumbered((op.args, *op.kwargs.items(), op.results)),
            )
            for op in block.operations
        ]
        edges = renumbered((block.weights, block.inputs, block.outputs, block.late_inputs, block.gradients))
        # Inductor compiles in the values of tensors on the host.
        device = self._tape.device
        on_host = [view for view in block.weights if self._tape.persistent[view.buffer].device != device]
        return repr((calls, edges, on_host))


def _can_be_in_block(operation: Operation) -> bool:
    """A convolution cannot, because its layout and BatchNorm's kernels reach into the neighbouring blocks."""
    has_tensor = any(True for _ in leaves((operation.args, tuple(operation.kwargs.values())), Tensor))
    is_in_layer = operation.origin.phase in ("forward", "backward") and not operation.origin.keeps_kernel
    return is_in_layer and not has_tensor and operation.kind not in CONVOLUTIONS
