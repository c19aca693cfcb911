"""A schedule is a recipe: how to record the step, how to rewrite the tape, how to place it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module

from ..planning.graph import Graph
from ..planning.placement import one_lane
from ..planning.plan import Plan
from ..tape.tape import Tape
from . import parts_of

Rewrite = Callable[[Tape], Tape]


@dataclass(frozen=True)
class Options:
    lanes: int | None  # None lets each schedule choose.
    fragments: int


@dataclass(frozen=True)
class Recipe:
    fragments: int = 1
    rewrites: tuple[Rewrite, ...] = ()
    place: Callable[[Graph], Plan] = one_lane

    def rewriting(self, *rewrites: Rewrite) -> "Recipe":
        return replace(self, rewrites=tuple(dict.fromkeys((*self.rewrites, *rewrites))))


def recipe_for(name: str, options: Options) -> Recipe:
    """Each part of a composed name extends the recipe so far; the last one to place it wins."""
    recipe = Recipe()
    for part in parts_of(name):
        recipe = import_module(f".{part.module}", __package__).extend(recipe, options)
    return recipe
