"""Finds out which Python code a step runs, so that guards need follow only the names that this code uses.

The tracer is a profile function (`sys.setprofile`), which Python calls whenever a function starts or returns. Most
names can then be read from the code objects that ran. `computed_names.py` reports the others. The
tracer also sees which C functions are called, and `c_calls.py` judges those.

A tracer sees only the thread that started it, and nothing that another thread does affects it.
"""

import cProfile
import dataclasses
import gc
import importlib.metadata
import linecache
import logging
import os
import random
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from inspect import CO_GENERATOR, CO_OPTIMIZED
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...device.patches import SharedContext
from ...device.torch_private import optimizer_step_hooks
from ...errors import GraphBreak, SourceLine
from ..source_lines import STEP_OWNERS, Owner, current_source_lines, owner_of, owner_of_module
from .bytecode import is_passing_a_value, strings_in
from .c_calls import display_name, is_console, is_pure, logs_only_to_console
from .computed_names import reporting_names, set_listener
from .profile_events import ProfileEvents

# NumPy also calls these when it is given no seed.
_SYSTEM_RANDOM_CODE = {getattr(random.SystemRandom, name).__code__ for name in ("random", "getrandbits", "randbytes")}
_UNSEEDED_MESSAGE = (
    "it draws from a generator that the system seeds, and a replay would repeat one draw. Use torch.rand"
)
_GENERATED = "<string>"  # The file of the code that dataclasses and named tuples generate, for PyTorch too.
_OUTPUT_MESSAGE = "it prints or logs, and a replay would not. Do that outside the module"
_RANDOM_NAMES = frozenset({*random.__all__, *np.random.__all__})
# Code that has one of these names may look an attribute, a key or a module up by a string in one of its variables.
_LOOKUP_NAMES = frozenset(
    {"__dict__", "__getattribute__", "__setattr__", "attrgetter", "methodcaller", "__import__", "sys", "param_groups"}
)
_WITHOUT_WEAK_REFERENCES = frozenset({bool, int, float, str, tuple, list, dict, type(None)})
# These parts of PyTorch read and write outside state for their caller.
_TORCH_INPUT_OUTPUT = ("serialization.py", "hub.py", "tensorboard", f"cuda{os.sep}memory.py", f"cuda{os.sep}streams.py")


@dataclasses.dataclass(frozen=True, slots=True)
class _CodeInfo:
    """What the tracer needs to know at each event, worked out once for a code object."""

    code: CodeType
    owner: Owner
    is_step_code: bool
    may_draw: bool  # It names a function that draws from a global generator.
    looks_up_by_string: bool
    is_housekeeping: bool
    reads_clock: bool


