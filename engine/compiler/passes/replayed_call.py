"""One replayed forward pass, which decides how its backward pass is served: by the replay, or by a real graph."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ...capture.passes.autograd_graph import Gradients
from ...capture.passes.hook_order import LateHooks
from ...capture.passes.linked_outputs import INNER_GRADIENT
from ...capture.passes.recomputation import LOST_WEIGHTS, RepeatableForward, RepeatedForward
from ...capture.passes.recorded_passes import (
    BATCHED_BACKWARD,
    CHANGED_STATE,
    DOUBLE_BACKWARD,
    EDITED_WEIGHTS,
    FREED_GRAPH,
    OTHER_BACKWARD,
    REPEATED_BACKWARD,
    REPLACED_DATA,
    RecordedPasses,
    are_batched,
)
from ...capture.passes.script_edits import Edits, ScriptTensors
from ...device.torch_private import backward_has_inputs, backward_keeps_graph
from ...errors import GraphBreak
from ...runtime.cuda_graph import GraphPool
from ...runtime.passes import load_gradient
from ...tape.tape import Tensors


class ActivationMemory(GraphPool):
    """Memory for the activations of one call at a time, whatever its cache entry."""

    def __init__(self) -> None:
        super().__init__()
        self.user: Callable[[], ReplayedCall | None] = _nobody  # A weak reference.


@dataclass
class BackwardFacts:
    """What is known of the backward passes of one cache entry."""

    harmless_edits: Edits  # Autograd has been seen to raise no error for these.
    recomputes_from: Edits  # Weights that a fused backward pass reads, where eager's reads a saved activation.
    has_kept_graph: bool  # Whether one has had `retain_graph`. If another followed, the entry is no longer used.


class ReplayablePasses(Protocol):
    call: RecordedPasses
    backward_facts: BackwardFacts

    def backward(self, output_gradients: Gradients) -> Gradients: ...

    def repeatable(self, script: ScriptTensors, results: Tensors) -> RepeatableForward: ...


class ReplayedCall:
    """It keeps its memory until its backward pass has run, or its graph is dropped."""

    def __init__(
        self,
        started: ReplayablePasses,
        memory: ActivationMemory,
        on_irregular: Callable[[GraphBreak], None],
        around_backward: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.started: ReplayablePasses | None = started
        # The forward pass sets these four.
        self.late_hooks: LateHooks | None = None
        self.results: Tensors = {}  # In the replay's own memory.
        self.script: ScriptTensors | None = None
        self.reloads: Sequence[tuple[Tensor, Tensor]] = ()  # A static buffer, and the script's tensor that it copies.
        self._memory = memory
        self._on_irregular = on_irregular
        self._around_backward = around_backward
        self._has_activations = True
        self._kept_graph: RepeatedForward | None = None
        memory.user = weakref.ref(self)

    def backward(self, output_gradients: Gradients) -> Gradients:
        started, script = self.started, self.script
        if started is None or script is None:
            raise RuntimeError(FREED_GRAPH)
        keeps_graph = backward_keeps_graph()
        has_more_passes = keeps_graph or (
            started.call.has_separate_outputs and any(item is None for item in output_gradients)
        )
        if graph_break := self._why_not_replayable(started.call, script, output_gradients):
            self._on_irregular(graph_break)
            gradients = self._differentiate(started, script, output_gradients, keeps_graph=keeps_graph)
        elif keeps_graph and not started.backward_facts.has_kept_graph:
            # The script may go on to change the weights, and only a real graph could then serve a further pass.
            started.backward_facts.has_kept_graph = True
            gradients = self._differentiate(started, script, output_gradients, keeps_graph=True)
        else:
            if edits := script.edits():
                self._review(edits, started, script, output_gradients)
            self._has_activations = False
            if has_more_passes:  # The backward pass may reuse their memory.
                self.results = {key: result.clone() for key, result in self.results.items()}
            with self._around_backward():
                for static, value in self.reloads:
                    load_gradient(static, value)
                gradients = started.backward(output_gradients)
        if self.late_hooks:
            self.late_hooks.put_in_order(started.call.hook_order, started.call.arrival_order)
        if not has_more_passes:
            self.release()
        return gradients

    def backward_to_outputs(self, output_gradients: Gradients, edges: Sequence[int] | None) -> Gradients:
        started, script = self.started, self.script
        if started is None or script is None:
            raise RuntimeError(FREED_GRAPH)
        self._on_irregular(INNER_GRADIENT)
        return (
            started.repeatable(script, self.results)
            .repeat(cut=True)
            .differentiate(output_gradients, edges or started.call.edges)
        )

    def release(self) -> None:
        self.started = self.script = self.late_hooks = self._kept_graph = None
        self.results, self.reloads = {}, ()
        self._memory.user = _nobody

    def _differentiate(
        self, started: ReplayablePasses, script: ScriptTensors, output_gradients: Gradients, *, keeps_graph: bool
    ) -> Gradients:
        """Serve the backward pass from a real graph. That of a double backward must lead to the script's arguments."""
        if torch.is_grad_enabled():
            return started.repeatable(script, self.results).repeat().differentiate(output_gradients, started.call.edges)
        graph = self._kept_graph or started.repeatable(script, self.results).repeat()
        self._kept_graph = graph if keeps_graph else None
        self._has_activations = self._has_activations and not keeps_graph
        return graph.differentiate(output_gradients, started.call.edges, retain_graph=keeps_graph)

    def _review(
        self, edits: Edits, started: ReplayablePasses, script: ScriptTensors, output_gradients: Gradients
    ) -> None:
        """Raise autograd's error if it would have for these edits. The first time, only a real graph can tell."""
        facts = started.backward_facts
        if edits <= facts.harmless_edits:
            return
        repeatable = replace(started.repeatable(script, self.results), gives_other_results=lambda: False)
        with repeatable.keeping_state():
            repeatable.repeat().run_backward(output_gradients, started.call.edges)
        if edits & script.state.read_only:
            self._on_irregular(EDITED_WEIGHTS)
            if edits & facts.recomputes_from:
                raise RuntimeError(LOST_WEIGHTS)
        elif not backward_has_inputs():
            facts.harmless_edits |= edits

    def _why_not_replayable(
        self, call: RecordedPasses, script: ScriptTensors, output_gradients: Gradients
    ) -> GraphBreak | None:
        if torch.is_grad_enabled():
            return DOUBLE_BACKWARD
        if not self._has_activations:
            return REPEATED_BACKWARD
        if are_batched(output_gradients):
            return BATCHED_BACKWARD
        if not call.backward_signature.covers(output_gradients, exact=call.specialization.step.exact_updates):
            return OTHER_BACKWARD
        if script.have_moved():
            return REPLACED_DATA
        if call.backward_runs_python and not call.specialization.guards.hold():
            return CHANGED_STATE
        return None


def _nobody() -> None:
    return None
