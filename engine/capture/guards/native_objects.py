"""Reads the state of objects that keep it in C, where no attribute dictionary shows it."""

import _thread
import contextvars
import gc
import io
import itertools
import logging
import operator
import pickle
import random
import sys
import types
import warnings
import weakref
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, Set
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .c_calls import is_console, is_heap_type, is_pure, is_pure_package, logs_only_to_console, package_of_class
from .guard_set import ABSENT

NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
CACHED_FUNCTION: type = type(cache(len))
_REFERENCES_FROM_KEY = 2  # The key's own, and that of getrefcount's argument.
_CALLABLE_ITERATOR = type(iter(int, 1))
# Each of these only refers to other objects, which the garbage collector can list.
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
    types.MethodWrapperType,
)
# The guard builder sees all the state of these types, or they have none.
_UNDERSTOOD = (
    *CONTAINERS,
    *_VIEWS,
    *(OrderedDict, defaultdict, types.SimpleNamespace, _thread._local, contextvars.ContextVar, contextvars.Token),
    *(partial, property, staticmethod, classmethod, types.MethodType, types.BuiltinFunctionType, CACHED_FUNCTION),
    *(weakref.ref, types.CellType, operator.itemgetter, _thread.LockType, _thread.RLock),
)
# The types of these packages are immutable, or have no state that a step's result could depend on.
_UNDERSTOOD_PACKAGES = frozenset(
    """
    builtins types typing _typing _abc _collections collections datetime decimal re regex _struct zoneinfo
    torch numpy scipy pandas optree pydantic_core triton
    """.split()  # noqa: SIM905
)
# Python runs these without telling a profile function.
_OPERATORS = frozenset(
    f"__{name}__"
    for name in "call getitem setitem iter next len contains bool int float index add sub mul truediv".split()  # noqa: SIM905
)


def wrapped_objects(value: Any) -> list[Any]:
    """Return what a wrapper holds outside any attribute dictionary."""
    cls = type(value)
    if issubclass(cls, partial):
        return [value.func, value.args, value.keywords]
    if cls is types.MethodType:
        return [value.__func__, value.__self__]
    if issubclass(cls, types.BuiltinMethodType):
        return [] if issubclass(type(value.__self__), types.ModuleType) else [value.__self__]
    if issubclass(cls, staticmethod | classmethod):
        return [value.__func__]
    if issubclass(cls, property):
        return [value.fget, value.fset]
    if issubclass(cls, defaultdict):
        return [value.default_factory]
    if issubclass(cls, _VIEWS):
        return gc.get_referents(value)
    if _is_cython_function(cls):
        return [getattr(value, "__self__", None)]
    return []


def weak_target(reference: Any) -> Any:
    """Return what a weak reference or a weak proxy refers to, or None if that is gone."""
    if type(reference) not in weakref.ProxyTypes:
        return weakref.ref.__call__(reference)
    try:
        # A proxy forwards every attribute, so a method that it gives is bound to the target.
        method: Any = reference.mro if isinstance(reference, type) else reference.__reduce_ex__
        return method.__self__
    except ReferenceError:
        return None


def cache_contents(function: Any) -> tuple[dict[Any, Any], list[Any]]:
    """Return the dictionary in which a function under `functools.lru_cache` looks up calls, and the results."""
    referents = [item for item in gc.get_referents(function) if item is not vars(function)]
    table = [item for item in referents if type(item) is dict][-1]
    if all(map(_holds_dead_tensor, table)):  # The step misses the cache in each call, as DETR's does.
        return {}, []
    if function.cache_parameters()["maxsize"] is None:
        return table, list(table.values())
    # The table of a bounded cache holds the links of a list. The function itself refers to each key and result.
    keys = set(map(id, table))
    return table, [result for key, result in itertools.pairwise(referents) if id(key) in keys]


def _holds_dead_tensor(key: object) -> bool:
    """Return whether a cache's key has a tensor that nothing else refers to. No later call can have that key."""
    return type(key) is tuple and any(
        type(key[index]) is Tensor and sys.getrefcount(key[index]) == _REFERENCES_FROM_KEY for index in range(len(key))
    )


