"""PyTorch's global settings and modes, which decide what a step does although its own Python never reads them."""

from types import FunctionType, MethodType
from typing import Any

import torch

from ...device.torch_private import backend_settings, dispatch_modes, function_modes, global_hooks, saved_tensor_hooks
from ..source_lines import Owner, owner_of_module
from .guard_set import PLAIN, cell_value


def global_modes() -> tuple[object, ...]:
    return (
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")],
        torch.is_autocast_cache_enabled(),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        (torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
        backend_settings(),
        [tuple(hooks) for hooks in global_hooks()],
        [_describe(handler) for handler in active_handlers()],
    )


def active_handlers() -> list[Any]:
    """Return the saved-tensor hooks, function modes and dispatch modes that surround the call."""
    return [*saved_tensor_hooks(), *_not_lanework(function_modes()), *_not_lanework(dispatch_modes())]


def is_under_dispatch_mode() -> bool:
    """Return whether the user has a TorchDispatchMode active, such as a FLOP counter. It must see every operator."""
    return bool(_not_lanework(dispatch_modes()))


def _not_lanework(modes: list[Any]) -> list[Any]:
    return [mode for mode in modes if owner_of_module(type(mode).__module__) is not Owner.LANEWORK]


def _describe(handler: Any) -> object:
    """Describe a handler by its code and its settings, since a `with` block around each call makes a new one."""
    if isinstance(handler, MethodType):
        return handler.__func__, _describe(handler.__self__)
    if isinstance(handler, FunctionType):
        kind: object = handler.__code__
        settings = [*map(cell_value, handler.__closure__ or ()), *(handler.__defaults__ or ())]
    else:
        kind = type(handler)
        settings = list(vars(handler).values()) if hasattr(handler, "__dict__") else [handler]
    # With the id first, a comparison never reaches the object's own `==`. Holding the object reserves its id.
    return kind, [value if isinstance(value, PLAIN) else (id(value), value) for value in settings]
