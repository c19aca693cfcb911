"""branch-parallel: the critical path runs on a high-priority lane, and everything else runs beside it.

    lane 0 (priority) stem ─ long branch ─ join ─ loss ─ ∂join ─ ∂long branch ─ ∂stem
    lane 1                 └ short branch ┘                    └ ∂short branch ┘
    lane 2                                               weight gradients ··· updates

∂ marks a backward pass. Even a network without branches gains, because the backward pass of earlier layers does not
have to wait for a weight gradient or an update.
"""

from dataclasses import replace
from functools import partial

from ..planning.placement import around_critical_path
from ..rewrites.early_updates import update_early
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe


def extend(recipe: Recipe, options: Options) -> Recipe:
    """Make weight gradients and updates separate operations, and place them around the critical path."""
    place = partial(around_critical_path, lanes=options.lanes)
    return replace(recipe.rewriting(split_weight_gradients, update_early), place=place)
