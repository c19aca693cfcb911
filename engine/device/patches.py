"""Temporary changes to state that all threads share. This is the only module that patches an attribute.

A patched attribute holds one dispatcher, however many threads intercept it. The dispatcher sends each call through the
handlers that the calling thread installed, so other threads, such as a prefetcher, are not affected.

    thread A ──▶ dispatcher ──▶ A's inner handler ──▶ A's outer handler ──▶ original
    thread B ──▶ dispatcher ──────────────────────────────────────────────▶ original
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from threading import RLock, get_ident
from types import FrameType, ModuleType
from typing import Any

# These builtins are themselves replaced, so this module keeps the real ones.
_GETATTR, _SETATTR, _VARS = getattr, setattr, vars
_INHERITED = object()

_lock = RLock()  # Reentrant, as the garbage collector may close a context manager while the lock is held.
_patches: dict[tuple[int, str], "_PatchedAttribute"] = {}  # By the owner's id and the attribute's name.
_replaced: dict[int, object] = {}  # What each dispatcher that is in place stands for, by the dispatcher's id.


@contextmanager
def intercept(owner: object, name: str, handler: Callable[..., Any], *, all_threads: bool = False) -> Iterator[None]:
    """Send this thread's calls of `owner.name` to `handler(original, *args, **kwargs)` within the block.

    `owner` is a module, a class or an instance. For a method of a class, `self` (or `cls`) is the first of `args`.
    Blocks nest: the inner handler runs first, and its `original` leads to the outer one. Threads may enter and leave in
    any order, and the last to leave restores the attribute. With `all_threads`, the handler gets every thread's calls.
    """
    key = (id(owner), name)
    entry = _InstalledHandler(handler, thread=None if all_threads else get_ident())
    with _lock:
        if key not in _patches:
            _patches[key] = _PatchedAttribute(owner, name)
        patch = _patches[key]
        patch.handlers = (*patch.handlers, entry)
    try:
        yield
    finally:
        with _lock:
            patch.handlers = tuple(other for other in patch.handlers if other is not entry)
            if not patch.handlers:
                del _patches[key]
                patch.restore()


def unpatched(value: Any, absent: object) -> Any:
    """Return what an attribute with this value would be without Lanework's patch, or `absent` if it would not exist."""
    original = _replaced.get(id(value), value)
    return absent if original is _INHERITED else original


@contextmanager
def replaced(module: ModuleType, name: str, replacement: object) -> Iterator[None]:
    """Replace a module's attribute for all threads, where a dispatcher would be too slow. Use it in a SharedContext."""
    original = _replaced[id(replacement)] = _GETATTR(module, name)
    _SETATTR(module, name, replacement)
    try:
        yield
    finally:
        if _GETATTR(module, name) is replacement:
            _SETATTR(module, name, original)
        del _replaced[id(replacement)]


def intercepted_caller() -> FrameType:
    """Return the frame that made the intercepted call. Only a running handler may call this."""
    frame: Any = sys._getframe(1)
    while frame.f_globals is not globals():
        frame = frame.f_back
    return frame.f_back


def only_on_this_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a process-wide hook so that it does nothing, and returns None, when another thread triggers it."""
    return _InternalHook(function, get_ident())


def internal_hook(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a hook for all threads as Lanework's own."""
    return _InternalHook(function, thread=None)


def is_internal_hook(hook: object) -> bool:
    """Return whether a hook is Lanework's own, and so no part of the user's step."""
    return isinstance(hook, _InternalHook)


class SharedContext:
    """A process-wide context that the first thread to arrive enters, and the last to leave exits.

    An ordinary context that saves and restores a global setting leaves it changed if two threads overlap in it.
    """

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context = make_context
        self._stack = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        with _lock:
            if self._users == 0:
                self._stack.enter_context(self._make_context())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                self._stack.close()


@dataclass(frozen=True, eq=False)
class _InternalHook:
    function: Callable[..., Any]
    thread: int | None  # None stands for all threads.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs) if self.thread is None or self.thread == get_ident() else None


@dataclass(frozen=True, eq=False)
class _InstalledHandler:
    function: Callable[..., Any]
    thread: int | None  # None stands for all threads.


class _PatchedAttribute:
    """An attribute that has been replaced with a dispatcher, and the handlers installed on it."""

    def __init__(self, owner: Any, name: str) -> None:
        # Outermost first. The tuple is replaced and never changed, so the dispatcher reads it without the lock.
        self.handlers: tuple[_InstalledHandler, ...] = ()
        self._owner = owner
        self._name = name
        self._saved = _VARS(owner).get(name, _INHERITED)
        self._replacement = self._make_replacement()
        _replaced[id(self._replacement)] = self._saved
        _SETATTR(owner, name, self._replacement)

    def restore(self) -> None:
        """Put the original back, unless other code has since replaced the attribute with something of its own."""
        if _VARS(self._owner).get(self._name) is self._replacement:
            if self._saved is _INHERITED:
                delattr(self._owner, self._name)
            else:
                _SETATTR(self._owner, self._name, self._saved)
        del _replaced[id(self._replacement)]

    def _make_replacement(self) -> Any:
        owner, name = self._owner, self._name
        original = _GETATTR(owner, name)
        if not isinstance(owner, type):
            return self._make_dispatcher(original)
        declared = next(_VARS(base)[name] for base in owner.__mro__ if name in _VARS(base))
        if isinstance(declared, classmethod):
            return classmethod(self._make_dispatcher(declared.__func__))
        if isinstance(declared, staticmethod) or not hasattr(declared, "__get__"):
            return staticmethod(self._make_dispatcher(original))
        if self._saved is not _INHERITED:
            return self._make_dispatcher(original)

        @wraps(original)
        def inherited(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Looked up on each call, because the base class may be intercepted later.
            return _GETATTR(super(owner, instance), name)(*args, **kwargs)

        return self._make_dispatcher(inherited)

    def _make_dispatcher(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            call = original
            for handler in self.handlers:
                if handler.thread is None or handler.thread == get_ident():
                    call = partial(handler.function, call)
            return call(*args, **kwargs)

        return dispatch
