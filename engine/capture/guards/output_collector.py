"""Narrows the guards on the collector behind transformers' `output_hidden_states` and its like.

A model puts a new dictionary of lists into a context variable for each call. Every layer that could contribute has a
forward hook, which returns at once unless its own key is in that dictionary. Such an idle hook depends on the absence
of its key, and not on the lists that other layers fill.
"""

from collections.abc import Collection, Iterable
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from .guard_set import Unguarded, cell_value

_GLOBAL = "_active_collector"
ACTIVE_COLLECTOR = Unguarded(
    _GLOBAL,
    "in which transformers collects its outputs",
    advice="If the script does not need those, turn off output_hidden_states, output_attentions and the like",
)

_FILE = str(Path("transformers", "utils", "output_capturing.py"))
_HOOK = "output_capturing_hook"
_MODEL_WRAPPER = "wrapper"  # It sets a collector of its own, and never reads the one around it.


def is_collector(variable: ContextVar[Any]) -> bool:
    return variable.name == "output_collector"


def hook_keys(traced: Iterable[CodeType], reached: Iterable[object]) -> frozenset[str] | None:
    """Return the keys of the `reached` hooks that ran, or None if other traced code may have read the collector."""
    users = {code for code in traced if _GLOBAL in code.co_names}
    if not users or not all(code.co_filename.endswith(_FILE) for code in users):
        return None
    readers = {code for code in users if code.co_name != _MODEL_WRAPPER}
    if not all(code.co_name == _HOOK and "key" in code.co_freevars for code in readers):
        return None
    hooks = [value for value in reached if type(value) is FunctionType and value.__code__ in readers]
    return frozenset(map(_key_of, hooks)) if hooks or not readers else None


def collects_any(variable: ContextVar[Any], keys: Collection[str]) -> bool:
    collected = variable.get(None)
    return collected is not None and any(key in collected for key in keys)


def _key_of(hook: FunctionType) -> Any:
    assert hook.__closure__
    return cell_value(hook.__closure__[hook.__code__.co_freevars.index("key")])
