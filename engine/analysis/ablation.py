"""What each part of a schedule adds: the step without it, over the step with it."""

from dataclasses import dataclass

from ..runs.run import Run
from ..spec.schedules import MODIFIERS, SWITCHES


@dataclass(frozen=True)
class Gain:
    schedule: str
    of: str
    gain: float
    spread: tuple[float, float]  # The lowest and the highest of the paired rounds.


def ablation_of(run: Run) -> list[Gain]:
    gains = []
    for result in run.results:
        full = run.result(str(result.spec.base))
        taken = [MODIFIERS[part].takes_away for part in result.spec.modifiers]
        if full and taken and all(taken) and len(result.rounds_ms) == len(full.rounds_ms) > 1:
            everything = len(taken) == len(SWITCHES)
            name = "all of them" if everything else " and ".join(filter(None, taken))
            ratios = [without / whole for without, whole in zip(result.rounds_ms, full.rounds_ms, strict=True)]
            gains.append(Gain(full.schedule, name, result.step_ms / full.step_ms, (min(ratios), max(ratios))))
    return gains
