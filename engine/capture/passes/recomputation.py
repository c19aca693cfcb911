"""Serves a backward pass that was not foreseen, by running the forward pass again as activation checkpointing does.

That is needed for a second pass after `retain_graph`, for `create_graph`, and for gradients of other outputs than those
recorded. The forward pass can be repeated, because it has no graph break.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ...device.torch_private import outside_batched_backward
from ...runtime.snapshot import Snapshot
from ...runtime.step import default_generators
from ...tape.tape import Tensors
from ..arguments import Arguments
from ..recorder import uncompiled
from ..specialization import Specialization
from .autocast_region import casting_anew
from .autograd_graph import Gradients, InnerGraph, needed_sources
from .forward import WatchedForward, empty_with_strides
from .forward_modes import ForwardModes
from .script_edits import ScriptTensors

LOST_WEIGHTS = (
    "Lanework cannot compute these gradients: they need a weight as it was in the replayed forward pass, and the "
    "script has since changed it in place. Call backward() before changing the weight, or run without Lanework."
)


@dataclass(frozen=True)
class RepeatableForward:
    """What it takes to run one forward pass again."""

    specialization: Specialization
    example: Arguments  # Those of any call with this signature.
    values: Sequence[Tensor]  # The call's tensor arguments, as they were then.
    script: ScriptTensors
    state_before: Snapshot  # The generators, and the tensors that the pass changes and depends on.
    written: Sequence[Tensor]  # All persistent tensors that it changes.
    modes: ForwardModes
    # Whether the pass would by now. That shows weights changed without a new version, as by a fused optimizer.
    gives_other_results: Callable[[], bool] = lambda: False

    def keeping_state(self) -> Snapshot:
        """Return a context that undoes what either pass does to the module's state and to the generators."""
        generators = (*default_generators(self.specialization.device), *self.state_before.generator_states)
        return Snapshot(self.written, generators, device=None)

    def repeat(self, *, cut: bool = False) -> "RepeatedForward":
        """Run the forward pass again. The state ends as it was. For `cut`, see `cut_at_outputs`."""
        specialization = self.specialization
        with ExitStack() as stack:
            stack.enter_context(outside_batched_backward())
            stack.enter_context(self.keeping_state())
            is_stale = bool(self.script.edits() & self.script.state.read_only) or self.gives_other_results()
            stack.enter_context(self.script.state.as_before_forward(self.script.state_versions))
            stack.enter_context(specialization.entries_as_recorded())
            self.state_before.restore()
            passed = self.example.with_tensors(self._copies())
            with torch.enable_grad(), self.modes.restored(), casting_anew(specialization.shared_casts), uncompiled():
                watched = WatchedForward(specialization, passed, passed)
                outcome = watched.finish(specialization.step.function(*passed.args, **passed.kwargs), None)
        graph = outcome.graph.cut_at_outputs() if cut else outcome.graph
        return RepeatedForward(self, graph, passed.tensors, outcome.made, is_stale)

    def _copies(self) -> list[Tensor]:
        """Return the arguments as they were. For a double backward, they lead back to the caller's tensors."""
        script = self.script
        is_connected = torch.is_grad_enabled()
        copies = []
        with torch.enable_grad():
            for value, original, needs_gradient in zip(
                self.values, script.arguments, script.need_gradients, strict=True
            ):
                copy = empty_with_strides(value)
                if needs_gradient:
                    copy.copy_(original if is_connected else value.detach().requires_grad_())
                copy.data.copy_(value.detach())
                copies.append(copy)
        return copies


@dataclass(frozen=True)
class RepeatedForward:
    """A real autograd graph of a call."""

    origin: RepeatableForward
    graph: InnerGraph
    inputs: Sequence[Tensor]
    made: Tensors
    is_stale: bool  # Whether it was computed from other weights than the call was.

    def run_backward(
        self, output_gradients: Gradients, edges: Sequence[int], *, retain_graph: bool = False
    ) -> Gradients:
        """Return the gradient along each of the graph's own edges. Autograd raises wherever it would have eagerly."""
        needed = needed_sources(edges)
        with (
            outside_batched_backward(),
            self.origin.script.edits_applied_to(self.inputs, self.made),
        ):
            return self.graph.differentiate(output_gradients, retain_graph=retain_graph, needed=needed)

    def differentiate(
        self, output_gradients: Gradients, edges: Sequence[int], *, retain_graph: bool = False
    ) -> Gradients:
        """Return the gradient along each of these edges."""
        gradients = self.run_backward(output_gradients, edges, retain_graph=retain_graph)
        if self.is_stale:
            raise RuntimeError(LOST_WEIGHTS)
        by_source: dict[int, list[Tensor]] = {source: [] for source in (*edges, *self.graph.edges)}
        for source, gradient in zip(self.graph.edges, gradients, strict=True):
            if gradient is not None:
                by_source[source].append(gradient)
        for source, edge_count in Counter(edges).items():  # Without autocast's cache, a weight has a cast for each use.
            if len(uses := by_source[source]) > edge_count:
                uses[edge_count - 1 :] = [reduce(torch.add, uses[edge_count - 1 :])]
        return [by_source[source].pop(0) if by_source[source] else None for source in edges]
