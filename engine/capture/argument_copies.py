"""Calls a step on static copies of its arguments, and hands what it did to them back to the caller."""

import builtins
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..device.patches import intercept, intercepted_caller
from ..device.torch_private import tensor_version
from ..errors import GraphBreak
from ..tape.tape import Tensors
from .arguments import Arguments
from .side_effects import SideEffects, SideEffectTracker
from .source_lines import Owner, call_step, current_source_lines, owner_of
from .specialization import Specialization
from .templates import plain_tensor

_REAL_ID = id
# Functions that would tell a copy from the caller's tensor, and their owners.
_QUERIES = {"id": builtins, "data_ptr": Tensor, "storage_offset": Tensor, "is_pinned": Tensor, "is_contiguous": Tensor}


class ArgumentCopies:
    """One call. It knows how far the call has come, so that the step is taken exactly once whatever else fails."""

    def __init__(self, specialization: Specialization, original: Arguments) -> None:
        self.specialization = specialization
        self.original = original
        self.has_raised = False  # Whether the step itself did.
        self.graph_breaks: list[GraphBreak] = []
        self._has_run = False
        self._is_handed_back = False
        self._result: Any = None

    def make(self) -> tuple[Arguments, SideEffectTracker]:
        """Load the static inputs, and return the arguments that the step will get."""
        self.use(self.specialization.on_static_inputs(self.original))
        state = (tensor for tensor, _ in self.specialization.guards.tensors)
        self._tracker = SideEffectTracker(self._passed, self.original, state)
        self._versions = list(map(tensor_version, self.specialization.inputs))
        return self._passed, self._tracker

    def use(self, passed: Arguments) -> None:
        """Have `call_step` pass these copies."""
        self._passed = passed
        self._originals = dict(zip(map(id, passed.tensors), self.original.tensors, strict=True))

    def call_step(self) -> Any:
        function, passed = self.specialization.step.function, self._passed
        with ExitStack() as stack:
            for name in _QUERIES.keys() & self.specialization.tracer.names(Owner.USER):
                stack.enter_context(intercept(_QUERIES[name], name, partial(self._on_query, name)))
            self._has_run = self.has_raised = True
            self._result = call_step(lambda: function(*passed.args, **passed.kwargs))
            self.has_raised = False
        return self._result

    def hand_back(self, side_effects: SideEffects, made: Tensors) -> Any:
        """Apply the call's side effects to the caller's arguments, and return its result."""
        inputs = zip(self.original.tensors, self.specialization.inputs, self._versions, strict=True)
        with torch.no_grad():
            for tensor, static, version in inputs:
                if tensor_version(static) != version:  # This shows a change even if the tape missed it.
                    plain_tensor(tensor).copy_(static)
        self._result = side_effects.apply(self.original, made.__getitem__)
        self._is_handed_back = True
        return self._result

    def hand_back_unrecorded(self) -> Any:
        """Finish a call that gave no recording, and return its result."""
        if not self._has_run:
            return self.specialization.step.function(*self.original.args, **self.original.kwargs)
        if self._is_handed_back:
            return self._result
        return self.hand_back(*self._tracker.finish(self._result))

    def _on_query(self, name: str, query: Callable[..., Any], value: Any, /, **kwargs: Any) -> Any:
        """Answer the user's code for its own tensor, so that this call is right even if it cannot be replayed."""
        original = self._originals.get(_REAL_ID(value))
        if original is None or owner_of(intercepted_caller().f_code.co_filename) is not Owner.USER:
            return query(value, **kwargs)
        if name != "is_contiguous":  # The input signature decides that one.
            cause = f"it takes the {name}() of an argument, which can change in every call. Pass that as a tensor"
            self.graph_breaks.append(GraphBreak(cause, lines=current_source_lines()))
        return query(original, **kwargs)
