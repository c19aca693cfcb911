"""Whose code is running: the user's, a library's, or that of PyTorch, Python and Lanework."""

import dis
import sys
import sysconfig
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeVar

import torch

from ..errors import SourceLine

T = TypeVar("T")

_ENGINE, _TORCH = Path(__file__).resolve().parents[1], Path(torch.__file__).resolve().parent
_STANDARD = Path(sysconfig.get_path("stdlib")).resolve()
_PLUMBING = {"numpy", "triton", "typing_extensions.py"}


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()  # Installed code that a step may depend on as much as on the user's, such as transformers.
    TORCH = auto()
    PYTHON = auto()
    LANEWORK = auto()


STEP_OWNERS = (Owner.USER, Owner.LIBRARY)


@cache
def owner_of(filename: str) -> Owner:
    if filename.startswith("<"):  # A notebook's cell, or generated code.
        return Owner.PYTHON if filename.startswith("<frozen") else Owner.USER
    path = Path(filename).resolve()
    if path.is_relative_to(_ENGINE):
        return Owner.LANEWORK
    if path.is_relative_to(_TORCH):
        return Owner.TORCH
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in ("site-packages", "dist-packages"):
            return Owner.PYTHON if package in _PLUMBING else Owner.LIBRARY
    return Owner.PYTHON if path.is_relative_to(_STANDARD) else Owner.USER


def current_source_lines(frame: FrameType | None = None) -> tuple[SourceLine, ...]:
    """The innermost line of the user's own and, if that called a library, the library's innermost line."""
    library: tuple[SourceLine, ...] = ()
    frame = frame or sys._getframe()
    while frame and frame.f_code is not call_step.__code__:
        owner, line = owner_of(frame.f_code.co_filename), SourceLine(frame.f_code.co_filename, frame.f_lineno)
        if owner is Owner.USER:
            return line, *library
        if owner is Owner.LIBRARY:
            library = library or (line,)
        frame = frame.f_back
    return library


def call_step(step: Callable[[], T]) -> T:
    """Marks the stack: the lines beyond this call started the step, and are no part of it."""
    return step()


def line_that_names(name: object, codes: Iterable[CodeType]) -> tuple[SourceLine, ...]:
    """The likeliest line to have changed what has that name: the user's before a library's, a store before a load."""
    found = [
        (
            owner is not Owner.USER,
            not one.opname.startswith("STORE"),
            SourceLine(code.co_filename, one.positions.lineno),
        )
        for code in codes
        if (owner := owner_of(code.co_filename)) in STEP_OWNERS
        for one in dis.get_instructions(code)
        if isinstance(one.argval, str) and one.argval == name and one.positions and one.positions.lineno
    ]
    return (min(found, key=lambda entry: entry[:2])[-1],) if found else ()
