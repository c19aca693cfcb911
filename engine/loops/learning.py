"""How calls that no replay serves lead to one.

Of three calls that are alike, the first is watched, the second recorded, and the third checks that recording. They must
come in a row, unless such a call has been seen before, as when shapes take turns or gradients add up over calls.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..errors import GraphBreak
from ..spec.settings import MAX_BATCH, Settings
from .arguments import Arguments
from .call import Call, record_call
from .case import Case, first_look
from .replay import Replay
from .segment_step import precision_of

_PATIENCE = 20  # Calls that lead nowhere, with no replay in between.
_LOOK_EVERY = 16  # After that, only so often is a call watched, which slows it.
_MOST_PENDING, _REMEMBERED = 8, 64
_LEARNING = "it was being watched, recorded or checked"
OTHER_ANSWER = "a tensor gave Python another answer than the recorded one"


@dataclass(eq=False)
class _Pending:
    case: Case
    recurs: bool  # It is kept while other calls come.
    first: Call | None = None


@dataclass(frozen=True)
class Lesson:
    """What came of one real call."""

    result: Any
    why: str  # It was not replayed.
    graph_breaks: Sequence[GraphBreak] = ()
    replay: Replay | None = None  # It has yet to be started.
    recording_s: float = 0.0
    futile: bool = False  # Patience has just run out.


class Learner:
    def __init__(self, step: Callable[..., Any], optimizers: Sequence[Optimizer], settings: Settings) -> None:
        self._step, self._optimizers, self._settings = step, optimizers, settings
        self._pending: list[_Pending] = []
        self._outlines: deque[object] = deque(maxlen=_REMEMBERED)
        self._in_vain = 0
        self.names: set[str] = set()  # Those that the step's code is known to use.
        self.parallel: list[DistributedDataParallel] = []

    def note_replay(self) -> None:
        self._in_vain, self._pending = 0, [one for one in self._pending if one.recurs]

    def take(self, arguments: Arguments, modes: tuple[object, ...], ready: Iterable[Case], *, has_room: bool) -> Lesson:
        """Take the step for real. Without room for a further replay, only calls in a row may displace one."""
        known = [*ready, *(one.case for one in self._pending)]
        takers = [case for case in known if case.takes(arguments, modes)]
        alike = [case for case in takers if case.is_settled and case.guards.hold()]
        fitting = (
            one for one in self._pending if one.case in alike and (not one.first or one.first.fits(one.case, arguments))
        )
        pending = next(fitting, None) or (_Pending(alike[-1].sibling(), has_room) if alike else None)
        self._pending = [one for one in self._pending if one.recurs and one is not pending][1 - _MOST_PENDING :]
        if pending is None:
            return self._look(arguments, modes, _why_none(takers, known), has_room)
        if pending.first is None:
            result, pending.first = record_call(pending.case, arguments, None)
            self._pending += [] if pending.first.graph_breaks else [pending]
            return Lesson(result, _LEARNING, pending.first.graph_breaks)
        replay = Replay(pending.case, pending.first, self._settings_for(pending.first, arguments), arguments)
        assert replay.observation
        started = time.perf_counter()
        result, second = record_call(pending.case, arguments, pending.first, replay.observation)
        if second.answers.given != pending.first.answers.given:  # Either may have been the rare way.
            self._pending.append(_Pending(pending.case, pending.recurs))
            return Lesson(result, OTHER_ANSWER, second.graph_breaks)
        return Lesson(
            result, _LEARNING, second.graph_breaks, replay, time.perf_counter() - started - replay.observation.spent_s
        )

    def _look(self, arguments: Arguments, modes: tuple[object, ...], why: str, has_room: bool) -> Lesson:
        self._in_vain += 1
        if self._in_vain > _PATIENCE and self._in_vain % _LOOK_EVERY:
            return Lesson(self._step(*arguments.given[0], **arguments.given[1]), why)
        outline = arguments.outline(()), modes
        result, case, graph_breaks = first_look(self._step, self._optimizers, arguments, modes)
        self.names |= case.names
        self.parallel += [module for module in case.parallel if module not in self.parallel]
        self._pending += [] if graph_breaks else [_Pending(case, recurs=has_room and outline in self._outlines)]
        self._outlines.append(outline)
        return Lesson(result, why, graph_breaks, futile=self._in_vain == _PATIENCE)

    def _settings_for(self, call: Call, arguments: Arguments) -> Settings:
        batch = min(max(next((len(tensor) for tensor in arguments.tensors if tensor.dim()), 1), 1), MAX_BATCH)
        return self._settings.model_copy(update={"precision": precision_of(call.tape), "batch": batch})


def _why_none(takers: Sequence[Case], known: Sequence[Case]) -> str:
    if not takers:
        return "an argument's shape or Python value changes" if known else _LEARNING
    return next((f"'{guard.label}' changes" for guard in takers[-1].guards.changed()), _LEARNING)
