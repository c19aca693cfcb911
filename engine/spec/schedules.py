"""The registry of schedules and modifiers, and the parser of their names.

    ScheduleSpec.parse("pipelined+barriers").splits_batch_by == "fragments"

This module does not import torch, so that a page can list the schedules. Their recipes are in engine/schedules.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError, unknown_name

EAGER = "eager"
BASELINE = "serial"
AUTO = "auto"
RESOURCE_AWARE = "resource-aware"
BRANCH_PARALLEL = "branch-parallel"
FUSED = "fused"
OWN_KERNELS = "own-kernels"
BY_HAND = "by-hand"


@dataclass(frozen=True)
class SearchCandidate:
    """One candidate in `auto`'s search.

    The time budget may run out at any point, so the likeliest gains have the lowest `order`.
    """

    order: int = 100
    cpu_only: bool = False
    composed_with: str | None = None  # Another schedule to compose it with, as in intra-layer+branch-parallel.


@dataclass(frozen=True)
class ScheduleComponent:
    """A schedule or a modifier: one of the words between the plus signs of a schedule's name."""

    # `module` or `module:function` in engine/schedules, which extends a recipe. `eager` and `auto` have none.
    source: str | None
    summary: str
    search_candidates: tuple[SearchCandidate, ...] = (SearchCandidate(),)  # Empty if `auto` does not try it.
    splits_batch_by: Literal["fragments", "workers"] | None = None  # The setting that gives the number of pieces.
    needs_gpu: bool = False
    chooses_algorithms: bool = False  # It times cuDNN's algorithms for each convolution, and needs cuDNN's frontend.
    included_in_own_kernels: bool = False  # +fused and +own-kernels already include it.
    disables: str | None = None  # The feature that it turns off, whose benefit an ablation then measures.
    simulated: bool = False  # The simulator can plan it again for other settings.
    staged: bool = False  # The simulator gives each stage a lane, instead of planning around the critical path.

    def excludes(self, other: "ScheduleComponent") -> bool:
        """Return whether the two cannot be in one schedule, because they do the same job."""
        both_cut_batch = self.splits_batch_by is not None and other.splits_batch_by is not None
        return both_cut_batch or (self.chooses_algorithms and other.chooses_algorithms)


