"""Watches one of the script's steps, to find its network, and to time the code around that."""

import traceback
from collections.abc import Generator
from dataclasses import dataclass
from types import FrameType

from torch import nn

from ...capture.recorder import uncompiled
from ...capture.source_lines import Owner, current_source_lines, owner_of
from ...capture.specialization import outermost_model
from ...errors import GraphBreak
from ..script.hooks import ScriptHooks
from ..script.pace import SpanTimer
from .network_calls import ScriptNetworkCall, watching_networks

_LIBRARY_LOOP = (
    "its training loop is inside a library, so there is no step function to wrap. Write the loop in the script"
)


@dataclass(frozen=True)
class StepSurvey:
    model: nn.Module  # Its submodules give the layers their names.
    calls: tuple[ScriptNetworkCall, ...]
    backward_passes: int
    other_code_ms: float  # The time outside modules, backward passes, updates and any DataLoader.
    graph_breaks: tuple[GraphBreak, ...]  # One if the loop is not the script's own.


def survey_step(hooks: ScriptHooks) -> Generator[None, bool, StepSurvey]:
    """Watch the step that the script takes at the `yield`."""
    whole = SpanTimer(hooks.device)
    known_parts = SpanTimer(hooks.device)
    passes_before = hooks.backward_count
    library_frame = _outermost_library_frame()
    with (
        uncompiled(),
        watching_networks(hooks, known_parts.enter, known_parts.leave) as calls,
        hooks.around_parts(lambda part: known_parts.span()),
        whole.span(),
    ):
        yield
    is_in_library = library_frame is not None and library_frame is _outermost_library_frame()
    return StepSurvey(
        model=outermost_model(dict.fromkeys(call.module for call in calls)),
        calls=tuple(calls),
        backward_passes=hooks.backward_count - passes_before,
        other_code_ms=whole.total_ms - known_parts.total_ms,
        graph_breaks=(GraphBreak(_LIBRARY_LOOP, lines=current_source_lines()[:1]),) if is_in_library else (),
    )


def _outermost_library_frame() -> FrameType | None:
    """Return the call that the user's innermost line made into a library. One that lasts many steps holds the loop."""
    outermost = None
    for frame, _ in traceback.walk_stack(None):
        owner = owner_of(frame.f_code.co_filename)
        if owner is Owner.USER:
            break
        if owner is Owner.LIBRARY:
            outermost = frame
    return outermost
