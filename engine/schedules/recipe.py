"""A schedule is a recipe: how to record the step, how to rewrite the tape, how to place it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import torch

from ..device import ranks
from ..planning.graph import Graph
from ..planning.in_flight import limit_in_flight
from ..planning.placement import ALL_ON, Placement, Switches, one_lane
from ..planning.plan import Plan
from ..rewrites.rewrite import Rewrite
from ..rewrites.slow_convolutions import benchmark_slow_convolutions
from ..runs.run import Algorithms
from ..spec.schedules import ScheduleSpec
from ..spec.settings import MAX_WORKERS, Settings
from ..tape.tape import Tape

Tuning = Callable[[Tape, Graph, Plan], tuple[Tape, Algorithms]]  # May change kernels, but not the graph.

_GPU_WORKERS = 2


@dataclass(frozen=True)
class Options:
    """The options of `Compiler.compile`. `Settings` describes those that come from it."""

    device: torch.device
    asked_lanes: int | None
    fragments: int
    parts: int | None
    workers: int
    sm_share: float
    workspace_mib: float
    fuse: bool
    budget_s: float | None
    accumulate: int = 1
    in_flight: int = 2
    plan: str | None = None
    keep_gradients: bool = True  # If false, nothing reads the gradients after a step, so they need not be stored.
    searches_briefly: bool = False  # For a script that must repay the search, and has little memory to spare.
    measures_peaks: bool = True  # The GPU's peak rates tell what bounds an operation, but take 600 MiB to measure.
    exclusive_device: bool = False  # No other CUDA graph is alive, so cuBLAS's workspaces may be freed.
    unfused_layers: tuple[str, ...] = ()  # They keep PyTorch's kernels. One Compiler must always get the same.

    @classmethod
    def of(cls, settings: Settings, device: torch.device) -> "Options":
        default_workers = _GPU_WORKERS if device.type == "cuda" else min(max(torch.get_num_threads(), 2), MAX_WORKERS)
        workers = settings.workers or min(default_workers, settings.batch // ranks.world_size())
        if settings.accumulate > 1:
            workers = min(workers, settings.accumulate)
        return cls(
            device=device,
            asked_lanes=settings.lanes,
            fragments=settings.fragments,
            parts=settings.parts,
            workers=workers,
            sm_share=settings.sm_share,
            workspace_mib=settings.workspace,
            fuse=settings.fuse,
            budget_s=settings.budget,
            accumulate=settings.accumulate,
            in_flight=settings.in_flight,
            plan=settings.plan,
        )

    @property
    def lanes(self) -> int | None:
        """The number of lanes to use, or None to let each schedule choose."""
        if self.asked_lanes is None and self.device.type == "cpu":
            return min(max(torch.get_num_threads(), 2), 4)
        return self.asked_lanes


@dataclass(frozen=True)
class Recipe:
    fragments: int = 1
    fused: bool = False
    rewrites: tuple[Rewrite, ...] = ()
    place: Placement = one_lane
    switches: Switches = ALL_ON
    tune: Tuning | None = None
    sm_share: float | None = None
    limit: Callable[[Graph], Graph] | None = None  # Adds the edges that limit how many micro-batches are in flight.

    @property
    def changes_rounding(self) -> bool:
        """Whether it may run other kernels than eager does. Even a library that is given fewer SMs may do so."""
        return bool(self.fused or self.tune or self.sm_share or any(r.changes_rounding for r in self.rewrites))

    def rewriting(self, *rewrites: Rewrite) -> "Recipe":
        return replace(self, rewrites=tuple(dict.fromkeys((*self.rewrites, *rewrites))))

    def without(self, rewrite: Rewrite) -> "Recipe":
        return replace(self, rewrites=tuple(other for other in self.rewrites if other != rewrite))


def recipe_for(spec: ScheduleSpec, options: Options) -> Recipe:
    """Return a schedule's recipe. Each part of a composed name extends it, and the last to set a placement wins."""
    recipe = Recipe()
    for part in spec.parts:
        module, _, function = (part.source or "").partition(":")
        recipe = getattr(import_module(f".{module}", __package__), function or "extend")(recipe, options)
    if recipe.tune or recipe.sm_share:  # Those choose algorithms themselves, or run on fewer SMs than were timed.
        recipe = recipe.without(benchmark_slow_convolutions)
    if options.accumulate == 1 or recipe.place is one_lane:
        return recipe
    # The step is in micro-batches already. They are the fragments, or the shards that the workers take in turn.
    max_in_flight = options.workers if spec.splits_batch_by == "workers" else options.in_flight
    return replace(recipe, fragments=1, limit=partial(limit_in_flight, limit=max_in_flight))
