"""Decides which operations share a generated kernel, in two passes over the tape. For the forward pass of RMSNorm:

    recorded     add ─ pow ─ mean ─ add ─ rsqrt ─ mul ─ mul ─ cast
    ① inline     add ─ [pow mean] ─ [add rsqrt] ─ [mul mul cast]
    ② merge      [add pow mean add rsqrt mul mul cast]

① A value is never stored if each element is read once, or if computing it again reads no more bytes than loading it.
  So the backward pass recomputes most of what autograd saved.
② Chains that share a tensor merge, if they fit one grid and nothing between them is in the way. A result that only
  the merged chain reads is no longer stored.

An operation that ends up alone keeps its own kernel.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ...tape.passes import boundary_of
from ...tape.tape import Operation, Tape, View
from ..channelwise.biases import sum_partial
from ..flow import Flow, Position
from ..layouts import is_upcast
from ..loading import load_kernels
from ..optimizers.casts import stacked_weight_casts
from ..rule import call
from .definitions import definitions_of, distinct_elements, inputs_of, uses_per_element
from .expressions import Definition, UnfusableError
from .in_place import make_out_of_place
from .launch import fused_chain, partial_sums_shape
from .source import GeneratedChain, generate

_log = logging.getLogger(__name__)

_MAX_RECOMPUTED_BYTES = 1.25  # Over the value's own bytes. The margin is for weights and each row's statistics.
_MAX_REPEATS = 8  # Enough for the heads that share a key.
# These bound a kernel's registers and its time to compile.
_MAX_INLINED_COST = 48
_MAX_INLINED_INPUTS = 8
_MAX_MERGED_OPERATIONS = 96
_MAX_MERGED_ACCESSES = 20
_MAX_MERGED_SUMS = 3
_COPIES = ("_to_copy", "clone")
_KINDS_NAMED = 6


@dataclass(frozen=True)
class _Chain:
    """Recorded operations that one kernel would compute."""

    operations: Mapping[Position, Operation]
    definitions: Mapping[int, Definition]  # Of all their results, by buffer.
    results: tuple[Definition, ...]  # Those that are not inlined, and so are stored if anything else needs them.
    inputs: frozenset[View]
    cost: int  # How many operations it evaluates for one element, at most.

    def joined(self, other: "_Chain") -> "_Chain":
        return _Chain(
            operations={**self.operations, **other.operations},
            definitions={**self.definitions, **other.definitions},
            results=(*self.results, *other.results),
            inputs=self.inputs | other.inputs,
            cost=self.cost + other.cost,
        )


def fuse_chains(tape: Tape) -> Tape:
    """Replace each chain of several operations with a generated kernel, unless that is too large for the GPU."""
    boundary = boundary_of(tape)
    excluded = set(_left_to_bucketed_kernels(Flow(tape)))
    while True:
        flow = Flow(tape)
        out_of_place = {at for at in flow.positions() if at not in excluded and make_out_of_place(flow, at)}
        chains = _inline(flow, excluded, boundary)
        calls = _ChainMerger(flow, chains, boundary).merge_all()
        if alone := out_of_place.difference(*(positions for _, positions in calls)):
            excluded |= alone  # They go back to working in place.
            continue
        too_large = load_kernels([operation for operation, _ in calls], tape.device)
        if not too_large:
            return flow.as_tape()
        for operation, positions in calls:
            if operation in too_large:
                _log.info("%s needs more resources than this GPU has, so it is left out.", operation.label)
                excluded.update(positions)


def _left_to_bucketed_kernels(flow: Flow) -> Iterator[Position]:
    """Yield the casts of stacked weights and of their gradients. Bucketed casts and updates do those for less."""
    for position in flow.positions():
        if casts := stacked_weight_casts(flow, position):
            yield from (*casts, position)
        casts_a_part = is_upcast(flow[position]) and not flow.fills_buffer(flow[position].args[0])
        if casts_a_part and flow.outlives_step(flow.result(position)):
            yield position


def _inline(flow: Flow, excluded: Collection[Position], boundary: int | None) -> dict[Position, _Chain]:  # ①
    """Return a chain for each supported operation whose results are not inlined, and remove the inlined operations."""
    definitions = {position: definitions_of(flow, position) for position in flow.positions()}
    supported = {position for position in definitions if definitions[position] and position not in excluded}
    chains: dict[Position, _Chain] = {}
    inlined: dict[int, _Chain] = {}  # By buffer.
    for position in sorted(supported):
        own, views = definitions[position], inputs_of(flow[position])
        chain = _Chain(
            operations={position: flow[position]},
            definitions={definition.result.buffer: definition for definition in own},
            results=tuple(own),
            inputs=frozenset(view for view in views if view.buffer not in inlined),
            cost=1,
        )
        for view in views:
            if view.buffer in inlined:
                chain = chain.joined(inlined[view.buffer])
        chain = replace(chain, cost=chain.cost * own[0].reads_per_input)
        if _can_inline(flow, position, chain, supported, boundary) and _pays_to_inline(flow, position, chain):
            inlined[own[0].result.buffer] = replace(chain, results=())
        else:
            chains[position] = chain
    for position in supported - chains.keys():
        flow.remove(position)
    return chains


def _can_inline(
    flow: Flow, position: Position, chain: _Chain, supported: Collection[Position], boundary: int | None
) -> bool:
    """Return whether each reader of the operation's result could compute it, and would get the same value."""
    result = chain.results[0].result
    if chain.results[0].space or flow.outlives_step(result):
        return False
    readers = flow.users(result)[1:]
    if not all(reader in supported for reader in readers):
        return False
    if not all(any(view.buffer == result.buffer for view in inputs_of(flow[reader])) for reader in readers):
        return False  # One takes only an empty slice. It would not join the chain, and still needs the buffer.
    if any(view.dtype != result.dtype for _, view in _reads_of(flow, result)):
        return False
    # A script may change a weight or a buffer between a module's two passes.
    if _crosses(boundary, position, readers[-1]) and any(map(flow.is_persistent, chain.inputs)):
        return False
    return all(flow.unchanged(view, position, readers[-1]) for view in chain.inputs)


