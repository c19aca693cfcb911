"""Measure what each feature of a schedule contributes: the step time without it, divided by the time with it."""

from dataclasses import dataclass

from ..runs.run import Run
from ..spec.schedules import ABLATION_MODIFIERS, MODIFIERS


@dataclass(frozen=True)
class AblationGain:
    schedule: str
    of: str  # The feature, or features, that were turned off.
    gain: float
    spread: tuple[float, float]  # The lowest and the highest ratio among the paired timing rounds.


def ablation_of(run: Run) -> list[AblationGain]:
    """Return a Gain for each result that only turns off features of another result in the run."""
    gains = []
    for ablated in run.results:
        full = run.result(str(ablated.spec.base))
        removed = [MODIFIERS[modifier].disables for modifier in ablated.spec.modifiers]
        if not (full and removed and all(removed) and len(ablated.rounds_ms) == len(full.rounds_ms) > 1):
            continue
        features = "all of them" if len(removed) == len(ABLATION_MODIFIERS) else " and ".join(filter(None, removed))
        ratios = [ablated_ms / full_ms for ablated_ms, full_ms in zip(ablated.rounds_ms, full.rounds_ms, strict=True)]
        gains.append(
            AblationGain(full.schedule, features, ablated.step_ms / full.step_ms, spread=(min(ratios), max(ratios)))
        )
    return gains
