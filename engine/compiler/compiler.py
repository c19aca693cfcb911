"""Compiles a Program under a schedule: fuse, rewrite, measure each operation's cost, and place on lanes.

compiled = Compiler.for_program(program).compile(ScheduleSpec.parse("branch-parallel"), options)
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from ..activity import Activity, logger, report
from ..analysis.roofline import peak_shares
from ..capture.program import Program
from ..capture.segment_step import Segment, replay_modes
from ..device import ranks
from ..device.hardware import is_device_failure, peak_memory_mib
from ..errors import LaneworkError, UnavailableError, type_and_message
from ..kernels.registry import pytorch_bugs_in
from ..measure.costs import measure_costs_us
from ..measure.peaks import measure_peaks
from ..planning.graph import Graph
from ..planning.placement import one_lane
from ..rewrites.fusion.fused_tape import fuse
from ..rewrites.pass_order import require_same_passes
from ..rewrites.rewrite import Rewrite
from ..rewrites.suspect_layers import keep_pytorch_kernels
from ..schedules.recipe import Options, Recipe, recipe_for
from ..spec.schedules import AUTO, BASELINE, FUSED, OWN_KERNELS, ScheduleSpec
from ..tape.effects import effects_of_splitting, operation_graph
from ..tape.printer import format_tape
from ..tape.tape import Tape
from ..tape.work import bytes_moved, flops
from .compiled_program import CompiledProgram
from .compiled_segment import CompiledSegment
from .search import Searcher

_MIN_SCHEDULED_SHARE = 0.1  # A segment with a smaller share of the program's operations runs on one lane.
# If cutting the batch moves the whole gradient by a larger share of its norm, it did more than change the rounding.
_MAX_SPLIT_ERROR = {"fp32": 0.02, "bf16": 0.1, "fp16": 0.05}


@dataclass(frozen=True)
class BatchSplitting:
    """For a step that can also be captured with its batch cut into fragments."""

    max_fragments: int
    gradient_error: Callable[[int], float]  # How far that many fragments move the gradient, relative to its norm.


class Compiler:
    """Keeps one step's programs, fused and rewritten tapes, and measured costs, which all schedules share."""

    def __init__(self, capture: Callable[[int], Program], splitting: BatchSplitting | None = None) -> None:
        """`capture` returns the step's Program for a number of fragments."""
        self.program_for = cache(capture)
        self._max_fragments = splitting.max_fragments if splitting else 1
        self._split_error = cache(splitting.gradient_error) if splitting else None
        self._loop_peak_mib: float | None = None
        self._fused: dict[Segment, Tape | str] = {}  # The fused tape, or why there is none.
        self._rewritten: dict[tuple[Segment, bool, bool, tuple[Rewrite, ...]], Tape] = {}
        self._graphs: dict[tuple[Segment, int], list[tuple[Tape, Graph]]] = {}  # Costs depend on the thread count.

    @classmethod
    def for_program(cls, program: Program) -> "Compiler":
        return cls(lambda fragments: program)

    def compile(self, spec: ScheduleSpec, options: Options) -> CompiledProgram:
        """Follow the schedule's recipe or, for auto, search. The step's state ends as it was."""
        started = time.perf_counter()
        fragments = 1 if AUTO in spec else recipe_for(spec, options).fragments
        program = self.program_for(fragments)
        self._loop_peak_mib = self._loop_peak_mib or peak_memory_mib(program.device)
        with replay_modes(program.device):
            segments = program.map_segments(partial(self._compile_segment, spec, options, fragments))
        main = segments[program.main_index]
        assert main
        if main.fragments != fragments:  # auto chose to cut the batch.
            program = self.program_for(main.fragments)
        return CompiledProgram(program, spec, segments, compile_s=time.perf_counter() - started)

    def _compile_segment(self, spec: ScheduleSpec, options: Options, fragments: int, index: int) -> CompiledSegment:
        program = self.program_for(fragments)
        segment = program.segments[index]
        if index != program.main_index and len(segment.tape.operations) < _MIN_SCHEDULED_SHARE * len(
            program.tape.operations
        ):
            spec = ScheduleSpec((BASELINE,))
        follow = partial(self._follow, options, index)
        with segment.snapshot(), segment.zero_learning_rate():
            segment.load(next(segment.batches()))
            fusion_note = None
            use_fusion = FUSED in spec or (options.fuse and BASELINE not in spec)
            if use_fusion and isinstance(fused := self._fuse(segment, options), str):
                use_fusion, fusion_note = False, fused
            if AUTO in spec:
                report(Activity.SEARCHING, "searching for the fastest schedule")
                # Fragments would each read values of their own, and would have their own host calls.
                can_split = len(program.segments) == 1 and not (program.reads.value_guards or program.reads.draws)
                searcher = Searcher(
                    segment.tape,
                    follow,
                    replace(options, fuse=use_fusion),
                    max_fragments=self._max_fragments if can_split else 1,
                    own_kernels=OWN_KERNELS in spec,
                    loop_peak_mib=self._loop_peak_mib,
                )
                return replace(searcher.choose(), fusion_note=fusion_note)
            report(Activity.PLANNING, "planning")
            spec = spec.plus(FUSED) if use_fusion else spec.without(FUSED)
            compiled = follow(recipe_for(spec, options))
            modifiers = spec.without(FUSED).modifiers
            idle = tuple(name for name in modifiers if _is_idle(name, spec, options, compiled, follow))
            return replace(compiled, fusion_note=fusion_note, idle_modifiers=idle)

    def _fuse(self, segment: Segment, options: Options) -> Tape | str:
        if segment not in self._fused:
            report(Activity.FUSING, "compiling with Inductor, which can take a minute or two the first time")
            try:
                self._fused[segment] = fuse(keep_pytorch_kernels(segment.tape, options.unfused_layers), segment.model)
            except UnavailableError as error:
                self._fused[segment] = str(error)
        return self._fused[segment]

    def _follow(self, options: Options, index: int, recipe: Recipe) -> CompiledSegment:
        segment = self.program_for(recipe.fragments).segments[index]
        tape = self._rewrite(segment, recipe, options)
        if recipe.changes_rounding:  # Only such rewrites merge operations.
            require_same_passes(tape, segment.tape)
        limit = recipe.limit or (lambda graph: graph)
        if options.searches_briefly and recipe.place is one_lane:  # The plan needs no costs, and no Run shows them.
            graph = operation_graph(tape)
        else:
            graph = limit(self._graph_with_costs(segment, tape, options))
        plan = replace(recipe.place(graph, switches=recipe.switches), sm_share=recipe.sm_share)
        algorithms = None
        if recipe.tune:
            tape, algorithms = recipe.tune(tape, graph, plan)
            graph = limit(self._graph_with_costs(segment, tape, options))
        fixed_bugs = tuple(bug for bug in pytorch_bugs_in(segment.tape) if bug not in pytorch_bugs_in(tape))
        reasons = [*(bug.maths_note for bug in fixed_bugs), *self._effects_of_splitting(segment, recipe.fragments)]
        return CompiledSegment(
            segment,
            tape,
            graph,
            plan,
            recipe,
            fragments=recipe.fragments,
            changes_rounding=recipe.changes_rounding,
            result_note="; ".join(reasons) or None,
            fixed_bugs=fixed_bugs,
            algorithms=algorithms,
        )

    def _rewrite(self, segment: Segment, recipe: Recipe, options: Options) -> Tape:
        """Apply the recipe's rewrites. Each intermediate tape is kept, since auto's candidates share most of them."""
        tape = self._fused[segment] if recipe.fused else keep_pytorch_kernels(segment.tape, options.unfused_layers)
        assert isinstance(tape, Tape)
        tape = replace(tape, drops_gradients=not options.keep_gradients)
        _log_tape(tape)
        for count, rewrite in enumerate(recipe.rewrites, 1):
            key = (segment, recipe.fused, options.keep_gradients, recipe.rewrites[:count])
            if key not in self._rewritten:
                self._rewritten[key] = _apply(rewrite, tape)
                _log_tape(self._rewritten[key])
            tape = self._rewritten[key]
        return tape

    def _graph_with_costs(self, segment: Segment, tape: Tape, options: Options) -> Graph:
        """Return the tape's operation graph, with each operation's cost measured by running the tape."""
        known = self._graphs.setdefault((segment, torch.get_num_threads()), [])
        for other, graph in known:
            if other.operations == tape.operations:
                return graph
        peaks = measure_peaks(tape.device, segment.precision) if options.measures_peaks else None
        costs_us = measure_costs_us(tape)
        bounds = None
        if peaks:
            bounds = [
                peak_shares(operation.kind, flops(operation), bytes_moved(operation), cost_us, peaks).bound
                for operation, cost_us in zip(tape.operations, costs_us, strict=True)
            ]
        graph = operation_graph(tape, costs_us, bounds)
        known.append((tape, graph))
        return graph

    def _effects_of_splitting(self, segment: Segment, fragments: int) -> list[str]:
        """Return why fragments or ranks compute something else than one process does on the whole batch."""
        if fragments == 1 and ranks.world_size() == 1:
            return []
        piece = "fragment" if fragments > 1 else "rank's share"
        reasons = effects_of_splitting(segment.tape, piece)
        if not reasons and self.program_for(fragments).reads.draws:
            reasons.append(f"each {piece} draws random numbers of its own on the host")
        if not reasons and fragments > 1 and self._split_error:
            error = self._split_error(fragments)
            if error > _MAX_SPLIT_ERROR[segment.precision]:
                reasons.append(f"cutting the batch moves the gradient by {error:.0%}, so the step mixes its samples")
        return reasons


def _apply(rewrite: Rewrite, tape: Tape) -> Tape:
    """Raise UnavailableError if a rewrite that only replaces kernels fails, so that auto goes on without it."""
    try:
        return rewrite(tape)
    except Exception as error:
        if not rewrite.changes_rounding or isinstance(error, LaneworkError) or is_device_failure(error):
            raise
        cause = type_and_message(error)
        raise UnavailableError(f"Lanework's {rewrite.function.__name__} failed with {cause}") from error


def _is_idle(
    modifier: str,
    spec: ScheduleSpec,
    options: Options,
    compiled: CompiledSegment,
    follow: Callable[[Recipe], CompiledSegment],
) -> bool:
    """Return whether the operations and the plan would be the same without a modifier."""
    without = recipe_for(spec.without(modifier), options)
    if recipe_for(spec, options).tune:
        return not without.tune and not (compiled.algorithms and compiled.algorithms.choices)
    other = follow(without)
    return other.tape.operations == compiled.tape.operations and other.plan == compiled.plan


def _log_tape(tape: Tape) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        stage = tape.rewrites[-1] if tape.rewrites else "recording"
        logger.debug("The tape after %s:\n%s", stage, format_tape(tape, one_lane(operation_graph(tape))))
