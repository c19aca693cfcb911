"""Changes to any parallel schedule, named after a plus, as in `branch-parallel+barriers`."""

from dataclasses import replace
from functools import partial

from ..kernels.cudnn.choice import choose_algorithms
from ..planning.by_hand import as_written
from ..rewrites.bucketed_casts import bucket_casts
from ..rewrites.early_updates import update_early
from ..rewrites.own_kernels import use_own_kernels, use_own_memsets, use_own_pooling, use_own_updates
from ..rewrites.split_gradients import split_weight_gradients
from ..spec.hand_plan import HandPlan
from ..spec.settings import MAX_LANES
from .recipe import Options, Recipe


def no_priority(recipe: Recipe, options: Options) -> Recipe:
    return replace(recipe, switches=replace(recipe.switches, priority=False))


def barriers(recipe: Recipe, options: Options) -> Recipe:
    return replace(recipe, switches=replace(recipe.switches, events=False))


def no_split(recipe: Recipe, options: Options) -> Recipe:
    return recipe.without(split_weight_gradients)


def late_updates(recipe: Recipe, options: Options) -> Recipe:
    return recipe.without(update_early).without(use_own_updates)


def fused(recipe: Recipe, options: Options) -> Recipe:
    return _with_own_updates(replace(recipe, fused=True).rewriting(use_own_memsets))


def own_pooling(recipe: Recipe, options: Options) -> Recipe:
    return recipe.rewriting(use_own_pooling)


def own_kernels(recipe: Recipe, options: Options) -> Recipe:
    """It comes first, since its patterns are those of the recorded step."""
    return _with_own_updates(replace(recipe, rewrites=(use_own_kernels, use_own_memsets)).rewriting(*recipe.rewrites))


def _with_own_updates(recipe: Recipe) -> Recipe:
    """They run early too, so a schedule with no early updates keeps PyTorch's. `update_early` gets what they leave."""
    if update_early not in recipe.rewrites:
        return recipe
    return recipe.without(update_early).rewriting(use_own_updates, update_early)


def bucketed_casts(recipe: Recipe, options: Options) -> Recipe:
    return recipe.rewriting(bucket_casts)


def partitioned(recipe: Recipe, options: Options) -> Recipe:
    return replace(recipe, sm_share=options.sm_share)


def by_hand(recipe: Recipe, options: Options) -> Recipe:
    return replace(recipe, place=partial(as_written, written=HandPlan.parse(options.plan or "", MAX_LANES)))


def fastest_alone(recipe: Recipe, options: Options) -> Recipe:
    tune = partial(choose_algorithms, budget_mib=options.workspace_mib, together=False)
    return replace(recipe, tune=tune)


def fastest_together(recipe: Recipe, options: Options) -> Recipe:
    tune = partial(choose_algorithms, budget_mib=options.workspace_mib, together=True)
    return replace(recipe, tune=tune)
