"""Decides which calls into C a replay may skip.

Guards cover Python objects. A function written in C may also read or change state that is in none of them: a clock, a
file, a queue, a socket. So a call is a graph break unless it is listed here as depending on its arguments alone.
"""

import logging
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, ClassMethodDescriptorType, MethodDescriptorType, ModuleType

# By top-level package. The objects that these functions work on, such as lists and random generators, are guarded.
_PURE_PACKAGES = frozenset(
    """
    builtins types typing _typing _abc _ast _bisect _codecs _collections collections _contextvars _functools functools
    _heapq _imp itertools _operator operator _random _string _struct _symtable _tokenize _warnings _weakref weakref
    array cmath math _statistics decimal _decimal datetime _datetime re _sre _json _pickle unicodedata
    binascii zlib _hashlib _blake2 _md5 _sha1 _sha2 _sha256 _sha3 _sha512
    torch numpy scipy pandas optree pydantic_core markupsafe regex
    """.split()  # noqa: SIM905
)
# The functions of those packages that do reach outside.
_IMPURE_NAMES = {
    "builtins": {"input", "breakpoint", "open"},
    "array": {"fromfile", "tofile"},
    "datetime": {"now", "utcnow", "today"},
    "_pickle": {"load", "dump"},
    "numpy": {"fromfile", "tofile", "dump", "_load_from_filelike"},
    "torch": {"from_file", "initial_seed", "elapsed_time", "_cuda_memoryStats", "cudaMemGetInfo"},
}
# The functions of other packages that do not.
_PURE_NAMES = {
    "gc": {"collect", "enable", "disable", "isenabled"},
    "posix": {"fspath", "getpid", "_path_normpath", "_path_splitroot_ex"},
    "sys": {"_getframe", "_getframemodulename", "audit", "exc_info", "exception", "getrecursionlimit", "intern"},
    "_thread": {"get_ident", "allocate_lock", "acquire", "release", "_is_owned", "__enter__", "__exit__"},
    "time": {"sleep"},
}
_COMMON_TYPES = frozenset({dict, list, tuple, set, str})
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def is_pure(function: BuiltinFunctionType) -> bool:
    """Return whether a replay may skip a call of this C function or method."""
    package, name = _package_of(function), function.__name__
    if package in _PURE_PACKAGES:
        return name not in _IMPURE_NAMES.get(package, ())
    return name in _PURE_NAMES.get(package, ())


def is_pure_package(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _PURE_PACKAGES


def display_name(function: BuiltinFunctionType) -> str:
    """Return a name such as `time.monotonic` or `SimpleQueue.put`."""
    module = {"posix": "os", "_io": "io"}.get(function.__module__, function.__module__)
    return f"{module}.{function.__name__}" if module else function.__qualname__


def is_console(stream: object) -> bool:
    """Return whether this is standard output or standard error. What is written there cannot affect a step."""
    return any(stream is console for console in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))


def logs_only_to_console(logger: logging.Logger) -> bool:
    return all(
        isinstance(handler, logging.NullHandler) or is_console(getattr(handler, "stream", handler))
        for handler in _handlers_of(logger)
    )


def package_of_class(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]  # Some of Cython's classes have a descriptor there.


def is_heap_type(cls: type) -> bool:
    """Return whether a class was made at run time, as all that are written in Python are."""
    return bool(cls.__flags__ & _HEAP_TYPE)


def _handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate and logger.parent:
        yield from _handlers_of(logger.parent)


def _package_of(function: BuiltinFunctionType) -> str:
    owner = function.__self__
    if function.__module__:
        return function.__module__.partition(".")[0]
    if owner is None:  # A static method, such as str.maketrans.
        return "builtins"
    if type(owner) is ModuleType and function.__name__ in vars(owner):
        return owner.__name__.partition(".")[0]
    if type(owner) in _COMMON_TYPES:
        return "builtins"
    classes = type(owner).__mro__
    if issubclass(type(owner), type):
        classes = (*owner.__mro__, *classes)  # type: ignore[attr-defined]
    for cls in classes:
        declared = vars(cls).get(function.__name__)
        if isinstance(declared, MethodDescriptorType | ClassMethodDescriptorType | BuiltinFunctionType):
            if cls.__module__ == "builtins" and is_heap_type(cls):  # An extension's class that names no module.
                return cls.__name__
            return package_of_class(cls)
    return package_of_class(type(owner))
