"""Import a user's Python file, and turn the errors of a user's code into messages that show the failing line."""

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

from ..device.hardware import is_device_failure
from ..errors import InputError, LaneworkError, first_line, unknown_name
from ..runs.input_files import decode, read_bytes

# Code under these folders is not the user's.
_LIBRARY_FOLDERS = (
    Path(sysconfig.get_path("stdlib")).resolve(),
    Path(sysconfig.get_path("purelib")).resolve(),
    Path(torch.__file__).resolve().parents[1],
    Path(__file__).resolve().parents[1],
)
_MODULE_NAME = "_lanework_user"  # The file's own name may be that of a module that is already imported.


@contextmanager
def as_input_error(message: str) -> Iterator[None]:
    """Turn an error in the block into an InputError that starts with `message`.

    Lanework's own errors, running out of memory and device faults pass through unchanged.
    """
    try:
        yield
    except (LaneworkError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if is_device_failure(error):
            raise
        raise InputError(f"{message}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """Return the error in one line, followed by the innermost line of the user's code that led to it."""
    if isinstance(error, SyntaxError) and error.lineno is not None:
        return f"SyntaxError: {error.msg}\n  {error.filename}, line {error.lineno}: {(error.text or '').strip()}"
    summary = f"{type(error).__name__}: {first_line(error)}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(path.resolve().is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            return f"{summary}\n  {path}, line {frame.lineno}: {frame.line}"
    return summary


def load_attribute(path: Path, name: str) -> Any:
    """Run a Python file as a module that can import its siblings, and return its global variable `name`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    real_path = path.resolve()
    module = ModuleType(_MODULE_NAME)
    module.__file__ = str(real_path)
    sys.modules[_MODULE_NAME] = module

    # A file inside a package may use relative imports, or import from the folder above the package.
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), real_path.parents))
    module.__package__ = ".".join(folder.name for folder in reversed(packages))
    sys.path.insert(0, str(real_path.parent))
    if packages:
        sys.path.insert(0, str(packages[-1].parent))
    sys.path.append(str(Path.cwd()))

    with as_input_error(f"Cannot load {path.name}"):
        exec(compile(_read_source(real_path), real_path, "exec", dont_inherit=True), vars(module))
    if not hasattr(module, name):
        defined_names = [key for key, value in vars(module).items() if _is_defined_by_user(value)]
        if not defined_names:
            raise InputError(f"{path.name} does not define {name}, or any other class, function or module.")
        raise unknown_name(f"name in {path.name}:", name, defined_names)
    return getattr(module, name)


def _read_source(path: Path) -> str | bytes:
    """Return a file's source for `compile`, which decodes bytes itself but refuses the UTF-16 that Windows writes."""
    content = read_bytes(path)
    if b"\0" not in content[:4]:
        return content
    text = decode(content)
    # Tracebacks could not read such a file either. With no modification time, linecache keeps the entry.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    return text


def _is_defined_by_user(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or getattr(value, "__module__", None) == _MODULE_NAME
