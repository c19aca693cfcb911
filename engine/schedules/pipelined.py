"""pipelined: the batch is split into fragments and the layers into stages, with one lane per stage.

    lane 0 (first layers)   F0 F1 F2 ·· ·· ·· B0 ·· B1 ·· B2 update
    lane 1                  ·· F0 F1 F2 ·· B0 ·· B1 ·· B2 update
    lane 2 (last layers)    ·· ·· F0 B0 F1 B1 F2 B2 update

F is a fragment's forward pass, and B is its backward pass. The gaps are pipeline bubbles, and weight gradients are
delayed to fill them. Gradients accumulate in fragment order, and there is one update per batch.

With --accumulate, the fragments are the micro-batches that every schedule already has. Nothing is split further, so
the result equals serial's. planning/in_flight.py limits how many micro-batches are in progress at once.
"""

from dataclasses import replace
from functools import partial

from ..planning.placement import by_stage
from ..rewrites.early_updates import update_early
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe

DEFAULT_STAGES = 6


def extend(recipe: Recipe, options: Options) -> Recipe:
    """Split the batch into fragments, and give each stage of layers a lane."""
    place = partial(by_stage, lanes=options.lanes or DEFAULT_STAGES)
    rewritten = recipe.rewriting(split_weight_gradients, update_early)
    return replace(rewritten, fragments=options.fragments, place=place)
