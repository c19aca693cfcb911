"""Importing a user's Python file, and turning its failures into messages that show their line."""

import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError, LaneworkError, first_line, unknown_name

_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib")]
_LIBRARIES += [Path(__file__).resolve().parents[1], Path(torch.__file__).resolve().parents[1]]


@contextmanager
def blaming_user(doing: str) -> Iterator[None]:
    """Whatever the user's code raises is bad input, unless the device itself gave way."""
    try:
        yield
    except (LaneworkError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        raise InputError(f"{doing}: {describe(error)}") from error


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def describe(error: BaseException) -> str:
    """The error in a line, then the innermost line of the user's own code that led to it."""
    if isinstance(error, SyntaxError):
        return (
            f"SyntaxError: {error.msg}\n  {error.filename}, line {error.lineno}: {(error.text or '').strip()}"
        )
    summary = f"{type(error).__name__}: {first_line(error)}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(path.resolve().is_relative_to(folder) for folder in _LIBRARIES):
            return f"{summary}\n  {path}, line {frame.lineno}: {frame.line}"
    return summary


def load_attribute(path: Path, name: str) -> Any:
    """Run the file as Python would, so that it can import its siblings, and give what it calls `name`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    module_name = f"_lanework_user_{path.stem}"  # Its own name may be that of a module already loaded.
    spec = importlib.util.spec_from_file_location(module_name, path.resolve())
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    with blaming_user(f"Cannot load {path.name}"):
        spec.loader.exec_module(module)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if _defined_in(value, module_name)]
        raise unknown_name(f"name in {path.name}:", name, own)
    return getattr(module, name)


def _defined_in(value: Any, module_name: str) -> bool:
    return isinstance(value, torch.nn.Module) or getattr(value, "__module__", None) == module_name