def _crosses(boundary: int | None, start: Position, stop: Position) -> bool:
    return boundary is not None and start < (boundary,) < stop


def _pays_to_inline(flow: Flow, position: Position, chain: _Chain) -> bool:
    result = chain.results[0].result
    if chain.cost > _MAX_INLINED_COST or len(chain.inputs) > _MAX_INLINED_INPUTS:
        return False
    reads = _reads_of(flow, result)
    in_one_pass = all(reader.origin.phase == flow[position].origin.phase for reader, _ in reads)
    is_read_once = in_one_pass and sum(distinct_elements(view) for _, view in reads) <= result.count
    is_free = not chain.inputs or all(operation.kind in _COPIES for operation in chain.operations.values())
    uses = max(uses_per_element(reader, view) for reader, view in reads)
    if not is_free and uses > (_MAX_REPEATS if is_read_once else 1):
        return False  # It would be computed many times over.
    return is_read_once or _bytes_of(chain.inputs) <= _MAX_RECOMPUTED_BYTES * _bytes_of([result])


def _reads_of(flow: Flow, result: View) -> list[tuple[Operation, View]]:
    """Return each reader of a result, with each view of it that it reads."""
    readers = (flow[user] for user in flow.users(result)[1:])
    return [(reader, view) for reader in readers for view in set(inputs_of(reader)) if view.buffer == result.buffer]


def _bytes_of(views: Iterable[View]) -> int:
    """Return the bytes that the views cover. Those that span the same range count once, and so does a broadcast."""
    spans = {(view.buffer, *view.byte_range): view.count * view.dtype.itemsize for view in views}
    return sum(min(stop - start, count) for (_, start, stop), count in spans.items())


