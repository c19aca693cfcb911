"""From a Step and a schedule to a CompiledStep: record, rewrite, measure the costs, place.

compiled = Compiler(step).compile(ScheduleSpec.parse("branch-parallel"), options)
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..analysis.roofline import strain_of
from ..capture.step import Step
from ..errors import UnavailableError
from ..kernels.registry import faults_in
from ..measure.costs import measure_costs_us
from ..measure.peaks import measure_peaks
from ..planning.graph import Graph
from ..rewrites.fusion.fused_tape import record_fused
from ..rewrites.rewrite import Rewrite
from ..schedules.recipe import Options, Recipe, recipe_for
from ..spec.schedules import AUTO, BASELINE, FUSED, OWN_KERNELS, ScheduleSpec
from ..tape.effects import operation_graph
from ..tape.tape import Tape
from ..tape.work import bytes_moved, flops
from .compiled_step import CompiledStep
from .search import Searcher
from .variants import commonest_variant


class Untimed(str):
    """An activity that times nothing, so that other processes may use the device meanwhile."""


class Compiler:
    """It keeps one step's recordings and measured costs, which all schedules share."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._variants: dict[int, Step] = {}  # By fragments: the step, on the batches that its tape is right for.
        self._tapes: dict[int, Tape] = {}  # Likewise.
        self._fused: dict[int, Tape | str] = {}  # Likewise: the step as Inductor compiled it, or why it could not.
        self._rewritten: dict[tuple[int, bool, tuple[Rewrite, ...]], Tape] = {}
        self._graphs: dict[int, list[tuple[Tape, Graph]]] = {}  # By the cores that the costs were measured with.

    def compile(
        self, spec: ScheduleSpec, options: Options, on_activity: Callable[[str], None] = lambda doing: None
    ) -> CompiledStep:
        """Follow the schedule's recipe or, for auto, search. The step's state ends as it was."""
        fuse, fusion_note = FUSED in spec or (options.fuse and BASELINE not in spec), None
        recipe = None if AUTO in spec else recipe_for(spec, options)
        fragments = recipe.fragments if recipe else 1
        with self.step.preserved():
            if fuse and isinstance(fused := self._fuse(fragments, on_activity), str):
                fuse, fusion_note = False, fused
            if recipe:
                compiled = self._follow(recipe_for(spec.plus(FUSED) if fuse else spec.without(FUSED), options))
            else:
                on_activity("searching")
                recorded, options = self._record(1), replace(options, fuse=fuse)
                compiled = Searcher(self._variants[1], recorded, self._follow, options, OWN_KERNELS in spec).choose()
            idle = tuple(
                word
                for word in spec.without(FUSED).modifiers
                if recipe and self._is_idle(word, spec, options, compiled)
            )
        return replace(compiled, fusion_note=fusion_note, idle_modifiers=idle)

    def _is_idle(self, modifier: str, spec: ScheduleSpec, options: Options, compiled: CompiledStep) -> bool:
        fused = compiled.tape.unfused is not None
        ours, plain = (
            recipe_for(one.plus(FUSED) if fused else one.without(FUSED), options)
            for one in (spec, spec.without(modifier))
        )
        if ours.tune:
            return not plain.tune and not (compiled.algorithms and compiled.algorithms.choices)
        other = self._follow(plain)
        return other.tape.operations == compiled.tape.operations and other.plan == compiled.plan

    def _record(self, fragments: int) -> Tape:
        if fragments not in self._tapes:
            self._variants[fragments] = commonest_variant(self.step, fragments)
            self._tapes[fragments] = self._variants[fragments].record(fragments)
        if (variant := self._variants[fragments]).narrowed:  # Whatever runs the tape next needs a batch that fits it.
            variant.load(next(variant.batches()))
        return self._tapes[fragments]

    def _fuse(self, fragments: int, on_activity: Callable[[str], None]) -> Tape | str:
        unfused = self._record(fragments)  # Recording it also proves that the step can be replayed.
        if fragments not in self._fused:
            on_activity(Untimed("compiling with Inductor; the first time, that takes minutes"))
            try:
                fused = record_fused(self._variants[fragments], unfused, fragments)
                self._fused[fragments] = replace(
                    fused, value_guards=unfused.value_guards, drops_gradients=unfused.drops_gradients
                )
            except UnavailableError as error:
                self._fused[fragments] = str(error)
            on_activity("planning")
        return self._fused[fragments]

    def _follow(self, recipe: Recipe) -> CompiledStep:
        recorded, step = self._record(recipe.fragments), self._variants[recipe.fragments]
        tape = self._fused[recipe.fragments] if recipe.fused else recorded
        assert isinstance(tape, Tape)
        tape = self._rewrite(tape, recipe)
        limit = recipe.limit or (lambda graph: graph)
        graph = limit(self._graph(tape))
        plan = replace(recipe.place(graph, switches=recipe.switches), sm_share=recipe.sm_share)
        algorithms = None
        if recipe.tune:
            tape, algorithms = recipe.tune(tape, graph, plan)
            graph = limit(self._graph(tape))
        compiled = CompiledStep(step, tape, graph, plan, recipe.fragments, recipe.changes_rounding, algorithms)
        return replace(compiled, corrections=tuple(one for one in faults_in(recorded) if one not in faults_in(tape)))

    def _rewrite(self, tape: Tape, recipe: Recipe) -> Tape:
        """auto's candidates share most of their rewrites, so each result is kept."""
        for done, rewrite in enumerate(recipe.rewrites, 1):
            if (key := (recipe.fragments, recipe.fused, recipe.rewrites[:done])) not in self._rewritten:
                self._rewritten[key] = rewrite(tape)
            tape = self._rewritten[key]
        return tape

    def _graph(self, tape: Tape) -> Graph:
        """The operation graph, with each operation's cost measured by running the tape."""
        known = self._graphs.setdefault(torch.get_num_threads(), [])
        for other, graph in known:
            if other.operations == tape.operations:
                return graph
        costs_us, peaks = measure_costs_us(tape), measure_peaks(tape.device, self.step.precision)
        bounds = [
            strain_of(operation.kind, flops(operation), bytes_moved(operation), cost_us, peaks).bound
            for operation, cost_us in zip(tape.operations, costs_us, strict=True)
        ]
        known.append((tape, graph := operation_graph(tape, costs_us, bounds)))
        return graph
