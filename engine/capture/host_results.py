"""Finds Python values that a host call may change, and that the step reads afterwards in the same call.

    optimizer.step()            sets `self.restarted`, perhaps only once in a thousand calls
    if optimizer.restarted:     a replay has tested its guards before that, and cannot go back

The value need not change while the step is recorded, so this goes by what the code on both sides could do.
"""

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from ..errors import GraphBreak
from .guards.guard_set import Guards
from .host_state import Reach, names_in
from .source_lines import STEP_OWNERS, call_step, line_that_mentions, owner_of


class _Assignment(NamedTuple):
    name: str
    is_key: bool  # Otherwise it is an attribute or a global.


_SET_BY_SCHEDULERS = {
    *(_Assignment(name, is_key=True) for name in ("lr", "momentum", "betas")),
    *(_Assignment(name, is_key=False) for name in ("last_epoch", "_last_lr")),
}


@dataclass(frozen=True)
class Continuation:
    """What is left of a step when one of its host calls returns."""

    stepper: object
    names: frozenset[str]  # In the rest of each running function.
    codes_seen: int  # How many code objects the tracer had seen.

    @classmethod
    def here(cls, stepper: object, codes_seen: int) -> "Continuation":
        names: set[str] = set()
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not call_step.__code__:
            if owner_of(frame.f_code.co_filename) in STEP_OWNERS and frame.f_locals.get("self") is not stepper:
                names.update(_names_after(frame))
            frame = frame.f_back
        return cls(stepper, frozenset(names), codes_seen)

    def graph_breaks(self, reach: Reach, codes: list[CodeType], guards: Guards) -> Iterator[GraphBreak]:
        """`codes` are all that the step ran, in the order first seen."""
        later_names = set(self.names)
        for number, code in enumerate(codes):
            is_later = number >= self.codes_seen or code.co_name in self.names
            if is_later and owner_of(code.co_filename) in STEP_OWNERS:
                later_names |= names_in(code)
        assigned = {assignment for code in reach.codes for assignment in _assignments(code)}
        if isinstance(self.stepper, LRScheduler):
            assigned |= _SET_BY_SCHEDULERS
        holders = {id(holder) for holder, _ in reach.holders}
        for guard in (*guards.entries, *guards.lookups) if assigned else ():
            if not (isinstance(guard.name, str) and guard.name in later_names and id(guard.holder) in holders):
                continue
            if _Assignment(guard.name, is_key=id(guard.holder) in reach.plain_dictionaries) in assigned:
                cause = (
                    f"it reads '{guard.label}' after {type(self.stepper).__name__}.step(), which may change it. "
                    "Read it outside the step, or keep it in a tensor that is changed in place"
                )
                yield GraphBreak(cause, lines=line_that_mentions(guard.name, codes))


def _names_after(frame: FrameType) -> Iterator[str]:
    """Yield the names in the instructions that the frame may still run."""
    instructions = list(dis.get_instructions(frame.f_code))
    remaining = [instruction for instruction in instructions if instruction.offset > frame.f_lasti]
    start = min([frame.f_lasti, *(item.argval for item in remaining if "JUMP_BACKWARD" in item.opname)])
    return (item.argval for item in instructions if item.offset >= start and isinstance(item.argval, str))


def _assignments(code: CodeType) -> Iterator[_Assignment]:
    """Yield the attributes, globals and string keys that the code assigns to."""
    for instruction, following in pairwise(dis.get_instructions(code)):
        if isinstance(instruction.argval, CodeType):
            yield from _assignments(instruction.argval)
        elif instruction.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            yield _Assignment(instruction.argval, is_key=False)
        elif instruction.opname == "LOAD_CONST" and following.opname in ("STORE_SUBSCR", "COPY"):  # `=` or `+=`.
            yield _Assignment(str(instruction.argval), is_key=True)
