"""Turns what a recorded call did to Python's state into side effects that a replay repeats, or into graph breaks."""

import re
from collections.abc import Collection
from types import CodeType

import torch
from torch import Tensor, nn

from ...device.torch_private import tree_flatten
from ...errors import GraphBreak, SourceLine
from ..source_lines import line_that_mentions
from .guard_set import PLAIN, Guard, Unguarded


def holds_new_tensors(guard: Guard, device: torch.device) -> bool:
    """Return whether the step stored tensors where this failed guard looks, which a replay can do too.

    If the step also reads the old tensors, its two recordings will differ, which is a graph break.
    """
    values = [leaf for leaf in tree_flatten(guard.read())[0] if not isinstance(leaf, PLAIN)]
    return bool(values) and all(
        isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.device == device for value in values
    )


def changed_state_break(guard: Guard, codes: Collection[CodeType]) -> GraphBreak:
    if guard.is_random:
        cause = f"it draws from '{guard.label}', and a replay would repeat one draw. Use a torch.Generator"
    else:
        advice = "Change that outside the step, or keep it in a tensor that is changed in place"
        cause = f"it changes '{guard.label}' in Python, and a replay would not. {advice}"
    return GraphBreak(cause, lines=_line_of(guard.label, codes) or line_that_mentions("data", codes))


def unguarded_break(unguarded: Unguarded, codes: Collection[CodeType]) -> GraphBreak:
    cause = f"it uses '{unguarded.label}', {unguarded.description}. {unguarded.advice}"
    return GraphBreak(cause, lines=_line_of(unguarded.label, codes))


def _line_of(label: str, codes: Collection[CodeType]) -> tuple[SourceLine, ...]:
    """Return a line that mentions the last name in the label, or failing that an earlier one."""
    for name in reversed(re.findall(r"\w+", label)):
        if lines := line_that_mentions(name, codes):
            return lines
    return ()
