"""Modifiers, which change any parallel schedule. Each is named after a plus sign, as in `branch-parallel+barriers`."""

from dataclasses import replace
from functools import partial

from ..kernels.cudnn.choice import choose_algorithms
from ..planning.by_hand import as_written
from ..rewrites.bucketed_casts import bucket_casts
from ..rewrites.early_updates import update_early
from ..rewrites.own_kernels import use_own_kernels, use_own_memsets, use_own_pooling, use_own_updates
from ..rewrites.slow_convolutions import benchmark_slow_convolutions
from ..rewrites.split_gradients import split_weight_gradients
from ..spec.hand_plan import HandPlan
from ..spec.settings import MAX_LANES
from .recipe import Options, Recipe


def no_priority(recipe: Recipe, options: Options) -> Recipe:
    """Turn off stream priorities and longest-path-first ordering."""
    return replace(recipe, switches=replace(recipe.switches, priority=False))


def barriers(recipe: Recipe, options: Options) -> Recipe:
    """Synchronize all lanes wherever one depends on another, instead of using events."""
    return replace(recipe, switches=replace(recipe.switches, events=False))


def no_split(recipe: Recipe, options: Options) -> Recipe:
    """Keep a convolution's input and weight gradients in one operation."""
    return recipe.without(split_weight_gradients)


def late_updates(recipe: Recipe, options: Options) -> Recipe:
    """Run one optimizer update, after the whole backward pass."""
    return recipe.without(update_early).without(use_own_updates)


def fused(recipe: Recipe, options: Options) -> Recipe:
    """Compile the step with Inductor."""
    return _with_own_updates(replace(recipe, fused=True).rewriting(use_own_memsets, benchmark_slow_convolutions))


def own_pooling(recipe: Recipe, options: Options) -> Recipe:
    """Use Lanework's kernels for channels-last pooling."""
    return recipe.rewriting(use_own_pooling)


def own_kernels(recipe: Recipe, options: Options) -> Recipe:
    """Use Lanework's kernels. Their rewrite goes first, because its patterns match the step as it was recorded."""
    kernels_first = replace(recipe, rewrites=(use_own_kernels, use_own_memsets))
    return _with_own_updates(kernels_first.rewriting(*recipe.rewrites, benchmark_slow_convolutions))


def _with_own_updates(recipe: Recipe) -> Recipe:
    """Use Lanework's optimizer kernels, and leave `update_early` to handle the updates that they do not cover.

    Those kernels also run early, so a schedule without early updates keeps PyTorch's optimizer.
    """
    if update_early not in recipe.rewrites:
        return recipe
    return recipe.without(update_early).rewriting(use_own_updates, update_early)


def bucketed_casts(recipe: Recipe, options: Options) -> Recipe:
    """Cast weights and their gradients in buckets."""
    return recipe.rewriting(bucket_casts)


def partitioned(recipe: Recipe, options: Options) -> Recipe:
    """Reserve a share of the SMs for lane 0."""
    return replace(recipe, sm_share=options.sm_share)


def by_hand(recipe: Recipe, options: Options) -> Recipe:
    """Place the operations as the user's --plan says."""
    plan = HandPlan.parse(options.plan or "", MAX_LANES)
    return replace(recipe, place=partial(as_written, written=plan))


def fastest_alone(recipe: Recipe, options: Options) -> Recipe:
    """Give each convolution the cuDNN algorithm that is fastest when it runs alone."""
    tune = partial(choose_algorithms, budget_mib=options.workspace_mib, together=False)
    return replace(recipe, tune=tune)


def fastest_together(recipe: Recipe, options: Options) -> Recipe:
    """Give overlapping convolutions the cuDNN algorithms that are fastest side by side."""
    tune = partial(choose_algorithms, budget_mib=options.workspace_mib, together=True)
    return replace(recipe, tune=tune)
