"""resource-aware: operations run side by side only if different resources limit them.

    lane 0   compute-bound   ── conv ──── conv ── weight gradient ──── conv ──
    lane 1   memory-bound    ······ norm ── ReLU ── norm ── pool ── norm ─────
    lane 2+  neither         casts ·· small sums ·· updates

An operation is classified by comparing its measured time with the device's measured peak rates.
"""

from dataclasses import replace
from functools import partial

from ..planning.placement import by_bound
from ..rewrites.early_updates import update_early
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe

_DEFAULT_LANES = 5


def extend(recipe: Recipe, options: Options) -> Recipe:
    """Place each operation on a lane according to the resource that limits it."""
    place = partial(by_bound, lanes=options.lanes or _DEFAULT_LANES)
    return replace(recipe.rewriting(split_weight_gradients, update_early), place=place)
