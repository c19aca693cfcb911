"""Whether two recordings run the same kernels, so that what was checked for one holds for the other."""

from ..tape.tape import Operation, Tape
from .recorded_call import RecordedCall


def calls_are_alike(first: RecordedCall, second: RecordedCall) -> bool:
    return first.steppers == second.steppers and tapes_are_alike(first.tape, second.tape)


def tapes_are_alike(first: Tape, second: Tape) -> bool:
    """Return whether two tapes differ only in shapes, in Python numbers, and in which memory is persistent."""
    return (
        len(first.operations) == len(second.operations)
        and first.kept == second.kept
        and first.persistent.keys() == second.persistent.keys()
        and all(map(_operations_are_alike, first.operations, second.operations))
    )


def _operations_are_alike(first: Operation, second: Operation) -> bool:
    def operands(operation: Operation) -> list[object]:
        return [(view.buffer, view.dtype) for view in operation.views()]

    return first.kind == second.kind and first.allocates == second.allocates and operands(first) == operands(second)