class _ChainMerger:  # ②
    """Puts chains into the flow, and merges them there. Until the end, a chain's sums stand as its own results."""

    def __init__(self, flow: Flow, chains: Mapping[Position, _Chain], boundary: int | None) -> None:
        self._flow = flow
        self._boundary = boundary
        self._chains = dict(chains)
        self._generated = {position: generate(chain.definitions, chain.results) for position, chain in chains.items()}
        for position, chain in chains.items():
            if len(chain.operations) > 1:
                flow.put(position, _placeholder(chain, self._generated[position]))

    def merge_all(self) -> list[tuple[Operation, Collection[Position]]]:
        """Merge what can be merged. Return each new kernel's call, with the recorded operations that it computes."""
        for start in sorted(self._chains):
            position: Position | None = start
            while position:
                position = self._merge_with_a_neighbour(position, start)
        calls: list[tuple[Operation, Collection[Position]]] = []
        for position, chain in self._chains.items():
            if len(chain.operations) > 1:
                operations = self._final_calls(position)
                self._flow.put(position, *operations)
                calls += [(operation, chain.operations.keys()) for operation in operations]
        return calls

    def _merge_with_a_neighbour(self, position: Position, last: Position) -> Position | None:
        """Merge a chain with one up to `last` that shares a tensor with it, and return where the merged chain is."""
        generated = self._generated[position]
        views = (*generated.inputs, *generated.outputs)
        neighbours = {user for view in views for user in self._flow.users(view) if user in self._chains}
        for other in sorted(neighbours - {position}, reverse=True):
            if other <= last and (merged := self._try_merge(*sorted((other, position)))):
                return merged
        return None

    def _try_merge(self, first: Position, second: Position) -> Position | None:
        flow, members = self._flow, (first, second)
        if len({(flow[member].origin.phase, flow[member].origin.fragment) for member in members}) > 1:
            return None
        if _crosses(self._boundary, first, second):
            return None
        target = next((member for member in (second, first) if flow.can_move(members, member)), None)
        chain = self._chains[first].joined(self._chains[second])
        if not target or len(chain.operations) > _MAX_MERGED_OPERATIONS:
            return None
        stored = [definition for definition in chain.results if flow.is_needed(definition.result, ignoring=members)]
        if not stored:
            return None
        try:
            generated = generate(chain.definitions, stored)
        except UnfusableError:
            return None
        if not _pays_to_merge(chain, generated, [self._generated[member] for member in members]):
            return None
        for member in members:
            flow.remove(member)
            del self._chains[member], self._generated[member]
        flow.put(target, _placeholder(chain, generated))
        self._chains[target], self._generated[target] = replace(chain, results=tuple(stored)), generated
        return target

    def _final_calls(self, position: Position) -> list[Operation]:
        placeholder, generated = self._flow[position], self._generated[position]
        if not generated.totals:
            return [placeholder]
        partial_sums = self._flow.new_matrix(*partial_sums_shape(generated.kernel, self._flow.device))
        start = call(
            fused_chain,
            placeholder.origin,
            creates=[*generated.outputs, partial_sums],
            inputs=list(generated.inputs),
            results=list(generated.outputs),
            generated=generated.kernel,
            partial_sums=partial_sums,
        )
        totals = list(generated.totals)
        finish = call(sum_partial, placeholder.origin, creates=totals, partial_sums=partial_sums, results=totals)
        return [replace(start, role=placeholder.role), finish]


def _pays_to_merge(chain: _Chain, merged: GeneratedChain, apart: Iterable[GeneratedChain]) -> bool:
    rows, columns = merged.kernel.space
    # A smaller result would be computed many times over, unless it has one value for each row.
    sizes = {definition.result.count for definition in chain.results if not definition.sums_rows}
    return (
        sizes <= {rows * columns, rows if merged.kernel.holds_whole_rows else 0}
        and merged.load_count + len(merged.outputs) <= _MAX_MERGED_ACCESSES
        and len(merged.totals) <= _MAX_MERGED_SUMS
        and merged.traffic_bytes <= sum(generated.traffic_bytes for generated in apart)
    )


def _placeholder(chain: _Chain, generated: GeneratedChain) -> Operation:
    """Return the chain's call. It belongs to the layer of its first reduction along rows, or of its last operation."""
    operations = [chain.operations[position] for position in sorted(chain.operations)]
    along_rows = {buffer for buffer, other in chain.definitions.items() if other.space and not other.sums_rows}
    main = next((operation for operation in operations if along_rows.intersection(operation.allocates)), operations[-1])
    kinds = list(dict.fromkeys(operation.kind.strip("_") for operation in operations))
    role = ", ".join(kinds[:_KINDS_NAMED]) + (", …" if len(kinds) > _KINDS_NAMED else "")
    results = [*generated.outputs, *generated.totals]
    arguments = {"inputs": list(generated.inputs), "results": results, "generated": generated.kernel}
    return replace(call(fused_chain, main.origin, creates=results, **arguments), role=role)
