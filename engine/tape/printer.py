"""A tape and its plan as text, an operation a line. `b7` is buffer 7.

op  lane  waits for  frees  phase    layer  operation
3   1     0          b9     forward  right  b12[8,4,6,6] = convolution(b4[8,4,6,6], b10[4,4,1,1], b11[4])
"""

from collections.abc import Iterable

from ..planning.plan import Plan
from .effects import accesses
from .tape import Operation, Tape, View

_HEADINGS = ("op", "lane", "waits for", "frees", "phase", "layer", "operation")
_MOST_LISTED = 4


def format_tape(tape: Tape, plan: Plan) -> str:
    """The operations come in the order that the plan issues them, and keep their numbers on the tape."""
    rows = [_HEADINGS]
    for launch in plan.launches:
        operation = tape.operations[launch.operation]
        waits, frees = ",".join(map(str, launch.waits)), _listed(f"b{buffer}" for buffer in launch.frees)
        origin, call = operation.origin, _call(operation, tape)
        rows.append((str(launch.operation), str(launch.lane), waits, frees, origin.phase, origin.layer, call))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = f"{len(tape.operations)} operations on {plan.lanes} lanes. Rewrites: {', '.join(tape.rewrites) or 'none'}."
    outputs = _listed(f"{key.kind} {key.name!r} in b{view.buffer}" for key, view in tape.outputs.items())
    return "\n".join([title, *lines, f"Outputs: {outputs}"])


def _call(operation: Operation, tape: Tape) -> str:
    written = {access.buffer for access in accesses(operation, tape) if access.writes}
    results = [view for view in (*operation.results, *operation.views()) if view and view.buffer in written]
    name = operation.name.replace("(", "{").replace(")", "}")
    return f"{_listed(map(_view, dict.fromkeys(results)))} = {name}({_listed(map(_view, operation.views()))})"


def _view(view: View) -> str:
    return f"b{view.buffer}[{','.join(map(str, view.sizes))}]"


def _listed(words: Iterable[str]) -> str:
    every = list(words)
    more = [f"and {len(every) - _MOST_LISTED} more"] if len(every) > _MOST_LISTED else []
    return ", ".join([*every[:_MOST_LISTED], *more])
