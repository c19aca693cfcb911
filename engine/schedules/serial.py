"""serial: the recorded step, unchanged, on one lane.

    lane 0   forward ─────── loss ─ backward ─────────────── update

On a GPU this is one CUDA graph, so launching costs next to nothing. What another
schedule gains over it comes from its rewrites and its overlap alone.
"""

from .recipe import Options, Recipe


def extend(recipe: Recipe, options: Options) -> Recipe:
    return recipe
