"""pipelined: the batch in fragments, the layers in stages, and a lane a stage.

    lane 0 (first layers)   F0 F1 F2 ·· ·· ·· B0 ·· B1 ·· B2 update
    lane 1                  ·· F0 F1 F2 ·· B0 ·· B1 ·· B2 update
    lane 2 (last layers)    ·· ·· F0 B0 F1 B1 F2 B2 update

F is a fragment's forward pass and B its backward. The gaps are bubbles; weight gradients
are put off to fill them. Gradients add up in fragment order, for one update a batch.

With --accumulate, the fragments are the micro-batches that every schedule has, so nothing is cut
further and the maths is serial's. planning/in_flight.py limits how many are under way.
"""

from dataclasses import replace
from functools import partial

from ..planning.placement import by_stage
from ..rewrites.early_updates import update_early
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe

DEFAULT_STAGES = 6


def extend(recipe: Recipe, options: Options) -> Recipe:
    place = partial(by_stage, lanes=options.lanes or DEFAULT_STAGES)
    rewritten = recipe.rewriting(split_weight_gradients, update_early)
    return replace(rewritten, fragments=options.fragments, place=place)
