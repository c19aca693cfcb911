"""The registry of schedules. It imports no torch, so the page can list them; their modules may."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import InputError, unknown_name

EAGER, BASELINE = "eager", "serial"


@dataclass(frozen=True)
class Schedule:
    module: str | None  # Holds `extend(recipe, options)`. Eager has none: it records nothing.
    summary: str
    uses_fragments: bool = False


SCHEDULES = {
    EAGER: Schedule(None, "The plain PyTorch loop, and the numerical reference."),
    BASELINE: Schedule("serial", "One lane, replayed without Python's overhead. The 1.00× of every speedup."),
    "branch-parallel": Schedule(
        "branch_parallel", "Branches, weight gradients and updates run beside the critical path."
    ),
    "pipelined": Schedule(
        "pipelined", "Stages of layers work on different fragments of the batch at once.", uses_fragments=True
    ),
}
DEFAULT_SCHEDULES = (EAGER, BASELINE, "branch-parallel", "pipelined")


def parts_of(name: str) -> list[Schedule]:
    """The schedules that a name such as `pipelined+branch-parallel` composes, in order."""
    parts = name.split("+")
    for part in parts:
        if part not in SCHEDULES:
            raise unknown_name("schedule", part, SCHEDULES)
    if len(parts) > 1 and ({EAGER, BASELINE} & set(parts) or len(set(parts)) < len(parts)):
        raise InputError(f"Cannot combine {name!r}: name each part once, and neither {EAGER} nor {BASELINE}.")
    return [SCHEDULES[part] for part in parts]


def uses_fragments(name: str) -> bool:
    return any(part.uses_fragments for part in parts_of(name))


def order_schedules(names: Iterable[str]) -> tuple[str, ...]:
    """Check the names, drop repeats, add the baseline, and put eager and the baseline first."""
    unique = list(dict.fromkeys([BASELINE, *(name.strip() for name in names if name.strip())]))
    for name in unique:
        parts_of(name)
    return tuple(sorted(unique, key=lambda name: name != EAGER))
