"""Compiles captured calls into cache entries, reusing what it can of the entries that exist."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..capture.capturer import CapturedCall
from ..capture.likeness import calls_are_alike
from ..schedules.recipe import Options
from ..spec.schedules import FUSED, ScheduleSpec
from .cache_entry import CacheEntry
from .checked_compile import compile_and_check, replaces_kernels
from .reuse import compile_like
from .shared_gradients import GradientMemory

# A search times one shape. Its last few percent need not carry over to others, so it is kept short if there are many.
_VARYING_SHAPES_BUDGET_S = 1.5


class EntryBuilder:
    def __init__(
        self, spec: ScheduleSpec, options_for: Callable[[torch.device], Options], entry_class: type[CacheEntry]
    ) -> None:
        self._entry_class = entry_class
        self.spec = spec
        self.gradient_memory = GradientMemory()
        self._options_for = options_for

    def build(
        self, captured: CapturedCall, entries: Sequence[CacheEntry] = (), *, shapes_vary: bool = False
    ) -> CacheEntry:
        """Return an entry that has not been started. Raises RunError if its numerical check fails.

        The same step on other shapes, or on other random branches, gets the schedule that was chosen for the first. It
        is not fused, because Inductor would take as long again: `fusion_cost_s` tells the cache when that is worth it.
        """
        call, program = captured.call, captured.program
        spec, options = self.spec, self._options_for(program.device)
        if shapes_vary and not (options.budget_s or replaces_kernels(spec, options)):
            options = replace(options, budget_s=_VARYING_SHAPES_BUDGET_S)
        shapes = tuple(tensor.shape for tensor in program.inputs)
        unfused_first = sorted(entries, key=lambda entry: entry.compiled.main.is_fused)
        alike = next((entry for entry in unfused_first if calls_are_alike(entry.captured.call, call)), None)
        related = (
            entry
            for entry in entries
            if (entry.shapes, entry.drawn_path) != (shapes, call.reads.drawn_path)
            and entry.captured.call.steppers == call.steppers
        )
        compiled = compile_like(alike.compiled, program) if alike else None
        fusion_cost_s = None
        if model := alike or next(related, None):
            is_fused = FUSED in model.compiled.schedule
            fusion_cost_s = model.compiled.compile_s if is_fused else model.fusion_cost_s
            search = model.compiled.main.search
            spec = model.compiled.schedule.without(FUSED)
            lanes = search.lanes if search else model.compiled.main.plan.lanes
            options = replace(options, fuse=False, asked_lanes=lanes)
        entry = self._entry_class(
            captured,
            compiled or compile_and_check(program, spec, options),
            keep_gradients=options.keep_gradients,
            gradient_memory=self.gradient_memory,
        )
        entry.fusion_cost_s = fusion_cost_s
        return entry
