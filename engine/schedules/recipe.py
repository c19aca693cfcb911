"""A schedule is a recipe: how to record the step, how to rewrite the tape, how to place it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module

import torch

from ..device import ranks
from ..planning.graph import Graph
from ..planning.placement import ALL_ON, Placement, Switches, one_lane
from ..planning.plan import Plan
from ..runs.run import Algorithms
from ..spec.schedules import ScheduleSpec
from ..spec.settings import MAX_WORKERS, Settings
from ..tape.tape import Tape

Rewrite = Callable[[Tape], Tape]
Tuning = Callable[[Tape, Graph, Plan], tuple[Tape, Algorithms]]  # It may change kernels, but not the graph.

_GPU_WORKERS = 2


@dataclass(frozen=True)
class Options:
    """The settings, with the defaults that depend on the device."""

    settings: Settings
    device: torch.device

    @property
    def lanes(self) -> int | None:
        """None lets each schedule choose."""
        if self.settings.lanes is None and self.device.type == "cpu":
            return min(max(torch.get_num_threads(), 2), 4)
        return self.settings.lanes

    @property
    def workers(self) -> int:
        usual = _GPU_WORKERS if self.device.type == "cuda" else min(max(torch.get_num_threads(), 2), MAX_WORKERS)
        return self.settings.workers or min(usual, self.settings.batch // ranks.count())


@dataclass(frozen=True)
class Recipe:
    fragments: int = 1
    fused: bool = False
    rewrites: tuple[Rewrite, ...] = ()
    place: Placement = one_lane
    switches: Switches = ALL_ON
    tune: Tuning | None = None
    sm_share: float | None = None
    new_kernels: bool = False  # It runs other kernels than eager does, which round in other ways.

    def rewriting(self, *rewrites: Rewrite) -> "Recipe":
        return replace(self, rewrites=tuple(dict.fromkeys((*self.rewrites, *rewrites))))

    def without(self, rewrite: Rewrite) -> "Recipe":
        return replace(self, rewrites=tuple(other for other in self.rewrites if other is not rewrite))


def recipe_for(name: str, options: Options) -> Recipe:
    """Each part of a composed name extends the recipe so far; the last one to place it wins."""
    recipe = Recipe()
    for part in ScheduleSpec.parse(name).parts:
        module, _, function = (part.source or "").partition(":")
        recipe = getattr(import_module(f".{module}", __package__), function or "extend")(recipe, options)
    return recipe
