"""The registry of schedules, and the one parser of their names.

    ScheduleSpec.parse("pipelined+barriers").cuts_batch_by == "fragments"

It imports no torch, so that a page can list the schedules. Their recipes are in engine/schedules.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError, unknown_name

EAGER, BASELINE, AUTO, FUSED = "eager", "serial", "auto", "fused"
BRANCH_PARALLEL, BY_HAND, OWN_KERNELS = "branch-parallel", "by-hand", "own-kernels"


@dataclass(frozen=True)
class Try:
    """A place in auto's search. The budget may end at any point, so the likeliest gains have the lowest `order`."""

    order: int = 100
    cpu_only: bool = False
    placed_by: str | None = None  # Another schedule to compose it with, as in intra-layer+branch-parallel.


@dataclass(frozen=True)
class Part:
    """A schedule or a modifier: one of the words between the pluses of a name."""

    source: str | None  # `module` or `module:function`, which extends a recipe. Eager and auto have none.
    summary: str
    tries: tuple[Try, ...] = (Try(),)
    cuts_batch_by: Literal["fragments", "workers"] | None = None  # The setting that says into how many.
    needs_gpu: bool = False
    chooses_algorithms: bool = False  # That takes a moment for each convolution, and needs cuDNN's frontend.
    within_own_kernels: bool = False  # A schedule that is fused, or has Lanework's kernels, has it already.
    takes_away: str | None = None  # What an ablation learns the worth of from this.
    simulated: bool = False  # The simulator can plan it anew,
    staged: bool = False  # with a lane a stage, rather than around the critical path.

    def excludes(self, other: "Part") -> bool:
        return bool(self.cuts_batch_by and other.cuts_batch_by) or (
            self.chooses_algorithms and other.chooses_algorithms
        )


# fmt: off
SCHEDULES = {
    EAGER: Part(None, "The plain PyTorch loop, and the numerical reference.", ()),
    BASELINE: Part("serial", "One lane, replayed without Python's overhead. The 1.00× of every speedup.", ()),
    BRANCH_PARALLEL: Part("branch_parallel", "Branches, weight gradients and updates run beside the critical path.",
        (), simulated=True),
    "pipelined": Part("pipelined", "Stages of layers work on different fragments of the batch at once.",
        (Try(70), Try(72, placed_by=BRANCH_PARALLEL)), cuts_batch_by="fragments", simulated=True, staged=True),
    "intra-layer": Part("intra_layer", "Each heavy layer is cut into parts that run side by side, and join.", ()),
    "batch-parallel": Part("batch_parallel", "Each worker takes a shard of the batch through the whole network.",
        (Try(11, cpu_only=True), Try(71)), cuts_batch_by="workers"),
    "resource-aware": Part("resource_aware", "Compute-bound operations run beside memory-bound ones.", (Try(60),)),
    AUTO: Part(None, "Tries the others by measurement, and keeps the fastest that leaves the maths unchanged.", ()),
}
MODIFIERS = {
    "no-priority": Part("modifiers:no_priority", "No urgent lane, and no longest path first.",
        (Try(31),), takes_away="critical-path priority"),
    "no-split": Part("modifiers:no_split", "A convolution's two gradients stay one operation.",
        (Try(32),), simulated=True, takes_away="split weight gradients"),
    "late-updates": Part("modifiers:late_updates", "One update, after all gradients.",
        (Try(50),), simulated=True, takes_away="early updates"),
    "barriers": Part("modifiers:barriers", "Where one lane needs another, all wait for all.",
        (), takes_away="events, not barriers"),
    FUSED: Part("modifiers:fused", "Inductor's fused kernels, for this schedule alone.", (), simulated=True),
    "own-pooling": Part("modifiers:own_pooling", "Lanework's kernels for channels-last pooling.",
        (Try(10),), needs_gpu=True, within_own_kernels=True, simulated=True),
    OWN_KERNELS: Part("modifiers:own_kernels", "Lanework's kernels for norms, activations, pooling, updates and more.",
        (), needs_gpu=True, simulated=True),
    "bucketed-casts": Part("modifiers:bucketed_casts", "Weights, and their gradients, are cast many at a time.",
        (Try(30),), within_own_kernels=True, simulated=True),
    "partitioned": Part("modifiers:partitioned", "Lane 0 gets SMs of its own.", (), needs_gpu=True),
    "fastest-alone": Part("modifiers:fastest_alone", "Each convolution gets the algorithm that is fastest alone.",
        (Try(15),), needs_gpu=True, chooses_algorithms=True, simulated=True),
    "fastest-together": Part("modifiers:fastest_together",
        "Convolutions that overlap get the algorithms that are fastest side by side.",
        (Try(80),), needs_gpu=True, chooses_algorithms=True, simulated=True),
    BY_HAND: Part("modifiers:by_hand", "The lanes, order and waits that --plan gives.", ()),
}
# fmt: on
DEFAULT_SCHEDULES = (EAGER, BASELINE, BRANCH_PARALLEL, "pipelined")
SWITCHES = tuple(name for name, modifier in MODIFIERS.items() if modifier.takes_away)
ABLATION = (BRANCH_PARALLEL, *(f"{BRANCH_PARALLEL}+{off}" for off in (*SWITCHES, "+".join(SWITCHES))))
_UNKNOWN = Part(None, "")


