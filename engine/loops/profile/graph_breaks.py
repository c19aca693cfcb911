"""The lines of a script's step that `accelerate` would refuse, if they were inside the function that it wraps."""

from collections.abc import Iterator

from ...errors import GraphBreak, UnreplayableError
from ...tape.tape import Operation, Tape, View, map_leaves
from .script_step import ScriptStep


def graph_breaks_of(step: ScriptStep, earlier: ScriptStep | None) -> tuple[GraphBreak, ...]:
    """Return the step's graph breaks, each line once. `earlier` is another step with the same operators."""
    found = [*step.graph_breaks, *_changing_values(step, earlier)]
    if earlier:
        found += _changing_numbers(step.tape, earlier.tape)
    return UnreplayableError(found).graph_breaks


def _changing_values(step: ScriptStep, earlier: ScriptStep | None) -> Iterator[GraphBreak]:
    """Yield the value guards that would fail on nearly every call, such as that of a loss which is logged."""
    earlier_values = {(guard.lines, guard.expected) for guard in earlier.reads.value_guards} if earlier else set()
    for guard in step.reads.value_guards:
        if not guard.is_boolean and (guard.lines, guard.expected) not in earlier_values:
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