SCHEDULES = {
    EAGER: ScheduleComponent(
        source=None, summary="The plain PyTorch loop, and the numerical reference.", search_candidates=()
    ),
    BASELINE: ScheduleComponent(
        source="serial",
        summary="One stream, replayed without Python's overhead. The baseline of every speedup.",
        search_candidates=(),
    ),
    BRANCH_PARALLEL: ScheduleComponent(
        source="branch_parallel",
        summary="Branches, weight gradients and updates run beside the critical path.",
        search_candidates=(),
        simulated=True,
    ),
    "pipelined": ScheduleComponent(
        source="pipelined",
        summary="Stages of layers work on different fragments of the batch at once.",
        search_candidates=(SearchCandidate(order=70), SearchCandidate(order=72, composed_with=BRANCH_PARALLEL)),
        splits_batch_by="fragments",
        simulated=True,
        staged=True,
    ),
    "intra-layer": ScheduleComponent(
        source="intra_layer",
        summary="Each expensive layer is split into parts that run side by side.",
        search_candidates=(),
    ),
    "batch-parallel": ScheduleComponent(
        source="batch_parallel",
        summary="Each worker takes a shard of the batch through the whole network.",
        search_candidates=(SearchCandidate(order=11, cpu_only=True), SearchCandidate(order=71)),
        splits_batch_by="workers",
    ),
    "resource-aware": ScheduleComponent(
        source="resource_aware",
        summary="Compute-bound operations run beside memory-bound ones.",
        search_candidates=(SearchCandidate(order=60),),
    ),
    AUTO: ScheduleComponent(
        source=None,
        summary="Measures the other schedules, and keeps the fastest that does not change the result.",
        search_candidates=(),
    ),
}
MODIFIERS = {
    "no-priority": ScheduleComponent(
        source="modifiers:no_priority",
        summary="No high-priority stream, and the longest path does not go first.",
        search_candidates=(SearchCandidate(order=31),),
        disables="critical-path priority",
    ),
    "no-split": ScheduleComponent(
        source="modifiers:no_split",
        summary="A convolution's input and weight gradients stay one operation.",
        search_candidates=(SearchCandidate(order=32),),
        simulated=True,
        disables="split weight gradients",
    ),
    "late-updates": ScheduleComponent(
        source="modifiers:late_updates",
        summary="One optimizer update, after all gradients.",
        search_candidates=(SearchCandidate(order=50),),
        simulated=True,
        disables="early updates",
    ),
    "barriers": ScheduleComponent(
        source="modifiers:barriers",
        summary="Wherever one stream needs another's result, all streams synchronize.",
        search_candidates=(),
        disables="events, not barriers",
    ),
    FUSED: ScheduleComponent(
        source="modifiers:fused",
        summary="Inductor's fused kernels, for this schedule only.",
        search_candidates=(),
        simulated=True,
    ),
    "own-pooling": ScheduleComponent(
        source="modifiers:own_pooling",
        summary="Lanework's kernels for channels-last pooling.",
        search_candidates=(SearchCandidate(order=10),),
        needs_gpu=True,
        included_in_own_kernels=True,
        simulated=True,
    ),
    OWN_KERNELS: ScheduleComponent(
        source="modifiers:own_kernels",
        summary="Lanework's kernels for normalization, activations, pooling, updates and more.",
        search_candidates=(),
        needs_gpu=True,
        simulated=True,
    ),
    "bucketed-casts": ScheduleComponent(
        source="modifiers:bucketed_casts",
        summary="Weights and their gradients are cast in buckets, with one kernel for many tensors.",
        search_candidates=(SearchCandidate(order=30),),
        included_in_own_kernels=True,
        simulated=True,
    ),
    "partitioned": ScheduleComponent(
        source="modifiers:partitioned",
        summary="Stream 0 gets its own share of the SMs.",
        search_candidates=(),
        needs_gpu=True,
    ),
    "fastest-alone": ScheduleComponent(
        source="modifiers:fastest_alone",
        summary="Each convolution gets the algorithm that is fastest alone.",
        search_candidates=(SearchCandidate(order=15),),
        needs_gpu=True,
        chooses_algorithms=True,
        simulated=True,
    ),
    "fastest-together": ScheduleComponent(
        source="modifiers:fastest_together",
        summary="Convolutions that overlap get the algorithms that are fastest side by side.",
        search_candidates=(SearchCandidate(order=80),),
        needs_gpu=True,
        chooses_algorithms=True,
        simulated=True,
    ),
    BY_HAND: ScheduleComponent(
        source="modifiers:by_hand", summary="The streams, order and waits that --plan gives.", search_candidates=()
    ),
}
DEFAULT_SCHEDULES = (EAGER, BASELINE, BRANCH_PARALLEL, "pipelined")
# The modifiers that each turn off one feature of branch-parallel.
ABLATION_MODIFIERS = tuple(name for name, modifier in MODIFIERS.items() if modifier.disables)
# branch-parallel as it is, then without each feature in turn, then without any.
ABLATION = (
    BRANCH_PARALLEL,
    *(f"{BRANCH_PARALLEL}+{switch}" for switch in ABLATION_MODIFIERS),
    "+".join([BRANCH_PARALLEL, *ABLATION_MODIFIERS]),
)
_UNKNOWN_PART = ScheduleComponent(source=None, summary="")
_TRY_OTHER_LANE_COUNTS = SearchCandidate(order=20)