def unknown_state(value: Any, used_names: Set[str]) -> str | None:
    """If the step could use this object in a way that neither guards nor the tracer see, return what the object is.

    Calls of ordinary C methods do not count, because the tracer sees each one.
    """
    cls = type(value)
    if issubclass(cls, partial | defaultdict):
        function = wrapped_objects(value)[0]
        if isinstance(function, types.BuiltinFunctionType) and not is_pure(function):
            return f"a {cls.__name__} of {function.__name__}()"
    for base in cls.__mro__:
        if _is_opaque(base):
            if _is_cython_function(cls) and is_pure_package(value.__module__):
                return None
            for name, member in vars(base).items():
                is_used = name in used_names and not name.startswith("__")
                if name in _OPERATORS or (is_used and not isinstance(member, types.MethodDescriptorType)):
                    return f"a {cls.__name__}"
    return None


def memory_of(value: Any) -> memoryview | None:
    """Return the bytes of an object that is nothing but a buffer, such as an `array.array` or a `ctypes.c_int`."""
    cls = type(value)
    if callable(value) or not (issubclass(cls, bytearray | memoryview | np.void) or any(map(_is_opaque, cls.__mro__))):
        return None
    try:
        memory = memoryview(value)
    except (TypeError, ValueError):
        return None
    codes = "".join(memory.format.split(":")[::2])  # A structure's format has its fields' names between colons.
    holds_pointers = not set("&zZPOX").isdisjoint(codes)
    return None if holds_pointers else memory


def buffer_fingerprint(value: Any) -> object:
    try:
        with memoryview(value) as memory:
            return memory.shape, zlib.crc32(memory if memory.c_contiguous else memory.tobytes())
    except ValueError:  # It has been closed.
        return ABSENT


def array_fingerprint(array: np.ndarray[Any, Any]) -> object:
    return array.shape, array.dtype.str, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def tensor_fingerprint(tensor: Tensor) -> object:
    # After `.numpy()`, the script could never resize the tensor again.
    return array_fingerprint(np.from_dlpack(tensor.detach().contiguous().reshape(-1).view(torch.uint8)))


def table_fingerprint(table: Any) -> object:
    """Return a checksum of a pandas DataFrame, Series or Index."""
    return zlib.crc32(pickle.dumps(table))


def is_table(cls: type) -> bool:
    return package_of_class(cls) == "pandas" and hasattr(cls, "memory_usage")


def logger_state(logger: logging.Logger) -> object:
    return logger.disabled, logger.manager.disable, logger.getEffectiveLevel(), logs_only_to_console(logger)


def position_reader(value: Any, traced_code: Container[types.CodeType]) -> Callable[[], object] | None:
    """For a file, a random generator or an iterator in C, return a function that tells how far it has advanced."""
    cls = type(value)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return value.getstate
    if issubclass(cls, NUMPY_GENERATORS):
        return partial(pickle.dumps, value)
    if _is_native_iterator(value):
        return partial(_position, value, traced_code)
    return None


def _is_cython_function(cls: type) -> bool:
    return cls.__name__ in ("cython_function_or_method", "fused_cython_function")


def _is_native_iterator(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, Iterator) and isinstance(cls.__next__, types.WrapperDescriptorType)


def _position(value: Any, traced_code: Container[types.CodeType]) -> object:
    """Return a value that changes as an iterator advances. If that cannot be told, it is new every time."""
    if type(value) is tuple:
        return [_position(item, traced_code) for item in value]
    if type(value) in weakref.ProxyTypes or not _is_native_iterator(value):
        return value
    if isinstance(value, types.GeneratorType):
        return object() if value.gi_code in traced_code else None
    if type(value) is _CALLABLE_ITERATOR:
        return object()
    if isinstance(value, itertools.count):
        return repr(value)
    try:
        if isinstance(value, io.IOBase):
            return None if value.closed or is_console(value) else value.tell()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return _position(value.__reduce__()[1:], traced_code)
    except (TypeError, OSError):
        return object()


def _is_opaque(cls: type) -> bool:
    """Return whether a class is written in C, and is none of those whose state is understood."""
    if cls in _UNDERSTOOD or cls.__name__ == "pybind11_object":
        return False
    package = package_of_class(cls)
    if package in _UNDERSTOOD_PACKAGES and not (package == "builtins" and is_heap_type(cls)):
        return False
    if not is_heap_type(cls) or type(cls).__name__ == "pybind11_type":
        return True
    descriptors = types.WrapperDescriptorType | types.MethodDescriptorType
    return any(isinstance(member, descriptors) and member.__objclass__ is cls for member in vars(cls).values())


def is_script_that_lists_values(value: Any) -> bool:
    """Return whether this is TorchScript that calls `.tolist()`, which reads memory without any operator."""
    if not issubclass(type(value), torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return False
    graph = getattr(value, "inlined_graph", None)  # A container has no forward(), and so no graph.
    return graph is not None and bool(graph.findAllNodes("prim::tolist"))
