"""The work and overhead formulas: the step time for some fragments, lanes, workers or batch, with no fitted constant.

An operation on a share n of the batch costs a + b·n. Timing every operation alone on the whole batch, and again
on an eighth of it, gives a and b. The b terms are *work*: they fill the device, so overlap cannot hide them. The
a terms are *overhead*: they leave the device idle, so they overlap as far as the schedule allows.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ..planning.graph import critical_path, tasks_of
from ..planning.placement import stages_of
from ..runs.run import OperationNode
from .paths import graph_of

_Group = tuple[int | None, str, str]  # A layer call's site, a phase, and an operation's name.


@dataclass(frozen=True)
class Terms:
    """The formulas' inputs, in microseconds, for the whole batch in one piece."""

    work: float
    overhead: float
    path_work: float  # Along the chain of dependent operations with the most work.
    path_overhead: float
    stage_work: float  # In the pipeline stage with the most work.
    stage_overhead: float
    merge: float  # Adding one more fragment's gradients to the total.

    def named(self) -> dict[str, float]:
        """Return the terms under the names that a Run stores and the pages show."""
        return {name.replace("_", " "): round(value, 1) for name, value in asdict(self).items()}


def terms_from(whole: Sequence[OperationNode], split: Sequence[OperationNode], pieces: int, stages: int) -> Terms:
    """Separate work from overhead. `split` is the same step as `whole`, with its batch split into `pieces`."""
    whole_us = _costs_by_group(whole)
    added_us = {  # What each extra piece adds.
        group: max(cost_us - whole_us.get(group, 0.0), 0.0) / max(pieces - 1, 1)
        for group, cost_us in _costs_by_group(split).items()
    }
    overhead = []
    for node in whole:
        group = _group(node)
        overhead_share = min(added_us.get(group, 0.0) / (whole_us[group] or 1.0), 1.0)
        overhead.append(node.cost_us * overhead_share)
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
        stage_overhead=in_fullest_stage([(site, cost) for (site, _, _), cost in added_us.items()]),
        merge=sum(cost for group, cost in added_us.items() if group not in whole_us),
    )


def pipelined_us(terms: Terms, fragments: int, confinement: float = 1.0) -> float:
    """Predict a pipeline: the first fragment passes through every stage, and each other adds the slowest stage's time.

    `confinement` is how many times slower work runs on one lane's share of the device: 1 on a GPU.
    """
    through_stages = (terms.path_work + (fragments - 1) * terms.stage_work) / fragments
    return max(terms.work, confinement * through_stages) + terms.path_overhead + (fragments - 1) * terms.stage_overhead


def branch_parallel_us(terms: Terms, lanes: int, confinement: float = 1.0, batch_scale: float = 1.0) -> float:
    """Predict branch-parallel as in Graham's bound: the whole critical path, plus the rest divided among the lanes."""

    def graham_bound(total: float, path: float) -> float:
        return path + (total - path) / lanes

    work = max(terms.work, confinement * graham_bound(terms.work, terms.path_work))
    return batch_scale * work + graham_bound(terms.overhead, terms.path_overhead)


def batch_parallel_us(terms: Terms, workers: int, cores: int = 1) -> float:
    """Predict batch-parallel, where each worker pays the whole overhead.

    A GPU counts as one core. On a CPU, the terms must be those of one core.
    """
    rounds = max(workers / cores, 1.0) if cores > 1 else 1.0
    return (terms.work + (workers - 1) * terms.merge) / min(workers, cores) + rounds * terms.overhead


def _group(node: OperationNode) -> _Group:
    return node.site, node.phase, node.name


def _costs_by_group(operations: Sequence[OperationNode]) -> dict[_Group, float]:
    costs_us: dict[_Group, float] = defaultdict(float)
    for node in operations:
        costs_us[_group(node)] += node.cost_us
    return dict(costs_us)
