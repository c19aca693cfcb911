"""The Python values that a user's step can read. A replay holds only while they stay as they were recorded."""

import dis
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_DEPTH = 3  # The step's own variables, and two further hops through functions, objects and dictionaries.
_MOST_ENTRIES = 200  # A larger dictionary is data, and only its length is watched.
# These do their own work on every call, outside the replay.
_NOT_FOLLOWED = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, nn.Module, Tensor, ModuleType, type)


class PythonState:
    def __init__(self, step: Callable[..., Any], modules: Mapping[str, nn.Module], trained: Sequence[Tensor]) -> None:
        self._places: dict[str, Callable[[], Any]] = {}
        self._seen: set[int] = set()
        self._follow("the step", step, _DEPTH)
        for path, module in modules.items():
            for key in [key for key, value in vars(module).items() if isinstance(value, (*PLAIN, list))]:
                self._places[f"'{path}.{key}'"] = partial(vars(module).get, key)
            for kind in ("_parameters", "_buffers", "_modules"):
                for key in vars(module)[kind]:
                    self._places[f"'{path}.{key}'"] = partial(vars(module)[kind].get, key)
        for number in range(len(trained)):  # Some may be in no module.
            self._places[f"the optimizer's parameter {number}"] = partial(trained.__getitem__, number)

    def read(self) -> list[object]:
        return [_essence(read()) for read in self._places.values()]

    def first_change(self, before: list[object], after: list[object]) -> str | None:
        changed = (name for name, old, new in zip(self._places, before, after, strict=True) if old != new)
        return None if before == after else next(changed, None)

    def _follow(self, name: str, value: Any, depth: int) -> None:
        if not depth or id(value) in self._seen or isinstance(value, (*PLAIN, *_NOT_FOLLOWED)):
            return
        self._seen.add(id(value))
        if isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._follow(name, part, depth)
        elif inspect.ismethod(value):
            self._follow(name, value.__func__, depth)
            self._follow("self", value.__self__, depth)
        elif isinstance(value, FunctionType):
            self._follow_function(value, depth)
        elif (entries := value if isinstance(value, dict) else getattr(value, "__dict__", None)) is not None:
            for key in list(entries) if len(entries) <= _MOST_ENTRIES else ():
                self._watch(
                    f"{name}[{key!r}]" if entries is value else f"{name}.{key}", partial(entries.get, key), depth
                )

    def _follow_function(self, function: FunctionType, depth: int) -> None:
        if "site-packages" in function.__code__.co_filename:  # A library's decorator, perhaps.
            self._follow("", getattr(function, "__wrapped__", None), depth)
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(name, partial(_contents, cell), depth)
        for name in _global_names(function.__code__):
            self._watch(name, partial(function.__globals__.get, name), depth)

    def _watch(self, name: str, read: Callable[[], Any], depth: int) -> None:
        label = f"'{name}'"
        while label in self._places:
            label += " "
        self._places[label] = read
        self._follow(name, read(), depth - 1)


def _essence(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.requires_grad
    if isinstance(value, PLAIN):
        return value if value == value else "NaN"
    if isinstance(value, list | tuple) and len(value) <= 8:
        return [_essence(item) for item in value]
    return len(value) if isinstance(value, list | tuple | dict | set | deque) else id(value)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has no value yet.
        return None


def _global_names(code: CodeType) -> Iterator[str]:
    yield from {one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
