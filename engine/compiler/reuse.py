"""Compiles a Program by following one that runs the same kernels on other shapes.

The rewrites run again, and the race check still guards the plan. The search, the timing of each operation and the
numerical check are not repeated: they need the step to run on trial, which is most of the cost of compiling.
"""

import time
from dataclasses import replace

from ..capture.likeness import tapes_are_alike
from ..capture.program import Program
from ..capture.segment_step import Segment
from ..planning.graph import tasks_of
from ..tape.effects import operation_graph
from .compiled_program import CompiledProgram
from .compiled_segment import CompiledSegment


def compile_like(model: CompiledProgram, program: Program) -> CompiledProgram | None:
    """Return the program under `model`'s schedule, or None if `model`'s check does not vouch for its kernels."""
    started = time.perf_counter()
    if len(model.segments) != len(program.segments):
        return None
    segments = []
    for model_segment, segment in zip(model.segments, program.segments, strict=True):
        compiled = model_segment and _compile_segment_like(model_segment, segment)
        if compiled is None and segment.tape.operations:
            return None
        segments.append(compiled)
    return replace(model, program=program, segments=segments, compile_s=time.perf_counter() - started)


def _compile_segment_like(model: CompiledSegment, segment: Segment) -> CompiledSegment | None:
    recipe = model.recipe
    if recipe.changes_rounding:  # Such kernels are chosen or generated for their shapes.
        return None
    tape = replace(segment.tape, drops_gradients=model.tape.drops_gradients)
    for rewrite in recipe.rewrites:
        tape = rewrite(tape)
    if not tapes_are_alike(model.tape, tape):
        return None
    tasks = tasks_of(model.graph)
    graph = operation_graph(tape, [task.cost_us for task in tasks], [task.bound for task in tasks])  # type: ignore[misc]
    if recipe.limit:
        graph = recipe.limit(graph)
    plan = model.plan
    if set(graph.edges) != set(model.graph.edges):  # Views of a buffer overlap for some shapes only.
        plan = recipe.place(graph, switches=recipe.switches)
    return replace(model, segment=segment, tape=tape, graph=graph, plan=plan)
