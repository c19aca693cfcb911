"""The lines of a script's step that `accelerate` would refuse, if they were inside the function that it wraps."""

from collections.abc import Iterator
from dataclasses import replace

from ...errors import Blocker, UnreplayableError
from ...recording.peeks import Peek, premise_of
from ...recording.recorder import Recording
from ...recording.replayable import blockers_in, varying_peeks
from ...tape.tape import Operation, Tape, View, map_leaves

_TO_LOG = "To log it, return the tensor and read it outside the function. To choose by it, use torch.where"
_AS_TENSOR = "Compute it outside the function, and pass it in as a tensor"


def blockers_of(recorded: Recording, other: Tape | None) -> tuple[Blocker, ...]:
    """`other` is a second step with the same operators. Each line is named once."""
    tape = recorded.tape
    found = list(blockers_in(replace(recorded, peeks=())))
    # Any tensor from before the step may change: the batch is one, and so is the last step's loss.
    for peek in varying_peeks(replace(recorded, input_buffers=frozenset(tape.persistent))):
        if peek.origin.phase != "update" and not _is_guard(peek, tape):
            advice = _TO_LOG if peek.read else "Keep the shape fixed, and multiply by a mask"
            found.append(Blocker(f"it {peek.how}. {advice}", str(peek.origin), peek.lines))
    if other:
        found += _changing_numbers(tape, other)
    return UnreplayableError(found).blockers


def _is_guard(peek: Peek, tape: Tape) -> bool:
    """A network's question about its batch, such as whether a mask is all ones, gets a replay for each answer."""
    return peek.origin.phase == "forward" and premise_of(peek, tape, frozenset()) is not None


def _changing_numbers(tape: Tape, other: Tape) -> Iterator[Blocker]:
    def numbers(operation: Operation) -> str:
        return repr(map_leaves((operation.args, tuple(operation.kwargs.values())), View, lambda view: None))

    for ours, theirs in zip(tape.operations, other.operations, strict=True):
        if [view.sizes for view in ours.results if view] != [view.sizes for view in theirs.results if view]:
            return  # Numbers that follow from a new shape block nothing.
        if ours.origin.phase not in ("update", "backward") and numbers(ours) != numbers(theirs):
            cause = f"a Python number given to {ours.name} changes from step to step. {_AS_TENSOR}"
            yield Blocker(cause, str(ours.origin), ours.lines)
