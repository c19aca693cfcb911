"""Step time as a formula in fragments, lanes, workers and batch size. It has no fitted constant.

An operation on a share n of the batch costs a + b·n. Timing every operation alone on the whole batch, and again
on an eighth, gives both. The b parts are *work*: they fill the device, so lanes cannot hide them. The a parts are
*overhead*: they leave it idle, so they overlap as far as the schedule lets them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ..planning.graph import critical_path, tasks_of
from ..planning.placement import stages_of
from ..runs.run import OperationNode, Sweep, SweepPoint
from .paths import graph_of

_Group = tuple[int | None, str, str]  # A layer call's site, a phase, and an operation's name.


@dataclass(frozen=True)
class Terms:
    """Microseconds, for the whole batch in one piece."""

    work: float
    overhead: float
    path_work: float  # Along the chain of dependent operations that holds most of it.
    path_overhead: float
    stage_work: float  # In the stage that holds most of it.
    stage_overhead: float
    merge: float  # Adding one more fragment's gradients to the total.

    def named(self) -> dict[str, float]:
        return {name.replace("_", " "): round(value, 1) for name, value in asdict(self).items()}


def terms_from(whole: Sequence[OperationNode], cut: Sequence[OperationNode], pieces: int, stages: int) -> Terms:
    """`cut` is the same step as `whole`, with its batch in so many `pieces`."""
    whole_us, cut_us = _by_group(whole), _by_group(cut)
    added_us = {group: max(cost - whole_us.get(group, 0.0), 0.0) / max(pieces - 1, 1) for group, cost in cut_us.items()}
    overhead = [
        node.cost_us * min(added_us.get(group, 0.0) / (whole_us[group] or 1.0), 1.0)
        for node in whole
        for group in [_group(node)]
    ]
    work = [node.cost_us - fixed for node, fixed in zip(whole, overhead, strict=True)]
    graph = graph_of(whole)
    stage_of = stages_of(tasks_of(graph), stages)

    def in_fullest_stage(costs_us: list[tuple[int | None, float]]) -> float:
        totals: dict[int, float] = defaultdict(float)
        for site, cost_us in costs_us:
            if site in stage_of:
                totals[stage_of[site]] += cost_us
        return max(totals.values(), default=0.0)

    return Terms(
        work=sum(work),
        overhead=sum(overhead),
        path_work=sum(work[index] for index in critical_path(graph, work)),
        path_overhead=sum(overhead[index] for index in critical_path(graph, overhead)),
        stage_work=in_fullest_stage([(node.site, cost) for node, cost in zip(whole, work, strict=True)]),
        stage_overhead=in_fullest_stage([(group[0], cost) for group, cost in added_us.items()]),
        merge=sum(cost for group, cost in added_us.items() if group not in whole_us),
    )


def pipelined_us(terms: Terms, fragments: int, confinement: float = 1.0) -> float:
    """The first fragment passes through every stage, and each further one adds a turn of the slowest stage.

    `confinement` is how much slower work runs on one lane's share of the device: 1 on a GPU.
    """
    through_stages = (terms.path_work + (fragments - 1) * terms.stage_work) / fragments
    return max(terms.work, confinement * through_stages) + terms.path_overhead + (fragments - 1) * terms.stage_overhead


def branch_parallel_us(terms: Terms, lanes: int, confinement: float = 1.0, batch_scale: float = 1.0) -> float:
    """The critical path is paid in full, and the rest is shared out among the lanes, as in Graham's bound."""

    def shared_out(total: float, path: float) -> float:
        return path + (total - path) / lanes

    work = max(terms.work, confinement * shared_out(terms.work, terms.path_work))
    return batch_scale * work + shared_out(terms.overhead, terms.path_overhead)


def batch_parallel_us(terms: Terms, workers: int, cores: int = 1) -> float:
    """Each worker pays the whole overhead. A GPU counts as one core; on a CPU, the terms are one core's."""
    rounds = max(workers / cores, 1.0) if cores > 1 else 1.0
    return (terms.work + (workers - 1) * terms.merge) / min(workers, cores) + rounds * terms.overhead


def measured_best(sweep: Sweep) -> SweepPoint:
    return min(sweep.points, key=lambda point: _cost(sweep, point, point.step_ms))


def predicted_best(sweep: Sweep) -> SweepPoint | None:
    predicted = [point for point in sweep.points if point.predicted_ms]
    return min(predicted, key=lambda point: _cost(sweep, point, point.predicted_ms or 0.0), default=None)


def regret(sweep: Sweep) -> float | None:
    """How much slower the predicted best value measured than the measured best."""
    guess, best = predicted_best(sweep), measured_best(sweep)
    return None if guess is None else _cost(sweep, guess, guess.step_ms) / _cost(sweep, best, best.step_ms) - 1


def _cost(sweep: Sweep, point: SweepPoint, step_ms: float) -> float:
    return step_ms / point.value if sweep.over == "batch" else step_ms


def _group(node: OperationNode) -> _Group:
    return node.site, node.phase, node.name


def _by_group(operations: Sequence[OperationNode]) -> dict[_Group, float]:
    costs_us: dict[_Group, float] = defaultdict(float)
    for node in operations:
        costs_us[_group(node)] += node.cost_us
    return dict(costs_us)
