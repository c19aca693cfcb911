"""Which Python code a call runs. Guards follow only the names that this code uses."""

import builtins
import cProfile
import dataclasses
import gc
import random
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from inspect import CO_GENERATOR, CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...errors import GraphBreak, SourceLine
from ..origins import python_random_state
from ..source_lines import STEP_OWNERS, Owner, current_source_lines, owner_of

_GETATTR, _VARS = getattr, vars
# NumPy too asks a SystemRandom for the seed that it was not given.
_FROM_THE_SYSTEM = {getattr(random.SystemRandom, name).__code__ for name in ("random", "getrandbits", "randbytes")}
_UNSEEDED = (
    "it draws from a generator that the system seeds, and a replay would repeat one draw for ever. "
    "Use torch.rand on the device"
)


class CodeTracer:
    """It adds up what it sees over several calls."""

    def __init__(self) -> None:
        self.scopes: dict[CodeType, dict[str, Any]] = {}  # Each code that ran, and its globals.
        self._computed_names: set[str] = set()  # Such as those given to getattr.
        self.python_random_at: tuple[SourceLine, ...] = ()
        self.unseeded: list[GraphBreak] = []  # Of the latest call.
        self._objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._random_state: object = None
        self._ignoring = 0

    def names(self, *owners: Owner) -> set[str]:
        """Every attribute and key that the code could have asked for by name, or that of some owners alone."""
        codes = [code for code in self.scopes if not owners or owner_of(code.co_filename) in owners]
        return self._computed_names.union(
            *(code.co_names for code in codes), *map(_strings_in, (c.co_consts for c in codes))
        )

    def strings(self) -> set[str]:
        """Those written out in the user's code and in libraries, any of which may be a key."""
        return set(_strings_in(code.co_consts for code in self.scopes if owner_of(code.co_filename) in STEP_OWNERS))

    def objects(self) -> list[Any]:
        """The arguments of that code which are still alive, however it came by them."""
        return list(self._objects.values())

    @contextmanager
    def watching(self, *, find_python_random: bool = False) -> Iterator[None]:
        other = sys.getprofile()

        def both(frame: FrameType, event: Any, argument: Any) -> None:
            other(frame, event, argument)  # type: ignore[misc]
            self._see(frame, event, argument)

        self._ignoring, self._random_state = 0, python_random_state() if find_python_random else None
        self.unseeded = []
        with (
            self._ignoring_collections(),
            torch.autograd.set_multithreading_enabled(False),  # A profile function sees one thread.
            patch.object(builtins, "getattr", self._getattr),
            patch.object(builtins, "vars", self._vars),
            register_optimizer_step_pre_hook(lambda *_: self.ignore(True)),
            register_optimizer_step_post_hook(lambda *_: self.ignore(False)),
        ):
            sys.setprofile(both if callable(other) else self._see)
            try:
                yield
            finally:
                sys.setprofile(other if callable(other) else None)
                if isinstance(other, cProfile.Profile):
                    other.enable()

    def ignore(self, starting: bool) -> None:
        """Around what runs for real in every replay, or is the recorder's own work."""
        self._ignoring += 1 if starting else -1

    @contextmanager
    def _ignoring_collections(self) -> Iterator[None]:
        """The garbage collector runs finalizers and callbacks in the midst of anything."""

        def first(phase: str, _: object) -> None:
            self._ignoring += phase == "start"

        def last(phase: str, _: object) -> None:
            self._ignoring -= phase == "stop"

        gc.callbacks[:] = [first, *gc.callbacks, last]
        try:
            yield
        finally:
            gc.callbacks[:] = [callback for callback in gc.callbacks if callback not in (first, last)]

    def _getattr(self, holder: Any, name: str, *default: Any) -> Any:
        self._note_names(name)
        return _GETATTR(holder, name, *default)

    def _vars(self, *holder: Any) -> dict[str, Any]:
        found = _VARS(*holder) if holder else sys._getframe(1).f_locals
        self._note_names(*found)
        return found

    def _note_names(self, *names: str) -> None:
        caller = sys._getframe(2).f_code.co_filename
        self._ignoring += 1  # Telling the owner may itself call getattr.
        if self._ignoring == 1 and (owner_of(caller) in STEP_OWNERS or caller == dataclasses.__file__):
            self._computed_names.update(names)
        self._ignoring -= 1

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._ignoring:
            self._ignoring += 1
            try:
                self._note(frame, event)
            finally:
                self._ignoring -= 1

    def _note(self, frame: FrameType, event: str) -> None:
        if (owner := owner_of((code := frame.f_code).co_filename)) is Owner.LANEWORK:
            return
        if event == "call":
            self.scopes[code] = frame.f_globals
            if owner is Owner.PYTHON and not self.unseeded and _is_unseeded(frame):
                self.unseeded = [GraphBreak(_UNSEEDED, lines=current_source_lines(frame))]
            if owner in STEP_OWNERS and not code.co_flags & CO_GENERATOR:
                for value in frame.f_locals.values():
                    if not issubclass(type(value), Tensor):
                        with suppress(TypeError):  # What has no weak reference is found through its holder.
                            self._objects[id(value)] = value
        if self._random_state and owner in STEP_OWNERS and self._random_state != python_random_state():
            self.python_random_at, self._random_state = (
                current_source_lines(frame.f_back if event == "call" else frame),
                None,
            )


def _is_unseeded(frame: FrameType) -> bool:
    """The step's own code has called for the system's randomness, as `np.random.default_rng()` does."""
    code = frame.f_code
    if code not in _FROM_THE_SYSTEM and not (code is random.Random.seed.__code__ and frame.f_locals["a"] is None):
        return False
    while frame.f_back and frame.f_code.co_filename == code.co_filename:
        frame = frame.f_back
    caller = frame.f_code
    # A module may make a generator as it is imported, and RandomState(0) asks the system before it takes its seed.
    harmless = not caller.co_flags & CO_OPTIMIZED or "RandomState" in caller.co_names
    return owner_of(caller.co_filename) in STEP_OWNERS and not harmless


def _strings_in(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings_in(constant)
