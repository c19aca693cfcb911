"""Serves a backward pass that was not foreseen, by running the forward pass again as activation checkpointing does.

That is needed for a second pass after `retain_graph`, for `create_graph`, and for gradients of other outputs than those
recorded. The forward pass can be repeated, because it has no graph break.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from ...device.torch_private import outside_batched_backward
from ...runtime.snapshot import Snapshot
from ..arguments import Arguments
from ..recorder import uncompiled
from ..specialization import Specialization
from .autocast_region import casting_anew
from .autograd_graph import Gradients
from .forward import WatchedForward, empty_with_strides


@dataclass(frozen=True)
class RepeatableForward:
    """What it takes to run one forward pass again."""

    specialization: Specialization
    example: Arguments  # Those of any call with this signature.
    values: Sequence[Tensor]  # The call's tensor arguments, as they were then.
    originals: Sequence[Tensor | None]  # Those of the caller's own that need a gradient.
    state_before: Snapshot  # The generators, and the tensors that the pass changes and depends on.
    written: Sequence[Tensor]  # All persistent tensors that it changes.
    autocast_dtype: torch.dtype | None

    def differentiate(self, output_gradients: Gradients, edges: Sequence[int], *, cut: bool = False) -> Gradients:
        """Return the gradient along each of these edges. The state ends as it was. For `cut`, see `cut_at_outputs`."""
        specialization = self.specialization
        with ExitStack() as stack:
            stack.enter_context(outside_batched_backward())
            generators = self.state_before.generator_states
            stack.enter_context(Snapshot(self.written, generators, device=None))
            stack.enter_context(specialization.entries_as_recorded())
            self.state_before.restore()
            passed = self.example.with_tensors(self._copies())
            autocast = torch.autocast(
                specialization.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None
            )
            with torch.enable_grad(), autocast, casting_anew(specialization.shared_casts), uncompiled():
                watched = WatchedForward(specialization, passed, passed)
                graph = watched.finish(specialization.step.function(*passed.args, **passed.kwargs), None).graph
            if cut:
                graph = graph.cut_at_outputs()
            gradients = graph.differentiate(output_gradients, retain_graph=False)
        by_source: dict[int, list[Tensor]] = {source: [] for source in (*edges, *graph.edges)}
        for source, gradient in zip(graph.edges, gradients, strict=True):
            if gradient is not None:
                by_source[source].append(gradient)
        return [by_source[source].pop(0) if by_source[source] else None for source in edges]

    def _copies(self) -> list[Tensor]:
        """Return the arguments as they were. For a double backward, they lead back to the caller's tensors."""
        is_connected = torch.is_grad_enabled()
        copies = []
        with torch.enable_grad():
            for value, original in zip(self.values, self.originals, strict=True):
                copy = empty_with_strides(value)
                if original is not None:
                    copy.copy_(original if is_connected else value.detach().requires_grad_())
                copy.data.copy_(value.detach())
                copies.append(copy)
        return copies