class CodeTracer:
    """Collects the code that runs within `watching()`. The results add up over several blocks."""

    def __init__(self, *, may_skip_output: bool = True) -> None:
        """Unless `may_skip_output`, writing to the console counts among the outside calls."""
        self.may_skip_output = may_skip_output
        self.step_calls = 0  # Counts the calls of the user's and libraries' functions.
        self.scopes: dict[CodeType, dict[str, Any]] = {}  # Each code object that ran, with its globals.
        self.python_random_at: tuple[SourceLine, ...] = ()  # The first unrecorded draw from Python or NumPy.
        self.unseeded: list[GraphBreak] = []  # The latest block's first draw from a system-seeded generator, if any.
        self.computed_names: set[str] = set()  # Those given to getattr and the like, or returned by vars.
        self._outside_calls: dict[tuple[SourceLine, ...], GraphBreak] = {}
        self._infos: dict[int, _CodeInfo] = {}  # By id, since hashing a code object is slow.
        self._settled: set[int] = set()  # The ids of those whose further events can tell nothing new.
        self._names: dict[Owner, set[str]] = {owner: set() for owner in Owner}
        self._strings: set[str] = set()
        self._arguments: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_drawn: Callable[[], bool] | None = None  # Set only while looking for the first draw.
        self._ignore_depth = 0
        self._ignored_frame: FrameType | None = None  # Everything is ignored until this frame returns.
        self._events: ProfileEvents | None = None  # Set while watching.

    @property
    def outside_calls(self) -> list[GraphBreak]:
        """The latest block's calls that may read or change state outside Python's objects, one for each line."""
        return list(self._outside_calls.values())

    @property
    def coverage(self) -> tuple[int, int]:
        """Counts of the step's functions and computed names. Guards that were built before they grew may miss state."""
        files = (code.co_filename for code in self.scopes)
        return sum(name != _GENERATED and owner_of(name) in STEP_OWNERS for name in files), len(self.computed_names)

    def names(self, *owners: Owner) -> set[str]:
        """Return every attribute name and string key that the code may have used. `owners` limits it to their code."""
        return self.computed_names.union(*(self._names[owner] for owner in owners or Owner))

    def strings(self) -> set[str]:
        """Return the strings in the user's and libraries' code, any of which may be a dictionary key."""
        return self._strings | self.computed_names

    def objects(self) -> list[Any]:
        """Return the objects that were passed to the user's and libraries' functions, and are still alive."""
        return list(self._arguments.values())

    def forget(self, objects: Iterable[object]) -> None:
        """Take these out of `objects()`, as they are a call's results and no state."""
        for value in objects:
            self._arguments.pop(id(value), None)

    @contextmanager
    def watching(self, has_drawn: Callable[[], bool] | None = None) -> Iterator[None]:
        """Trace the block, except for optimizer steps. `python_random_at` is where `has_drawn` turns true."""
        self._ignore_depth = 0
        self._has_drawn = has_drawn
        self.unseeded = []
        self._outside_calls = {}
        with (
            _tracking_garbage_collections,
            torch.autograd.set_multithreading_enabled(False),  # A profile function sees only one thread.
            reporting_names,
            optimizer_step_hooks(before=lambda *_: self.ignore(True), after=lambda *_: self.ignore(False)),
        ):
            outer = sys.getprofile()
            events = self._events = ProfileEvents()
            outer_listener = set_listener(self._note_computed_names)
            sys.setprofile(_calling_both(outer, self._on_event) if callable(outer) else self._on_event)
            try:
                yield
            finally:
                events.set_suspended(False)
                sys.setprofile(outer if callable(outer) else None)
                set_listener(outer_listener)
                self._events = self._ignored_frame = None
                if isinstance(outer, cProfile.Profile):
                    outer.enable()

    def ignore(self, starting: bool) -> None:
        """Start or stop ignoring code that needs no guards: it runs in every replay too, or it is Lanework's."""
        self._ignore_depth += 1 if starting else -1
        if self._events:
            set_listener(None if self._ignore_depth else self._note_computed_names)
            self._events.set_suspended(self._ignore_depth > 0)

    def _note_computed_names(self, names: Iterable[str], caller: FrameType) -> None:
        if self._ignore_depth or id(caller.f_code) in self._settled or self._ignored_frame:
            return
        self._ignore_depth += 1  # owner_of may itself call getattr.
        try:
            # The caller may also be a function such as dataclasses.asdict.
            if not _garbage_collector.running and _is_on_behalf_of_the_step(caller):
                self.computed_names.update(names)
        finally:
            self._ignore_depth -= 1

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """The profile function."""
        if self._ignore_depth or id(frame.f_code) in self._settled:
            return
        if self._ignored_frame:
            if event == "return" and frame is self._ignored_frame:
                self._ignored_frame = None
            return
        info = self._infos.get(id(frame.f_code))
        is_end = event not in ("call", "c_call")
        if (is_end and info and not info.looks_up_by_string and not self._has_drawn) or _garbage_collector.running:
            return
        self._ignore_depth += 1
        try:
            info = info or self._describe(frame)
            if event == "call":
                self._note_call(frame, info)
            elif event == "c_call":
                self._note_c_call(frame, argument)
            elif event == "return" and info.looks_up_by_string:
                self.computed_names.update(value for value in frame.f_locals.values() if type(value) is str)
            if self._has_drawn and _may_follow_a_draw(info, event) and self._has_drawn():
                # If a function is only starting, it was its caller that drew.
                self.python_random_at = current_source_lines(frame.f_back if event == "call" else frame)
                self._has_drawn = None
        finally:
            self._ignore_depth -= 1

    def _describe(self, frame: FrameType) -> _CodeInfo:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if code.co_filename == _GENERATED and owner_of_module(frame.f_globals.get("__name__")) is Owner.LANEWORK:
            owner = Owner.LANEWORK
            self._settled.add(id(code))
        is_step_code = owner in STEP_OWNERS
        info = self._infos[id(code)] = _CodeInfo(
            code,
            owner,
            is_step_code,
            may_draw=is_step_code and not _RANDOM_NAMES.isdisjoint(code.co_names),
            looks_up_by_string=is_step_code and not _LOOKUP_NAMES.isdisjoint(code.co_names),
            is_housekeeping=_is_housekeeping(code, owner),
            reads_clock=is_step_code and _reads_clock_in_cython(code),
        )
        return info

    def _note_call(self, frame: FrameType, info: _CodeInfo) -> None:
        code = info.code
        if not info.is_step_code and _answers_for_itself(code.co_filename, code.co_name):
            self._settled.add(id(code))
        if info.owner is Owner.LANEWORK:
            return
        if info.is_housekeeping or self._is_output(frame):
            if code.co_name == "_find_and_load":
                self.computed_names.add(frame.f_locals["name"])
            elif not (info.is_housekeeping or self.may_skip_output):
                self._note_outside_call(frame.f_back or frame, _OUTPUT_MESSAGE)
            self._ignored_frame = frame
            return
        if code not in self.scopes:
            self.scopes[code] = frame.f_globals
            strings = set(strings_in(code.co_consts))
            self._names[info.owner].update(code.co_names, strings)
            if info.is_step_code:
                self._strings |= strings
        if info.reads_clock:
            self._note_outside_call(frame, "it reads the clock, and a replay would not. Read it outside the step")
        if info.owner is Owner.PYTHON:
            if code is logging.Logger.isEnabledFor.__code__ and _is_on_behalf_of_the_step(frame):
                self._note_arguments(frame)
            elif not self.unseeded and _is_unseeded_draw(frame):
                self.unseeded = [GraphBreak(_UNSEEDED_MESSAGE, lines=current_source_lines(frame))]
        # When a function starts, its locals are its arguments. A generator is also "called" each time it resumes.
        elif info.is_step_code and not code.co_flags & CO_GENERATOR:
            if code.co_filename != _GENERATED:
                self.step_calls += 1
            self._note_arguments(frame)

    def _note_arguments(self, frame: FrameType) -> None:
        reads_dunder_dict = "__dict__" in frame.f_code.co_names
        for value in frame.f_locals.values():
            cls = type(value)
            if cls in _WITHOUT_WEAK_REFERENCES or issubclass(cls, Tensor):
                continue
            with suppress(TypeError):  # An object without weak references is found through what holds it.
                self._arguments[id(value)] = value
            if reads_dunder_dict and not issubclass(cls, nn.Module | type):
                with suppress(AttributeError):
                    self.computed_names.update(object.__getattribute__(value, "__dict__"))

    def _is_output(self, frame: FrameType) -> bool:
        """Return whether this call writes a log record, or writes to a console that is made in Python."""
        code = frame.f_code
        if code.co_name in ("write", "flush"):
            return is_console(frame.f_locals.get("self", frame))
        if code.co_name != "_log" or code.co_filename != logging.__file__:
            return False
        logger = frame.f_locals["self"]
        if isinstance(logger, logging.Logger) and not logs_only_to_console(logger):
            cause = "it logs to more than the console, and a replay would not. Log outside the step"
            self._note_outside_call(frame, cause)
        return True

    def _note_c_call(self, frame: FrameType, function: BuiltinFunctionType) -> None:
        if function is print or (function.__self__ is not None and is_console(function.__self__)):
            if not self.may_skip_output:
                self._note_outside_call(frame, _OUTPUT_MESSAGE)
            return
        if is_pure(function):
            return
        if frame.f_code not in _SYSTEM_RANDOM_CODE:  # `unseeded` covers those.
            cause = (
                f"it calls {display_name(function)}(), which may read or change state outside the step, and a replay "
                "would not. Call it outside the step, and pass in what the step needs as a tensor"
            )
            self._note_outside_call(frame, cause)

    def _note_outside_call(self, frame: FrameType, cause: str) -> None:
        if _is_on_behalf_of_the_step(frame):
            lines = current_source_lines(frame)
            self._outside_calls.setdefault(lines, GraphBreak(cause, lines=lines))


