"""resource-aware: only operations that strain different resources run side by side.

    lane 0   compute-bound   ── conv ──── conv ── weight gradient ──── conv ──
    lane 1   memory-bound    ······ norm ── ReLU ── norm ── pool ── norm ─────
    lane 2+  neither         casts ·· small sums ·· updates

Each operation's kind comes from its measured time, against the device's measured peak rates.
"""

from dataclasses import replace
from functools import partial

from ..planning.placement import by_bound
from ..rewrites.early_updates import update_early
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe

DEFAULT_LANES = 5


def extend(recipe: Recipe, options: Options) -> Recipe:
    place = partial(by_bound, lanes=options.lanes or DEFAULT_LANES)
    return replace(recipe.rewriting(split_weight_gradients, update_early), place=place)
