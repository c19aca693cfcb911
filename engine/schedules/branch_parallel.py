"""branch-parallel: the whole step as one graph, with all else beside the critical path.

    lane 0 (urgent)   stem ─ long branch ─ join ─ loss ─ ∂join ─ ∂long branch ─ ∂stem
    lane 1                 └ short branch ┘                    └ ∂short branch ┘
    lane 2                                               weight gradients ··· updates

Even a plain chain gains: no earlier layer waits for a weight gradient or an update.
"""

from dataclasses import replace
from functools import partial

from ..planning.placement import around_critical_path
from ..rewrites.early_updates import update_early
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe


def extend(recipe: Recipe, options: Options) -> Recipe:
    place = partial(around_critical_path, lanes=options.lanes)
    return replace(recipe.rewriting(split_weight_gradients, update_early), place=place)
