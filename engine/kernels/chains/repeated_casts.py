"""Cast a tensor once. Autocast casts an activation anew for each layer that reads it, such as query, key and value."""

from dataclasses import replace

from ..flow import Flow, Position
from ..rule import KernelRule


def _reuse_earlier_cast(flow: Flow, position: Position) -> None:
    """Remove a cast, and let its readers use the result of an equal cast in the same pass."""
    cast = flow[position]
    if not _has_constant_result(flow, position):
        return
    source, result = cast.args[0], flow.result(position)
    for earlier in flow.users(source):
        other = flow[earlier]
        if earlier >= position or (other.operator, other.args) != (cast.operator, cast.args):
            continue
        if (other.origin.phase, other.origin.fragment) != (cast.origin.phase, cast.origin.fragment):
            continue
        kept = flow.result(earlier)
        is_equal = kept == replace(result, buffer=kept.buffer) and flow.unchanged(source, earlier, position)
        if is_equal and _has_constant_result(flow, earlier):
            flow.remove(position)
            flow.redirect(result, kept.buffer, after=position)
            return


def _has_constant_result(flow: Flow, position: Position) -> bool:
    """Return whether the result is a temporary tensor that nothing writes to afterwards."""
    result = flow.result(position)
    return flow.writers(result) == [position] and not flow.outlives_step(result)


RULE = KernelRule({"_to_copy"}, _reuse_earlier_cast)
