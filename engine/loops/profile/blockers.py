"""The lines of a script's step that `accelerate` would refuse, if they were inside the function that it wraps."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor

from ...capture.recorder import Recording
from ...capture.replayable import graph_breaks_in
from ...errors import GraphBreak, UnreplayableError
from ...tape.tape import Operation, Tape, View, map_leaves
from ..answers import answers_in

_TO_LOG = "Return the tensor, and read it outside the function"
_AS_TENSOR = "Compute it outside the function, and pass it in as a tensor"


def blockers_of(recorded: Recording, other: Tape | None, weights: Collection[Tensor]) -> tuple[GraphBreak, ...]:
    """`other` is a second step with the same operators. Each line is named once."""
    tape = recorded.tape
    found = list(graph_breaks_in(replace(recorded, reads=())))
    # A batch that came from NumPy or from the host is a constant on this tape, but would not be on accelerate's.
    _, unanswered = answers_in(replace(recorded, tape=replace(tape, constants={})), weights)
    for peek in unanswered.reads:
        if peek.origin.phase != "update":
            advice = _TO_LOG if peek.read else "Keep the shape fixed, and multiply by a mask"
            found.append(GraphBreak(f"it {peek.how}. {advice}", str(peek.origin), peek.lines))
    if other:
        found += _changing_numbers(tape, other)
    return UnreplayableError(found).graph_breaks


def _changing_numbers(tape: Tape, other: Tape) -> Iterator[GraphBreak]:
    def numbers(operation: Operation) -> str:
        return repr(map_leaves((operation.args, tuple(operation.kwargs.values())), View, lambda view: None))

    for ours, theirs in zip(tape.operations, other.operations, strict=True):
        if [view.sizes for view in ours.results if view] != [view.sizes for view in theirs.results if view]:
            return  # Numbers that follow from a new shape block nothing.
        if ours.origin.phase not in ("update", "backward") and numbers(ours) != numbers(theirs):
            cause = f"a Python number given to {ours.name} changes from step to step. {_AS_TENSOR}"
            yield GraphBreak(cause, str(ours.origin), ours.lines)