@dataclass(frozen=True)
class ScheduleSpec:
    """A schedule's name, taken apart. `str()` gives the name back."""

    words: tuple[str, ...]

    @classmethod
    def parse(cls, name: str) -> "ScheduleSpec":
        """Any name will do, since a saved Run may hold one that this version lacks. See `checked`."""
        return cls(tuple(name.split("+")))

    def checked(self) -> "ScheduleSpec":
        """Itself, or an InputError that says why it cannot run."""
        name, words = str(self), set(self.words)
        if unknown := [word for word in self.words if word not in SCHEDULES | MODIFIERS]:
            raise unknown_name("schedule", unknown[0], SCHEDULES | MODIFIERS)
        if len(self.words) > 1 and ({EAGER, BASELINE} & words or len(words) < len(self.words)):
            raise InputError(f"Cannot combine {name!r}: name each part once, and neither {EAGER} nor {BASELINE}.")
        if AUTO in words and words - {AUTO, FUSED, OWN_KERNELS}:
            raise InputError(
                f"Cannot combine {name!r}: {AUTO} chooses its own parts, and takes only +{FUSED} and +{OWN_KERNELS}."
            )
        for word in sorted(words):
            if rivals := self._rivals_of(word):
                raise InputError(f"Cannot combine {name!r}: choose either {word} or {rivals[0]}.")
        if not self.base.words:
            raise InputError(f"{name} changes another schedule. Name that one first, as in branch-parallel+{name}.")
        return self

    def require_device(self, kind: str) -> None:
        if kind != "cuda" and any(part.needs_gpu for part in self.parts):
            raise InputError(f"{self} needs a GPU, and this step would run on the CPU.")

    def __str__(self) -> str:
        return "+".join(self.words)

    def __contains__(self, word: str) -> bool:
        return word in self.words

    @property
    def base(self) -> "ScheduleSpec":
        """The same without its modifiers."""
        return self.without(*MODIFIERS)

    @property
    def modifiers(self) -> tuple[str, ...]:
        return tuple(word for word in self.words if word in MODIFIERS)

    @property
    def parts(self) -> list[Part]:
        """In the order that they extend a recipe: the schedules, then the modifiers."""
        return [_part(word) for word in (*self.base.words, *self.modifiers)]

    @property
    def known(self) -> "ScheduleSpec":
        return self.without(*(word for word in self.words if _part(word) is _UNKNOWN))

    @property
    def cuts_batch_by(self) -> str | None:
        return next((part.cuts_batch_by for part in self.parts if part.cuts_batch_by), None)

    def without(self, *words: str) -> "ScheduleSpec":
        return ScheduleSpec(tuple(word for word in self.words if word not in words))

    def plus(self, word: str, placed_by: str | None = None) -> "ScheduleSpec":
        """A modifier comes last, in place of any that it excludes. A schedule takes the place of those so far."""
        if word in MODIFIERS:
            return ScheduleSpec((*self.without(word, *self._rivals_of(word)).words, word))
        return ScheduleSpec((word, *filter(None, [placed_by]), *self.modifiers))

    def _rivals_of(self, word: str) -> list[str]:
        return [other for other in self.words if other != word and _part(word).excludes(_part(other))]


def _part(word: str) -> Part:
    return SCHEDULES.get(word) or MODIFIERS.get(word) or _UNKNOWN


def tries_in_order() -> list[tuple[Try, str, Part | None]]:
    """The entry with no part stands for trying other lane counts."""
    tries = [(one, name, part) for name, part in (SCHEDULES | MODIFIERS).items() for one in part.tries]
    return sorted([*tries, (Try(20), "lanes", None)], key=lambda entry: entry[0].order)


def order_schedules(names: Iterable[str]) -> tuple[str, ...]:
    """Check the names, drop repeats, add the baseline, and put eager and the baseline first."""
    unique = list(dict.fromkeys([BASELINE, *(name.strip() for name in names if name.strip())]))
    for name in unique:
        ScheduleSpec.parse(name).checked()
    return tuple(sorted(unique, key=lambda name: name != EAGER))