class _GarbageCollectorState(threading.local):
    """Whether this thread is collecting garbage. Finalizers then run in the middle of a step, but are no part of it."""

    running = False


_garbage_collector = _GarbageCollectorState()


@contextmanager
def _garbage_collector_callbacks() -> Iterator[None]:
    """Keep `_garbage_collector` up to date, with one callback before and one after everyone else's."""
    global _garbage_collector
    # A new object, because removing the callbacks during a collection leaves that thread's flag set.
    state = _garbage_collector = _GarbageCollectorState()

    def first(phase: str, _: object) -> None:
        if phase == "start":
            state.running = True

    def last(phase: str, _: object) -> None:
        if phase == "stop":
            state.running = False

    gc.callbacks.append(last)
    gc.callbacks.insert(0, first)
    try:
        yield
    finally:
        gc.callbacks.remove(first)
        gc.callbacks.remove(last)


# All tracers share one pair: changing the list while another thread collects can make that thread skip a callback.
_tracking_garbage_collections = SharedContext(_garbage_collector_callbacks)


def _calling_both(first: Callable[..., object], second: Callable[..., object]) -> Callable[..., None]:
    def both(*args: Any) -> None:
        first(*args)
        second(*args)

    return both


def _may_follow_a_draw(info: _CodeInfo, event: str) -> bool:
    """Return whether to compare the global generators' states at this event, which is too slow to do at all of them."""
    if info.may_draw:
        return True
    return event == "return" and (info.owner is Owner.USER or info.code.co_filename == random.__file__)


