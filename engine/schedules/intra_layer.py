"""intra-layer: each heavy layer is cut into parts, which run side by side and join.

    lane 0   conv, first half ── join ─ norm ─ ··· ─ ∂conv, first half ── join ─ ···
    lane 1   conv, second half ┘                     ∂conv, second half ┘

Nothing else overlaps, unless it is composed with a schedule that places the rest.
"""

from dataclasses import replace

from ..planning.placement import by_part, one_lane
from ..rewrites.layer_parts import cut_heavy_layers
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe

DEFAULT_PARTS = 2


def extend(recipe: Recipe, options: Options) -> Recipe:
    alone = recipe.place is one_lane
    parts = options.parts or (options.asked_lanes if alone else None) or DEFAULT_PARTS
    recipe = recipe.rewriting(split_weight_gradients, cut_heavy_layers.given(parts))
    return replace(recipe, place=by_part if alone else recipe.place)
