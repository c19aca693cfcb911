"""Give each convolution of a placed tape a cuDNN engine of its own."""

from dataclasses import replace

import torch

from ...device.hardware import MIB
from ...planning.graph import Graph
from ...planning.plan import Plan, timed_slots
from ...runs.run import AlgorithmChoice, Algorithms, Engine, PairTiming
from ...tape.tape import Tape
from . import budget
from .engines import CudnnEngine, Problem, engines_for, problem_of
from .timing import alone_us, together_us

_TIMED = 8  # Of cuDNN's ranking: so many overall, and so many again of those within the budget.


def choose_algorithms(
    tape: Tape, graph: Graph, plan: Plan, *, budget_mib: float, together: bool
) -> tuple[Tape, Algorithms]:
    found = {at: one for at, operation in enumerate(tape.operations) if (one := problem_of(operation, tape.device))}
    engines = {at: timed for at, (problem, _) in found.items() if (timed := _timed_engines(problem, budget_mib * MIB))}
    options = {at: list(timed) for at, timed in engines.items()}
    lane_of = {launch.operation: launch.lane for launch in plan.launches}
    choice = budget.fastest_alone(options, lane_of, budget_mib * MIB)
    limit = max(budget_mib * MIB, budget.workspace_bytes(choice, lane_of))

    def fits(rival: budget.Choice) -> bool:
        return budget.workspace_bytes(rival, lane_of) <= limit

    def time_us(pair: budget.Choice) -> float:
        return together_us([engines[at][engine] for at, engine in pair.items()])

    timings = []
    slots = [slot for slot in timed_slots(graph, lane_of.items()) if slot.operation in choice]
    for pair in budget.overlapping_pairs(slots) if together else ():
        before, after = {at: choice[at] for at in pair}, budget.fastest_together(choice, pair, options, fits, time_us)
        before_us = time_us(before)  # Timed afresh, since the best of many timings flatters the winner.
        after_us = before_us if after == before else time_us(after)
        timings.append(PairTiming(operations=pair, fastest_alone_us=before_us, fastest_together_us=after_us))
        choice |= after

    operations = list(tape.operations)
    for at, engine in choice.items():
        operations[at] = engines[at][engine].instead_of(operations[at], found[at][1])
    report = Algorithms(
        budget_mib=budget_mib,
        workspace_mib=budget.workspace_bytes(choice, lane_of) / MIB,
        choices=tuple(
            AlgorithmChoice(
                operation=at,
                chosen=engine,
                fastest_alone=min(options[at], key=lambda option: option.alone_us),
                engines_timed=len(options[at]),
            )
            for at, engine in choice.items()
        ),
        pairs=tuple(timings),
    )
    return replace(tape, operations=tuple(operations)), report


def _timed_engines(problem: Problem, budget_bytes: float) -> dict[Engine, CudnnEngine]:
    ranked = engines_for(problem, torch.backends.cudnn.deterministic)
    affordable = [engine for engine in ranked if engine.workspace_bytes <= budget_bytes]
    smallest = sorted(ranked, key=lambda engine: engine.workspace_bytes)[:2]
    return {
        Engine(name=engine.name, alone_us=round(time_us, 2), workspace_bytes=engine.workspace_bytes): engine
        for engine in (*ranked[:_TIMED], *affordable[:_TIMED], *smallest)
        if (time_us := alone_us(engine)) is not None
    }
