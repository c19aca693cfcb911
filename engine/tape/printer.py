"""Formats a tape and its plan as text, with one operation on each line. `b7` is buffer 7.

op  lane  waits for  frees  phase    layer  operation
3   1     0          b9     forward  right  b12[8,4,6,6] = convolution(b4[8,4,6,6], b10[4,4,1,1], b11[4])
"""

from collections.abc import Iterable

from ..planning.plan import Launch, Plan
from .effects import accesses
from .tape import Operation, Tape, View

_HEADINGS = ("op", "lane", "waits for", "frees", "phase", "layer", "operation")
_MAX_LISTED = 4


def format_tape(tape: Tape, plan: Plan) -> str:
    """Return a table of the operations in the order that the plan issues them, numbered by their place on the tape."""
    rows = [_HEADINGS, *(_row(launch, tape) for launch in plan.launches)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = f"{len(tape.operations)} operations on {plan.lanes} lanes. Rewrites: {', '.join(tape.rewrites) or 'none'}."
    outputs = _short_list(f"{key.kind} {key.name!r} in b{view.buffer}" for key, view in tape.outputs.items())
    return "\n".join([title, *lines, f"Outputs: {outputs}"])


def _row(launch: Launch, tape: Tape) -> tuple[str, ...]:
    operation = tape.operations[launch.operation]
    return (
        str(launch.operation),
        str(launch.lane),
        ",".join(map(str, launch.waits)),
        _short_list(f"b{buffer}" for buffer in launch.frees),
        operation.origin.phase,
        operation.origin.layer,
        _format_call(operation, tape),
    )


def _format_call(operation: Operation, tape: Tape) -> str:
    """Return `written views = name(argument views)`."""
    written_buffers = {access.buffer for access in accesses(operation, tape) if access.writes}
    written = [view for view in (*operation.results, *operation.views()) if view and view.buffer in written_buffers]
    targets = _short_list(map(_format_view, dict.fromkeys(written)))
    arguments = _short_list(map(_format_view, operation.views()))
    name = operation.name.replace("(", "{").replace(")", "}")  # Parentheses are kept for the arguments.
    return f"{targets} = {name}({arguments})"


def _format_view(view: View) -> str:
    return f"b{view.buffer}[{','.join(map(str, view.sizes))}]"


def _short_list(items: Iterable[str]) -> str:
    shown = list(items)
    if len(shown) > _MAX_LISTED:
        shown = [*shown[:_MAX_LISTED], f"and {len(shown) - _MAX_LISTED} more"]
    return ", ".join(shown)
