"""serial: the recorded step, unchanged, on one lane.

    lane 0   forward ─────── loss ─ backward ─────────────── update

On a GPU this is one CUDA graph, so launch overhead is almost zero. Whatever another schedule gains over it therefore
comes from that schedule's rewrites and overlap.
"""

from .recipe import Options, Recipe


def extend(recipe: Recipe, options: Options) -> Recipe:
    """Return the recipe unchanged: the default recipe is serial."""
    return recipe
