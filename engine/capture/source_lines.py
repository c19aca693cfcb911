"""Tells whose code a frame is running, so that messages can point at the user's own line."""

import dis
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeVar

import torch

from ..errors import SourceLine

T = TypeVar("T")

_ENGINE_FOLDER = Path(__file__).resolve().parents[1]
_TORCH_FOLDER = Path(torch.__file__).resolve().parent
_STDLIB_FOLDER = Path(sysconfig.get_path("stdlib")).resolve()
_TREATED_AS_STDLIB = {"numpy", "pandas", "triton", "typing_extensions.py"}
_BUILT_IN_PACKAGES = sys.stdlib_module_names | {"torch", "pybind11_builtins"}


class Owner(Enum):
    """Who wrote a source file."""

    USER = auto()
    LIBRARY = auto()  # An installed package, such as transformers. A step depends on it as on the user's own code.
    TORCH = auto()
    PYTHON = auto()  # The standard library, and a few packages whose internals need no guards either.
    LANEWORK = auto()


STEP_OWNERS = (Owner.USER, Owner.LIBRARY)  # Their code counts as the step's own.


@cache
def owner_of(filename: str) -> Owner:
    """Return the owner of a code object's `co_filename`."""
    if filename.startswith("<frozen"):
        return Owner.PYTHON
    if filename.startswith("<"):  # A notebook's cell, or generated code.
        return Owner.USER
    path = Path(filename).resolve()
    if path.is_relative_to(_ENGINE_FOLDER):
        return Owner.LANEWORK
    if path.is_relative_to(_TORCH_FOLDER):
        return Owner.TORCH
    for folder, package in pairwise(path.parts):
        if folder in ("site-packages", "dist-packages"):
            return Owner.PYTHON if package in _TREATED_AS_STDLIB else Owner.LIBRARY
    return Owner.PYTHON if path.is_relative_to(_STDLIB_FOLDER) else Owner.USER


def owner_of_module(name: object) -> Owner:
    """Return the owner of the module that has this name."""
    name = str(name)
    module = sys.modules.get(name)
    if module and (path := getattr(module, "__dict__", {}).get("__file__")):
        return owner_of(path)
    # A module without a file is built in, a notebook, or made at run time.
    return Owner.PYTHON if name.partition(".")[0] in _BUILT_IN_PACKAGES else Owner.USER


def current_source_lines(frame: FrameType | None = None) -> tuple[SourceLine, ...]:
    """Return the user's innermost line on the stack and, if that line called a library, the library's innermost."""
    library_line: tuple[SourceLine, ...] = ()
    frame = frame or sys._getframe()
    while frame and frame.f_code is not call_step.__code__:
        filename = frame.f_code.co_filename
        owner = owner_of(filename)
        if owner is Owner.USER:
            return SourceLine(filename, frame.f_lineno), *library_line
        if owner is Owner.LIBRARY and not library_line:
            library_line = (SourceLine(filename, frame.f_lineno),)
        frame = frame.f_back
    return library_line


def call_stack() -> tuple[tuple[str, int], ...]:
    """Return the file and the line of every frame on the stack."""
    return tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))


def call_step(step: Callable[[], T]) -> T:
    """Call `step`. `current_source_lines` stops at this frame, since the frames outside it are no part of the step."""
    return step()


def definition_of(function: Callable[..., object]) -> tuple[SourceLine, ...]:
    """Return the first line of a function of the user's or a library's, and nothing for any other."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or owner_of(code.co_filename) not in STEP_OWNERS:
        return ()
    return (SourceLine(code.co_filename, code.co_firstlineno),)


def line_that_mentions(name: object, codes: Iterable[CodeType]) -> tuple[SourceLine, ...]:
    """Return the line most likely to have changed the variable, attribute or key `name`, if any line names it.

    The user's code ranks before a library's, and then a store before a load.
    """
    lines_by_rank: dict[tuple[bool, bool], SourceLine] = {}
    for code in codes:
        owner = owner_of(code.co_filename)
        if owner not in STEP_OWNERS or not isinstance(name, str):
            continue
        for is_store, line_number in _mentions(code).get(name, ()):
            lines_by_rank.setdefault((owner is Owner.USER, is_store), SourceLine(code.co_filename, line_number))
    return (lines_by_rank[max(lines_by_rank)],) if lines_by_rank else ()


@cache
def _mentions(code: CodeType) -> dict[str, list[tuple[bool, int]]]:
    """For each name and string in the code, return whether each use is a store, and its line."""
    mentions: dict[str, list[tuple[bool, int]]] = {}
    for instruction in dis.get_instructions(code):
        line_number = instruction.positions.lineno if instruction.positions else None
        if line_number and isinstance(instruction.argval, str):
            mentions.setdefault(instruction.argval, []).append((instruction.opname.startswith("STORE"), line_number))
    return mentions
