"""batch-parallel: each worker takes a shard of the batch through the whole network.

    lane 0   shard 0: forward ─ backward ─┬─ merge and update the first third
    lane 1   shard 1: forward ─ backward ─┼─ merge and update the second third
    lane 2   shard 2: forward ─ backward ─┴─ merge and update the last third

Each shard has its own gradients until the merge. That always adds them in shard order, so results are repeatable.
"""

from dataclasses import replace
from functools import partial

from ..planning.placement import by_shard
from ..rewrites.shard_merge import merge_in_slices
from .recipe import Options, Recipe


def extend(recipe: Recipe, options: Options) -> Recipe:
    """Split the batch into one shard per worker, and give each shard a lane."""
    merging = recipe.rewriting(merge_in_slices.given(options.workers))
    return replace(merging, fragments=options.workers, place=partial(by_shard, lanes=options.workers))