@dataclass(frozen=True)
class ScheduleSpec:
    """A schedule's name, split at its plus signs. `str()` gives the name back."""

    words: tuple[str, ...]

    @classmethod
    def parse(cls, name: str) -> "ScheduleSpec":
        """Split any name, since a saved Run may hold one that this version lacks. `checked` validates it."""
        return cls(tuple(name.split("+")))

    def checked(self) -> "ScheduleSpec":
        """Return this spec, or raise an InputError that says why it cannot run."""
        name = str(self)
        words = set(self.words)
        for word in self.words:
            if word not in SCHEDULES | MODIFIERS:
                raise unknown_name("schedule", word, SCHEDULES | MODIFIERS)
        if len(words) < len(self.words):
            raise InputError(f"Cannot combine {name!r}: name each part only once.")
        if len(words) > 1 and words & {EAGER, BASELINE}:
            raise InputError(f"Cannot combine {name!r}: {EAGER} and {BASELINE} can only be used alone.")
        if AUTO in words and words - {AUTO, FUSED, OWN_KERNELS}:
            raise InputError(
                f"Cannot combine {name!r}: {AUTO} chooses its own parts, and takes only +{FUSED} and +{OWN_KERNELS}."
            )
        for word in sorted(words):
            if conflicts := self._conflicts_with(word):
                raise InputError(f"Cannot combine {name!r}: choose either {word} or {conflicts[0]}.")
        if not self.base.words:
            raise InputError(f"{name} modifies another schedule. Name that one first, as in branch-parallel+{name}.")
        return self

    def require_device(self, device_type: str) -> None:
        """Raise InputError if the schedule cannot run on this type of device."""
        if device_type != "cuda" and any(part.needs_gpu for part in self.parts):
            raise InputError(f"{self} needs a GPU, and this step would run on the CPU.")

    def __str__(self) -> str:
        return "+".join(self.words)

    def __contains__(self, word: str) -> bool:
        return word in self.words

    @property
    def base(self) -> "ScheduleSpec":
        """This spec without its modifiers."""
        return self.without(*MODIFIERS)

    @property
    def modifiers(self) -> tuple[str, ...]:
        return tuple(word for word in self.words if word in MODIFIERS)

    @property
    def parts(self) -> list[ScheduleComponent]:
        """The registry's entries, in the order in which they extend a recipe: schedules first, then modifiers."""
        return [_part(word) for word in (*self.base.words, *self.modifiers)]

    @property
    def known(self) -> "ScheduleSpec":
        """This spec without the words that are not in the registry."""
        return self.without(*(word for word in self.words if _part(word) is _UNKNOWN_PART))

    @property
    def splits_batch_by(self) -> str | None:
        """The setting that says how many pieces the batch is split into, or None if it stays whole."""
        return next((part.splits_batch_by for part in self.parts if part.splits_batch_by), None)

    def without(self, *words: str) -> "ScheduleSpec":
        return ScheduleSpec(tuple(word for word in self.words if word not in words))

    def plus(self, word: str, composed_with: str | None = None) -> "ScheduleSpec":
        """Return this spec with `word` added.

        A modifier goes last, and replaces any that it conflicts with. A schedule replaces the current schedules, and
        is composed with `composed_with` if that is given.
        """
        if word in MODIFIERS:
            remaining = self.without(word, *self._conflicts_with(word))
            return ScheduleSpec((*remaining.words, word))
        schedules = (word, composed_with) if composed_with else (word,)
        return ScheduleSpec((*schedules, *self.modifiers))

    def _conflicts_with(self, word: str) -> list[str]:
        return [other for other in self.words if other != word and _part(word).excludes(_part(other))]


def _part(word: str) -> ScheduleComponent:
    return SCHEDULES.get(word) or MODIFIERS.get(word) or _UNKNOWN_PART


def search_candidates_in_order() -> list[tuple[SearchCandidate, str, ScheduleComponent | None]]:
    """Return `auto`'s candidates in order, each with its name and part. The one with no part varies the lane count."""
    candidates: list[tuple[SearchCandidate, str, ScheduleComponent | None]] = []
    for name, part in (SCHEDULES | MODIFIERS).items():
        candidates += [(candidate, name, part) for candidate in part.search_candidates]
    candidates.append((_TRY_OTHER_LANE_COUNTS, "lanes", None))
    return sorted(candidates, key=lambda entry: entry[0].order)


def order_schedules(names: Iterable[str]) -> tuple[str, ...]:
    """Check the names, drop repeats, add the baseline, and put eager and the baseline first."""
    given = [name.strip() for name in names if name.strip()]
    unique = list(dict.fromkeys([BASELINE, *given]))
    for name in unique:
        ScheduleSpec.parse(name).checked()
    return tuple(sorted(unique, key=lambda name: name != EAGER))
