"""Finds what a script does to Python's state in the code that `accelerate` would have to wrap, using its guards.

    fetch, log │ forward, loss, backward │ clip, update, count, log
               └─────── a window ────────┘

Code outside a window can stay outside the wrapped function, so what it changes is no graph break. The first step traces
the code of each window, and builds its guards. The second checks them as the window opens, and again as it closes.
"""

import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType

import torch
from torch import Tensor, nn

from ...capture.guards.builder import build_guards
from ...capture.guards.code_tracer import CodeTracer
from ...capture.guards.guard_set import Guard, Guards
from ...capture.guards.python_state import changed_state_break, holds_new_tensors, unguarded_break
from ...capture.recorder import uncompiled
from ...capture.source_lines import Owner, line_that_mentions, owner_of
from ...device.torch_private import tree_flatten
from ...errors import GraphBreak, SourceLine
from ...tape.tape import Tape
from ..script.hooks import ScriptHooks, StepPart
from .network_calls import CallStack, user_call_stack, watching_networks
from .survey import StepSurvey

_MAX_CHANGES_LISTED = 6  # For one window. An object with much state, such as a metric, would fill a page.


@dataclass(frozen=True, eq=False)
class StoredValue:
    """A place where the step stores new tensors. That is a graph break only if the next step reads them."""

    guard: Guard
    lines: tuple[SourceLine, ...]

    def storages(self) -> list[torch.UntypedStorage]:
        tensors = (leaf for leaf in tree_flatten(self.guard.read())[0] if isinstance(leaf, Tensor))
        return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


@dataclass
class PythonState:
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    stored: list[StoredValue] = field(default_factory=list)


def carried_over(held: Mapping[StoredValue, list[torch.UntypedStorage]], tape: Tape) -> Iterator[GraphBreak]:
    """Yield a graph break for each stored value that the tape read. `held` has their storages from before the step."""
    addresses = {storage.data_ptr() for storage in tape.persistent.values()}
    for value, storages in held.items():
        if any(storage.data_ptr() in addresses for storage in storages):
            advice = "Keep it in a registered buffer, updated in place, or pass it in and return it"
            yield GraphBreak(f"it reads '{value.guard.label}', and then replaces it. {advice}", lines=value.lines)


def review_python_state(hooks: ScriptHooks, survey: StepSurvey) -> Generator[None, bool, PythonState]:
    """Watch the two steps that the script takes at the `yield`s."""
    model = survey.model
    trained_at = {call.stack for call in survey.calls if call.got_gradient} or {call.stack for call in survey.calls}
    traced: dict[CallStack, tuple[CodeTracer, Guards]] = {}
    state = PythonState()

    def guards_for(tracer: CodeTracer) -> Guards:
        roots = {type(model).__name__: model, **_callables_of_callers()}
        return build_guards(tracer, roots, hooks.device, stored_tensors=())

    @contextmanager
    def trace(stack: CallStack) -> Iterator[None]:
        tracer = CodeTracer()
        with tracer.watching():
            yield
        traced[stack] = tracer, guards_for(tracer)

    @contextmanager
    def review(stack: CallStack) -> Iterator[None]:
        if stack not in traced:
            yield
            return
        tracer, guards = traced[stack]
        if changed_between_steps := list(guards.changed()):
            guards = guards_for(tracer)
        with guards.watching_iterators() as advanced_iterators, tracer.watching():
            yield
        codes = tracer.scopes
        changed = {guard.label: guard for guard in (*guards.changed(), *advanced_iterators)}
        found = []
        for guard in changed.values():
            if guard.holder is not None and holds_new_tensors(guard, hooks.device):
                state.stored.append(StoredValue(guard, line_that_mentions(guard.name, codes)))
            else:
                found.append(changed_state_break(guard, codes))
        found += [_changing_input(guard, tracer) for guard in changed_between_steps if guard.label not in changed]
        found += [unguarded_break(unguarded, codes) for unguarded in guards.unguarded]
        state.graph_breaks += [*_first_of_each_line(found), *tracer.outside_calls]

    for open_window in (trace, review):
        with _in_each_window(hooks, trained_at, open_window):
            yield
    return state


@contextmanager
def _in_each_window(
    hooks: ScriptHooks, starts: Set[CallStack], context_for: Callable[[CallStack], AbstractContextManager[None]]
) -> Iterator[None]:
    """Enter a context for the block's windows. A module's call from one of `starts` opens one, the first time."""
    remaining = set(starts)
    is_open = False

    def open_window(window: ExitStack) -> None:
        nonlocal is_open
        if not is_open and torch.is_grad_enabled() and (stack := user_call_stack()) in remaining:
            is_open = True
            remaining.remove(stack)
            window.enter_context(context_for(stack))

    @contextmanager
    def around(window: ExitStack, part: StepPart) -> Iterator[None]:
        nonlocal is_open
        if part == "backward":
            yield
        if part != "closure":
            window.close()
            is_open = False
        if part != "backward":
            yield

    with (
        ExitStack() as window,
        uncompiled(),
        watching_networks(hooks, partial(open_window, window)),
        hooks.around_parts(partial(around, window)),
    ):
        yield


def _first_of_each_line(graph_breaks: Iterable[GraphBreak]) -> list[GraphBreak]:
    by_line: dict[object, GraphBreak] = {}
    for graph_break in graph_breaks:
        by_line.setdefault(graph_break.lines, graph_break)
    return list(by_line.values())[:_MAX_CHANGES_LISTED]


def _changing_input(guard: Guard, tracer: CodeTracer) -> GraphBreak:
    cause = f"it reads '{guard.label}', which changes between steps, and each value would need a replay of its own"
    return GraphBreak(f"{cause}. Pass it in as a tensor", lines=line_that_mentions(guard.name, tracer.scopes))


def _callables_of_callers() -> dict[str, object]:
    """Return the functions and modules that the user's running code names, such as a loss that is a closure."""
    found: dict[str, object] = {}
    for frame, _ in traceback.walk_stack(None):
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            found |= {
                name: value for name, value in frame.f_locals.items() if isinstance(value, FunctionType | nn.Module)
            }
    return found
