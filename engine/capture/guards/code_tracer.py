"""Finds out which Python code a step runs, so that guards need follow only the names that this code uses.

The tracer is a profile function (`sys.setprofile`), which Python calls whenever a function starts or returns. Most
names can then be read from the code objects that ran. The exceptions are names computed at run time, as in
`getattr(self, f"layer{i}")`. A profile function cannot see a builtin's arguments, so `getattr` and `vars` are
intercepted.

A tracer sees only the thread that started it, and nothing that another thread does affects it.
"""

import builtins
import cProfile
import dataclasses
import gc
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from inspect import CO_GENERATOR, CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from ...device.patches import SharedContext, intercept, intercepted_caller
from ...device.torch_private import optimizer_step_hooks
from ...errors import GraphBreak, SourceLine
from ..origins import python_random_state
from ..source_lines import STEP_OWNERS, Owner, current_source_lines, owner_of

# NumPy also calls these when it is given no seed.
_SYSTEM_RANDOM_CODE = {getattr(random.SystemRandom, name).__code__ for name in ("random", "getrandbits", "randbytes")}
_UNSEEDED_MESSAGE = (
    "it draws from a generator that the system seeds, and a replay would repeat one draw. Use torch.rand on the device"
)


class CodeTracer:
    """Collects the code that runs within `watching()`. The results add up over several blocks."""

    def __init__(self) -> None:
        self.scopes: dict[CodeType, dict[str, Any]] = {}  # Each code object that ran, with its globals.
        self.python_random_at: tuple[SourceLine, ...] = ()  # The first draw from Python's or NumPy's global generator.
        self.unseeded: list[GraphBreak] = []  # The latest block's first draw from a system-seeded generator, if any.
        self._computed_names: set[str] = set()  # Those given to getattr, or returned by vars.
        self._arguments: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._random_state: object = None  # Set only while looking for the first draw.
        self._ignore_depth = 0

    def names(self, *owners: Owner) -> set[str]:
        """Return every attribute name and string key that the code may have used. `owners` limits it to their code."""
        names = set(self._computed_names)
        for code in self.scopes:
            if not owners or owner_of(code.co_filename) in owners:
                names.update(code.co_names, _strings_in(code.co_consts))
        return names

    def strings(self) -> set[str]:
        """Return the string literals in the user's and libraries' code, any of which may be a dictionary key."""
        return set(_strings_in(code.co_consts for code in self.scopes if owner_of(code.co_filename) in STEP_OWNERS))

    def objects(self) -> list[Any]:
        """Return the objects that were passed to the user's and libraries' functions, and are still alive."""
        return list(self._arguments.values())

    @contextmanager
    def watching(self, *, find_python_random: bool = False) -> Iterator[None]:
        """Trace the block, except for optimizer steps. `find_python_random` is slow, and sets `python_random_at`."""
        self._ignore_depth = 0
        self._random_state = python_random_state() if find_python_random else None
        self.unseeded = []
        with (
            _tracking_garbage_collections,
            torch.autograd.set_multithreading_enabled(False),  # A profile function sees only one thread.
            intercept(builtins, "getattr", self._on_getattr),
            intercept(builtins, "vars", self._on_vars),
            optimizer_step_hooks(before=lambda *_: self.ignore(True), after=lambda *_: self.ignore(False)),
        ):
            outer = sys.getprofile()
            sys.setprofile(_calling_both(outer, self._on_event) if callable(outer) else self._on_event)
            try:
                yield
            finally:
                sys.setprofile(outer if callable(outer) else None)
                if isinstance(outer, cProfile.Profile):
                    outer.enable()

    def ignore(self, starting: bool) -> None:
        """Start or stop ignoring code that needs no guards: it runs in every replay too, or it is Lanework's."""
        self._ignore_depth += 1 if starting else -1

    def _on_getattr(self, original: Callable[..., Any], holder: Any, name: str, *default: Any) -> Any:
        self._note_computed_names((name,))
        return original(holder, name, *default)

    def _on_vars(self, original: Callable[..., Any], holder: Any) -> Any:
        attributes = original(holder)
        self._note_computed_names(attributes)
        return attributes

    def _note_computed_names(self, names: Iterable[str]) -> None:
        if self._ignore_depth or _garbage_collector.running:
            return
        self._ignore_depth += 1  # owner_of may itself call getattr.
        try:
            caller = intercepted_caller().f_code.co_filename
            # dataclasses.asdict and dataclasses.replace read fields on the step's behalf.
            if owner_of(caller) in STEP_OWNERS or caller == dataclasses.__file__:
                self._computed_names.update(names)
        finally:
            self._ignore_depth -= 1

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """The profile function."""
        if self._ignore_depth or _garbage_collector.running:
            return
        self._ignore_depth += 1
        try:
            owner = owner_of(frame.f_code.co_filename)
            if event == "call" and owner is not Owner.LANEWORK:
                self._note_call(frame, owner)
            if self._random_state and owner in STEP_OWNERS and self._random_state != python_random_state():
                # If a function is only starting, it was its caller that drew.
                self.python_random_at = current_source_lines(frame.f_back if event == "call" else frame)
                self._random_state = None
        finally:
            self._ignore_depth -= 1

    def _note_call(self, frame: FrameType, owner: Owner) -> None:
        code = frame.f_code
        self.scopes[code] = frame.f_globals
        if owner is Owner.PYTHON and not self.unseeded and _is_unseeded_draw(frame):
            self.unseeded = [GraphBreak(_UNSEEDED_MESSAGE, lines=current_source_lines(frame))]
        # When a function starts, its locals are its arguments. A generator is also "called" each time it resumes.
        if owner in STEP_OWNERS and not code.co_flags & CO_GENERATOR:
            for value in frame.f_locals.values():
                if not issubclass(type(value), Tensor):
                    with suppress(TypeError):  # An object without weak references is found through what holds it.
                        self._arguments[id(value)] = value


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


def _is_unseeded_draw(frame: FrameType) -> bool:
    """Return whether this call is the step's code asking the system for randomness, as `default_rng()` does."""
    code = frame.f_code
    seeds_from_system = code is random.Random.seed.__code__ and frame.f_locals["a"] is None
    if code not in _SYSTEM_RANDOM_CODE and not seeds_from_system:
        return False
    while frame.f_back and frame.f_code.co_filename == code.co_filename:
        frame = frame.f_back
    caller = frame.f_code
    if not caller.co_flags & CO_OPTIMIZED:  # It is no function: a module is making a generator as it is imported.
        return False
    if "RandomState" in caller.co_names:  # RandomState(0) asks the system before it applies its seed.
        return False
    return owner_of(caller.co_filename) in STEP_OWNERS


def _strings_in(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings_in(constant)
