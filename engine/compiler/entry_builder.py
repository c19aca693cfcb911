"""Compiles captured calls into cache entries, reusing what it can of the entries that exist."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch

from ..capture.capturer import CapturedCall
from ..capture.likeness import calls_are_alike
from ..capture.program import Program
from ..checks.suspects import FailedLocalCheck
from ..errors import RunError
from ..schedules.recipe import Options
from ..spec.schedules import FUSED, OWN_KERNELS, ScheduleSpec
from .cache_entry import CacheEntry
from .compiled_program import CompiledProgram
from .compiler import Compiler
from .reuse import compile_like
from .shared_gradients import GradientMemory

# A search times one shape. Its last few percent need not carry over to others, so it is kept short if there are many.
_VARYING_SHAPES_BUDGET_S = 1.5
_MAX_UNFUSED_SHARE = 0.5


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
        if shapes_vary and not (options.budget_s or _replaces_kernels(spec, options)):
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
            compiled or _compile_and_check(captured, spec, options),
            keep_gradients=options.keep_gradients,
            gradient_memory=self.gradient_memory,
        )
        entry.fusion_cost_s = fusion_cost_s
        return entry


def _replaces_kernels(spec: ScheduleSpec, options: Options) -> bool:
    return options.fuse or FUSED in spec or OWN_KERNELS in spec


def _are_few(layers: Collection[str], program: Program) -> bool:
    """Return whether there are such layers, and enough is left without them to be worth compiling again."""
    operations = [operation for operation in program.tape.operations if operation.origin.phase != "update"]
    count = sum(operation.origin.layer in layers for operation in operations)
    return 0 < count <= _MAX_UNFUSED_SHARE * len(operations)


def _compile_and_check(captured: CapturedCall, spec: ScheduleSpec, options: Options) -> CompiledProgram:
    """Compile and check a program without the other ranks, which may be doing anything else meanwhile.

    If Lanework's or Inductor's kernels fail the check, PyTorch's take their place: first in the suspect layers, and if
    that does not help, everywhere.
    """
    program = captured.program
    with program.alone(), program.sharing_snapshots():
        compiled = Compiler.for_program(program).compile(spec, options)
        with compiled.start() as executor:
            check = compiled.check(executor)
    if check.passed:
        return compiled
    del compiled, executor  # They hold memory that the next attempt needs.
    if not _replaces_kernels(spec, options):
        raise RunError(f"The numerical check of {spec} failed. {check.message}")
    if isinstance(check, FailedLocalCheck) and not options.unfused_layers and _are_few(check.suspect_layers, program):
        compiled = _compile_and_check(captured, spec, replace(options, unfused_layers=check.suspect_layers))
        remark = f"Some layers run unfused, because their fused kernels failed the check. {check.message}"
        return replace(compiled, failed_kernels_remark=remark)
    compiled = _compile_and_check(captured, spec.without(FUSED).without(OWN_KERNELS), replace(options, fuse=False))
    note = f"the fused kernels failed their check. {check.message.rstrip('.')}"
    return replace(compiled, segments=[part and replace(part, fusion_note=note) for part in compiled.segments])
