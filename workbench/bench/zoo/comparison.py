"""Pairs a network's result under Lanework with its best baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lanework.engine.runs.run import COMPILED_IN_GRAPH

from .catalogue import ZooNetwork
from .results import BASELINES, TrialResult

_LOSS_TOLERANCE = 0.1  # The two sides start from the same weights and batch, but draw different dropout masks.


@dataclass(frozen=True)
class ZooComparison:
    network: ZooNetwork
    lanework: TrialResult | None  # None if it has not been run.
    baseline: TrialResult | None
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float | None:
        if self.lanework and self.lanework.figures and self.baseline and self.baseline.figures:
            return self.baseline.figures.step_ms / self.lanework.figures.step_ms
        return None

    @property
    def has_failed(self) -> bool:
        return any(side and side.failure for side in (self.lanework, self.baseline))


def compare(
    network: ZooNetwork, lanework: TrialResult | None, baselines: Sequence[TrialResult | None]
) -> ZooComparison:
    """`baselines` has a result, or None, for each of BASELINES."""
    baseline, notes = _best_baseline(dict(zip(BASELINES, baselines, strict=True)))
    for side in filter(None, (lanework, baseline)):
        if side.failure:
            notes.append(f"{side.method} failed. {side.failure.message}")
        if side.figures:
            notes += side.figures.notes
    if lanework and lanework.figures and baseline and baseline.figures:
        ours, theirs = lanework.figures.first_loss, baseline.figures.first_loss
        if not math.isclose(ours, theirs, rel_tol=_LOSS_TOLERANCE):
            notes.append(f"The first loss is {ours:.4g}, but the baseline's is {theirs:.4g}.")
    return ZooComparison(network, lanework, baseline, tuple(notes))


def _best_baseline(results: dict[str, TrialResult | None]) -> tuple[TrialResult | None, list[str]]:
    """Return the whole-step graph's result or, if the step cannot be captured, that of the faster other mode."""
    in_graph = results.pop(COMPILED_IN_GRAPH)
    if in_graph is None:
        return next((result for result in results.values() if result and not result.machine.is_gpu), None), []
    if not (in_graph.failure and in_graph.is_uncapturable):
        return in_graph, []
    others = list(filter(None, results.values()))
    if len(others) < len(results):  # The mode that has not been run may be the faster one.
        return None, [in_graph.failure.message]
    best = min(others, key=lambda result: result.figures.step_ms if result.figures else math.inf)
    notes = [f"The baseline is {best.method}, the faster mode without a whole-step graph. {in_graph.failure.message}"]
    notes += [
        f"{other.method} failed. {other.failure.message}" for other in others if other.failure and other is not best
    ]
    return best, notes
