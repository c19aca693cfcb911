"""Reports the attribute names that code computes at run time, as in `getattr(self, f"layer{i}")`.

A profile function cannot see a builtin's arguments, so the builtins that take or return names are replaced.
"""

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from threading import get_ident
from types import FrameType
from typing import Any

from ...device.patches import SharedContext, replaced

NameListener = Callable[[Iterable[str], FrameType], None]  # It gets the names, and the frame that used them.

_listeners: dict[int, NameListener] = {}  # By thread.


def set_listener(listener: NameListener | None) -> NameListener | None:
    """Set or remove this thread's listener, and return the previous one. It is called within `reporting_names`."""
    previous = _listeners.pop(get_ident(), None)
    if listener:
        _listeners[get_ident()] = listener
    return previous


def _reporting_name(builtin: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(builtin)
    def access(holder: Any, name: str, /, *rest: Any) -> Any:
        if _listeners and (listener := _listeners.get(get_ident())):
            listener((name,), sys._getframe(1))
        return builtin(holder, name, *rest)

    return access


def _reporting_all_names(builtin: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(builtin)
    def attributes_of(*holder: Any) -> Any:
        if not holder:  # A bare vars() reads its caller's frame, which would be this one.
            return sys._getframe(1).f_locals
        attributes = builtin(*holder)
        if listener := _listeners.get(get_ident()):
            listener(attributes, sys._getframe(1))
        return attributes

    return attributes_of


@contextmanager
def _replaced_builtins() -> Iterator[None]:
    replacements = {name: _reporting_name(getattr(builtins, name)) for name in ("getattr", "hasattr", "setattr")}
    replacements["vars"] = _reporting_all_names(vars)
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(replaced(builtins, name, replacement))
        yield


reporting_names = SharedContext(_replaced_builtins)
