"""intra-layer: each expensive layer is split into parts, which run side by side and are then joined.

    lane 0   conv, first half ── join ─ norm ─ ··· ─ ∂conv, first half ── join ─ ···
    lane 1   conv, second half ┘                     ∂conv, second half ┘

∂ marks a backward pass. Nothing else overlaps, unless this is composed with a schedule that places the other work.
"""

from dataclasses import replace

from ..planning.placement import by_part, one_lane
from ..rewrites.layer_parts import cut_heavy_layers
from ..rewrites.split_gradients import split_weight_gradients
from .recipe import Options, Recipe

_DEFAULT_PARTS = 2


def extend(recipe: Recipe, options: Options) -> Recipe:
    """Split the expensive layers. Give each part a lane, unless an earlier schedule has already chosen a placement."""
    runs_alone = recipe.place is one_lane
    parts = options.parts or (options.asked_lanes if runs_alone else None) or _DEFAULT_PARTS
    recipe = recipe.rewriting(split_weight_gradients, cut_heavy_layers.given(parts))
    return replace(recipe, place=by_part if runs_alone else recipe.place)
