"""Which Python code a call runs. Guards follow only the names that this code uses."""

import cProfile
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from inspect import CO_GENERATOR
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..errors import SourceLine
from .origins import python_random_state
from .source_lines import WRITES_STEPS, Owner, owner_of, running_lines


class CodeWatch:
    """It adds up what it sees over several calls."""

    def __init__(self) -> None:
        self.scopes: dict[CodeType, dict[str, Any]] = {}  # Each code that ran, and its globals.
        self.python_random_at: tuple[SourceLine, ...] = ()
        self._objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._random_state: object = None
        self._ignoring = 0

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
        with (
            torch.autograd.set_multithreading_enabled(False),  # A profile function sees one thread.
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

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._ignoring or (owner := owner_of((code := frame.f_code).co_filename)) is Owner.LANEWORK:
            return
        if event == "call":
            self.scopes[code] = frame.f_globals
            if owner in WRITES_STEPS and not code.co_flags & CO_GENERATOR:
                for value in frame.f_locals.values():
                    if not isinstance(value, Tensor):
                        with suppress(TypeError):  # What has no weak reference is found through its holder.
                            self._objects[id(value)] = value
        if self._random_state and owner in WRITES_STEPS and self._random_state != python_random_state():
            self.python_random_at, self._random_state = running_lines(frame.f_back if event == "call" else frame), None
