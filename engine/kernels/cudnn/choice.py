"""Choose a cuDNN engine for each convolution of a tape, given the plan that it will run under."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ...device.hardware import MIB
from ...planning.graph import Graph
from ...planning.plan import Plan, timed_slots
from ...runs.run import AlgorithmChoice, Algorithms, PairTiming, TimedEngine
from ...tape.tape import Tape
from . import budget
from .engines import ConvolutionProblem, CudnnEngine, engines_for, problem_of
from .timing import alone_us, together_us

_MAX_TIMED = 8  # This many from the top of cuDNN's ranking, and this many again of those within the budget.


def choose_algorithms(
    tape: Tape, graph: Graph, plan: Plan, *, budget_mib: float, together: bool
) -> tuple[Tape, Algorithms]:
    """Return the tape with the chosen engines, and a report of them.

    Each convolution gets its fastest engine within the budget. With `together`, overlapping pairs are timed too.
    """
    budget_bytes = budget_mib * MIB
    engines: dict[int, dict[TimedEngine, CudnnEngine]] = {}  # By the operation's index.
    for index, operation in enumerate(tape.operations):
        problem = problem_of(operation, tape.device)
        if problem and (timed := _timed_engines(problem, budget_bytes)):
            engines[index] = timed
    options = {index: list(timed) for index, timed in engines.items()}
    lane_of = {launch.operation: launch.lane for launch in plan.launches}
    choice = budget.fastest_alone(options, lane_of, budget_bytes)
    limit = max(budget_bytes, budget.workspace_bytes(choice, lane_of))

    def fits(candidate: budget.Choice) -> bool:
        return budget.workspace_bytes(candidate, lane_of) <= limit

    def time_us(pair: budget.Choice) -> float:
        return together_us([engines[index][engine] for index, engine in pair.items()])

    timings = []
    if together:
        slots = [slot for slot in timed_slots(graph, lane_of.items()) if slot.operation in choice]
        for pair in budget.overlapping_pairs(slots):
            before = {index: choice[index] for index in pair}
            after = budget.fastest_together(choice, pair, options, fits, time_us)
            before_us = time_us(before)  # Both are timed again, since the best of many timings is biased low.
            after_us = before_us if after == before else time_us(after)
            timings.append(PairTiming(operations=pair, fastest_alone_us=before_us, fastest_together_us=after_us))
            choice |= after

    operations = list(tape.operations)
    for index, engine in choice.items():
        operations[index] = engines[index][engine].substitute_for(operations[index])
    report = Algorithms(
        budget_mib=budget_mib,
        workspace_mib=budget.workspace_bytes(choice, lane_of) / MIB,
        choices=_describe(choice, options),
        pairs=tuple(timings),
    )
    return replace(tape, operations=tuple(operations)), report


def _timed_engines(problem: ConvolutionProblem, budget_bytes: float) -> dict[TimedEngine, CudnnEngine]:
    """Time the most promising engines alone, and return those that give the right result."""
    ranked = engines_for(problem, torch.backends.cudnn.deterministic)
    affordable = [engine for engine in ranked if engine.workspace_bytes <= budget_bytes]
    smallest = sorted(ranked, key=lambda engine: engine.workspace_bytes)[:2]
    timed = {}
    for engine in (*ranked[:_MAX_TIMED], *affordable[:_MAX_TIMED], *smallest):
        time_us = alone_us(engine)
        if time_us is not None:
            timed[TimedEngine(name=engine.name, alone_us=round(time_us, 2), workspace_bytes=engine.workspace_bytes)] = (
                engine
            )
    return timed


def _describe(choice: budget.Choice, options: Mapping[int, Sequence[TimedEngine]]) -> tuple[AlgorithmChoice, ...]:
    return tuple(
        AlgorithmChoice(
            operation=index,
            chosen=engine,
            fastest_alone=min(options[index], key=lambda option: option.alone_us),
            engines_timed=len(options[index]),
        )
        for index, engine in choice.items()
    )
