"""Importing a user's Python file, and turning its failures into messages that show their line."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..device.hardware import is_out_of_memory
from ..errors import InputError, LaneworkError, first_line, unknown_name
from ..runs.outside_files import decode, read_bytes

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


def describe(error: BaseException) -> str:
    """The error in a line, then the innermost line of the user's own code that led to it."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg}\n  {error.filename}, line {error.lineno}: {(error.text or '').strip()}"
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
    module_name = "_lanework_user"  # Its own name may be that of a module already loaded.
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(path.resolve())
    # A file inside a package may import relatively, or from the folder above the package.
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.resolve().parents))
    module.__package__ = ".".join(folder.name for folder in reversed(packages))
    sys.path[:0] = [str(folder) for folder in (*(top.parent for top in packages[-1:]), path.resolve().parent)]
    sys.path.append(str(Path.cwd()))
    with blaming_user(f"Cannot load {path.name}"):
        exec(compile(_source_of(path.resolve()), path.resolve(), "exec", dont_inherit=True), vars(module))
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if _defined_in(value, module_name)]
        raise unknown_name(f"name in {path.name}:", name, own)
    return getattr(module, name)


def _source_of(path: Path) -> str | bytes:
    """Python reads its own encodings. It refuses UTF-16, which Windows' editors and shells write."""
    content = read_bytes(path)
    if b"\0" not in content[:4]:
        return content
    text = decode(content)
    linecache.cache[str(path)] = len(text), None, text.splitlines(keepends=True), str(path)
    return text


def _defined_in(value: Any, module_name: str) -> bool:
    return isinstance(value, torch.nn.Module) or getattr(value, "__module__", None) == module_name
