"""Sentences on what a script's step is, and on what varies from one step to the next."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from torch.optim import Optimizer

from ...analysis.figures import in_prose
from ...runs.run import Shape
from ...spec.schedules import EAGER
from ..script.hooks import Update
from ..script.pace import Pace

OPERATORS_VARY = (
    "No two recorded steps ran the same operators. The schedules repeat one of them, "
    f"so comparing their times with the mean of {EAGER}'s is rough."
)

_MAX_RARE_SHARE = 0.2


def about_updates(cycle: Sequence[Update], optimizers: Iterable[Optimizer], backward_passes: int) -> Iterator[str]:
    """Say which updates make a step. `optimizers` are all those that the script has, whether they stepped or not."""
    if cycle[0].optimizer is None:
        yield "The script updates its weights by hand, so a step is counted from the end of a backward pass."
    elif len(cycle) > 1:
        yield f"A step is a cycle of {len(cycle)} updates: {_describe_cycle(cycle)}."
    if backward_passes > 1:
        yield f"A step has {backward_passes} backward passes."
    in_cycle = {update.optimizer for update in cycle}
    if others := sorted({type(optimizer).__name__ for optimizer in optimizers if optimizer not in in_cycle}):
        yield (
            f"The script has other optimizers ({in_prose(others)}), which did not step in the cycle that was seen. "
            "Their work is left out."
        )


def about_shapes(seen: Counter[tuple[Shape, ...]], recorded: tuple[Shape, ...]) -> Iterator[str]:
    """Say that the batch's shapes vary, if they do. `recorded` are those that the network got in the recorded step."""
    if len(seen) < 2:
        return
    of_recorded = f", whose first input is {'×'.join(map(str, recorded[0]))}" if recorded else ""
    unusual = seen.total() - max(seen.values())
    if unusual <= _MAX_RARE_SHARE * seen.total():
        yield (
            f"The batch's shape varies in {unusual} of {seen.total()} batches, as at the end of an epoch. "
            f"The schedules' times are those of one batch{of_recorded}."
        )
        return
    yield (
        f"The batch's shape varies: {seen.total()} batches had {len(seen)} different shapes. The schedules' times are "
        f"those of one batch{of_recorded}. Lanework's accelerate() needs a replay for each shape, "
        "and runs rare ones eagerly, so "
        "pad to a few fixed sizes."
    )


def about_outliers(pace: Pace) -> Iterator[str]:
    if pace.outliers:
        yield (
            f"{EAGER} leaves out unusual steps ({pace.outliers} of {pace.outliers + len(pace.steps_ms)}), such as "
            f"those with an evaluation or a rollout. They took {pace.outliers_share:.0%} of the time."
        )


def _describe_cycle(cycle: Sequence[Update]) -> str:
    parts = []
    for update, repeats in groupby(cycle):
        text = type(update.optimizer).__name__
        if update.lines:
            text += f" at line {update.lines[0].number} of {Path(update.lines[0].path).name}"
        count = len(list(repeats))
        parts.append(text if count == 1 else f"{text} ({count} times)")
    return ", then ".join(parts)