def _reads_clock_in_cython(code: CodeType) -> bool:
    """Return whether the code asks NumPy or pandas for the time. A profile function is not told of such calls."""
    names = {*code.co_names, *strings_in(code.co_consts)}
    return bool(names & {"now", "today", "utcnow"} and names & {"datetime64", "Timestamp", "to_datetime"})


def _is_housekeeping(code: CodeType, owner: Owner) -> bool:
    """Return whether this function has state that its result does not depend on, as importing a module does."""
    filename = code.co_filename
    if owner is not Owner.PYTHON:  # OmegaConf keeps one parser for all its interpolations.
        return code.co_name == "parse" and filename.endswith(f"omegaconf{os.sep}grammar_parser.py")
    if "importlib" in filename and code.co_name in ("_find_and_load", "find_spec"):
        return True
    if filename == warnings.catch_warnings.__enter__.__code__.co_filename:
        return code.co_name == "_showwarnmsg"
    return filename in (linecache.__file__, importlib.metadata.__file__)


def _is_on_behalf_of_the_step(frame: FrameType | None) -> bool:
    """Return whether this frame is the step's own code, or code that only does what the step's code asked for."""
    while frame:
        code = frame.f_code
        if owner_of(code.co_filename) in STEP_OWNERS:
            return True
        if _answers_for_itself(code.co_filename, code.co_name):
            return False
        frame = frame.f_back
    return False


@cache
def _answers_for_itself(filename: str, function_name: str) -> bool:
    """Return whether this is Lanework's, PyTorch's or Triton's code, whose use of outside state is its own affair."""
    owner = owner_of(filename)
    if owner is Owner.TORCH:
        return function_name != "initial_seed" and not any(part in filename for part in _TORCH_INPUT_OUTPUT)
    return owner is Owner.LANEWORK or (owner is Owner.PYTHON and f"{os.sep}triton{os.sep}" in filename)


def _is_unseeded_draw(frame: FrameType) -> bool:
    """Return whether this call is the step's code asking the system for randomness, as `default_rng()` does."""
    code = frame.f_code
    seeds_from_system = code is random.Random.seed.__code__ and frame.f_locals["a"] is None
    if code not in _SYSTEM_RANDOM_CODE and not seeds_from_system:
        return False
    while frame.f_back and frame.f_code.co_filename == code.co_filename:
        frame = frame.f_back
    if not frame.f_code.co_flags & CO_OPTIMIZED:  # It is no function: a module is making a generator as it is imported.
        return False
    # RandomState(0) asks the system before it applies its seed.
    if "RandomState" in frame.f_code.co_names and is_passing_a_value(frame):
        return False
    return _is_on_behalf_of_the_step(frame)
