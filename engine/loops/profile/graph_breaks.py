"""The lines of a script's step that `accelerate` would refuse, if they were inside the function that it wraps."""

from collections.abc import Iterator

from ...capture.data_dependent_reads import is_boolean
from ...errors import GraphBreak
from ...tape.effects import accesses
from ...tape.tape import Operation, Tape, View, map_leaves
from .script_step import ScriptStep


def graph_breaks_of(step: ScriptStep, other: ScriptStep, *, repeats: bool) -> list[GraphBreak]:
    """Return the step's graph breaks. `repeats` says that the `other` step ran the same operators."""
    found = [*step.graph_breaks, *_manual_update(step), *_changing_values(step, other)]
    if step.reads.drawn_path != other.reads.drawn_path:  # Each random branch gets a replay of its own.
        return found
    if repeats:
        found += _changing_numbers(step.tape, other.tape)
    elif not found:  # Any other graph break is the likelier cause.
        found += _changing_operators(step.tape, other.tape)
    return found


def _manual_update(step: ScriptStep) -> Iterator[GraphBreak]:
    if step.context.optimizers:
        return
    tape = step.tape
    addresses = {weight.untyped_storage().data_ptr() for weight in step.context.parameters.values()}
    weights = {buffer for buffer, storage in tape.persistent.items() if storage.data_ptr() in addresses}
    writers = (op for op in tape.operations if any(use.writes and use.buffer in weights for use in accesses(op, tape)))
    cause = "it updates its weights by hand, and accelerate needs an optimizer. Use one of torch.optim, such as SGD"
    yield GraphBreak(cause, lines=next((operation.lines for operation in writers), ()))


def _changing_operators(tape: Tape, other: Tape) -> Iterator[GraphBreak]:
    for operation, other_operation in zip(tape.operations, other.operations, strict=False):
        if operation.kind != other_operation.kind:
            cause = "its operations change from step to step. Keep the choice in tensors, as torch.where does"
            yield GraphBreak(cause, str(operation.origin), operation.lines)
            return


def _changing_values(step: ScriptStep, earlier: ScriptStep) -> Iterator[GraphBreak]:
    """Yield the value guards that would fail on nearly every call, such as that of a loss which is logged."""
    earlier_values = {(guard.lines, guard.expected) for guard in earlier.reads.guards}
    for guard in step.reads.guards:
        if not is_boolean(guard.expected) and (guard.lines, guard.expected) not in earlier_values:
            cause = "it reads a tensor's value in Python, and that value changes from step to step"
            advice = "Return the tensor, and read it outside the function"
            yield GraphBreak(f"{cause}. {advice}", str(guard.origin), guard.lines)


def _changing_numbers(tape: Tape, earlier: Tape) -> Iterator[GraphBreak]:
    def python_arguments(operation: Operation) -> str:
        return repr(map_leaves((operation.args, tuple(operation.kwargs.values())), View, lambda view: None))

    def result_shapes(operation: Operation) -> list[tuple[int, ...]]:
        return [view.sizes for view in operation.results if view]

    for new, old in zip(tape.operations, earlier.operations, strict=True):
        if result_shapes(new) != result_shapes(old):
            return  # Numbers that follow from a new shape are no graph break.
        if new.origin.phase not in ("update", "backward") and python_arguments(new) != python_arguments(old):
            advice = "Compute it outside the function, and pass it in as a tensor"
            cause = f"a Python number given to {new.name} changes from step to step. {advice}"
            yield GraphBreak(cause, str(new.origin), new.lines)
