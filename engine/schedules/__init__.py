"""The registry of schedules. It imports no torch, so the page can list them; their modules may."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError, unknown_name

EAGER, BASELINE, AUTO = "eager", "serial", "auto"


@dataclass(frozen=True)
class Schedule:
    source: str | None  # `module` or `module:function`, which extends a recipe. Eager and auto have none.
    summary: str
    cuts_batch_by: Literal["fragments", "workers"] | None = None  # The setting that says into how many.
    needs_gpu: bool = False
    takes_away: str | None = None  # What an ablation learns the worth of from this.


SCHEDULES = {
    EAGER: Schedule(None, "The plain PyTorch loop, and the numerical reference."),
    BASELINE: Schedule("serial", "One lane, replayed without Python's overhead. The 1.00× of every speedup."),
    "branch-parallel": Schedule(
        "branch_parallel", "Branches, weight gradients and updates run beside the critical path."
    ),
    "pipelined": Schedule(
        "pipelined", "Stages of layers work on different fragments of the batch at once.", cuts_batch_by="fragments"
    ),
    "intra-layer": Schedule("intra_layer", "Each heavy layer is cut into parts that run side by side, and join."),
    "batch-parallel": Schedule(
        "batch_parallel", "Each worker takes a shard of the batch through the whole network.", cuts_batch_by="workers"
    ),
    "resource-aware": Schedule("resource_aware", "Compute-bound operations run beside memory-bound ones."),
    AUTO: Schedule(None, "Tries the others by measurement, and keeps the fastest that leaves the maths unchanged."),
}
MODIFIERS = {
    "no-priority": Schedule(
        "modifiers:no_priority", "No urgent lane, and no longest path first.", takes_away="critical-path priority"
    ),
    "no-split": Schedule(
        "modifiers:no_split", "A convolution's two gradients stay one operation.", takes_away="split weight gradients"
    ),
    "late-updates": Schedule("modifiers:late_updates", "One update, after all gradients.", takes_away="early updates"),
    "barriers": Schedule(
        "modifiers:barriers", "Where one lane needs another, all wait for all.", takes_away="events, not barriers"
    ),
    "fused": Schedule("modifiers:fused", "Inductor's fused kernels, for this schedule alone."),
    "own-pooling": Schedule("modifiers:own_pooling", "Lanework's kernels for channels-last pooling.", needs_gpu=True),
    "bucketed-casts": Schedule("modifiers:bucketed_casts", "Weights, and their gradients, are cast many at a time."),
    "partitioned": Schedule("modifiers:partitioned", "Lane 0 gets SMs of its own.", needs_gpu=True),
    "fastest-alone": Schedule(
        "modifiers:fastest_alone", "Each convolution gets the algorithm that is fastest alone.", needs_gpu=True
    ),
    "fastest-together": Schedule(
        "modifiers:fastest_together",
        "Convolutions that overlap get the algorithms that are fastest side by side.",
        needs_gpu=True,
    ),
}
DEFAULT_SCHEDULES = (EAGER, BASELINE, "branch-parallel", "pipelined")
_SWITCHES = [name for name, modifier in MODIFIERS.items() if modifier.takes_away]
ABLATION = ("branch-parallel", *(f"branch-parallel+{off}" for off in (*_SWITCHES, "+".join(_SWITCHES))))
_RIVALS = ({"pipelined", "batch-parallel"}, {"fastest-alone", "fastest-together"})


def parts_of(name: str) -> list[Schedule]:
    """What a name such as `pipelined+intra-layer+barriers` composes: the schedules in order, then the modifiers."""
    parts = name.split("+")
    for part in parts:
        if part not in SCHEDULES | MODIFIERS:
            raise unknown_name("schedule", part, SCHEDULES | MODIFIERS)
    if len(parts) > 1 and ({EAGER, BASELINE} & set(parts) or len(set(parts)) < len(parts)):
        raise InputError(f"Cannot combine {name!r}: name each part once, and neither {EAGER} nor {BASELINE}.")
    if AUTO in parts and set(parts) - {AUTO, "fused"}:
        raise InputError(f"Cannot combine {name!r}: {AUTO} chooses its own parts, and takes only +fused.")
    if rivals := next((pair for pair in _RIVALS if pair <= set(parts)), None):
        raise InputError(f"Cannot combine {name!r}: choose either {' or '.join(sorted(rivals))}.")
    if set(parts) <= set(MODIFIERS):
        raise InputError(f"{name} changes another schedule. Name that one first, as in branch-parallel+{name}.")
    return [table[part] for table in (SCHEDULES, MODIFIERS) for part in parts if part in table]


def needs_gpu(name: str) -> bool:
    return any(part.needs_gpu for part in parts_of(name))


def base_of(name: str) -> str:
    """The name without its modifiers."""
    return "+".join(part for part in name.split("+") if part not in MODIFIERS)


def order_schedules(names: Iterable[str]) -> tuple[str, ...]:
    """Check the names, drop repeats, add the baseline, and put eager and the baseline first."""
    unique = list(dict.fromkeys([BASELINE, *(name.strip() for name in names if name.strip())]))
    for name in unique:
        parts_of(name)
    return tuple(sorted(unique, key=lambda name: name != EAGER))
