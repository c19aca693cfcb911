"""Put Lanework's kernels in wherever a kernel rule covers an operation."""

from dataclasses import replace

from ..kernels.pooling import require_triton
from ..kernels.registry import RULES, faults_in
from ..kernels.rule import match
from ..tape.tape import Tape
from .rewrite import rewrite


@rewrite(changes_rounding=True)
def use_own_kernels(tape: Tape) -> Tape:
    """Where PyTorch's own result is wrong, it stays: a right one would be another step than the user's."""
    operations, buffer_bytes, faults = list(tape.operations), dict(tape.buffer_bytes), faults_in(tape)
    for at, own in match(RULES, tape.operations, tape.kept).items():
        if not any(fault.strikes(operations[at], tape.device) for fault in faults):
            require_triton(tape.device)
            buffer_bytes |= {v.buffer: v.byte_range[1] for v in own.results if v and v not in operations[at].results}
            operations[at] = own
    return replace(tape, operations=tuple(operations), buffer_bytes=buffer_bytes)
