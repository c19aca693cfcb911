"""Describes each schedule for its card: what it does in a line, a sketch of that, and its headline figures."""

from collections.abc import Sequence
from dataclasses import dataclass

from lanework.engine.analysis import speedup
from lanework.engine.analysis.gains import rewrites_of
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.spec.schedules import AUTO, BASELINE, BRANCH_PARALLEL, EAGER, MODIFIERS, SCHEDULES, ScheduleSpec

# One string for each stream, and one character for each moment. A letter is a bar, and a capital is a paler one.
_SKETCHES = {
    EAGER: ("a..b..c..d..",),
    BASELINE: ("aabbccddeeff",),
    BRANCH_PARALLEL: ("aabbff......", "..cc........", "..dde......."),
    "pipelined": ("aaAA........", "..bbBB......", "....ccCC...."),
    "intra-layer": ("aa.cc.ee....", "aa.cc.ee....", "aa.cc.ee...."),
    "batch-parallel": ("aabbccd.....", "AABBCC......"),
    "resource-aware": ("aaabbbcc....", "AABBCCC....."),
}
_DESCRIPTIONS = {
    EAGER: "Plain PyTorch: Python launches one kernel at a time.",
    BASELINE: "Replays the recorded step without Python, on one stream.",
    BRANCH_PARALLEL: "Runs independent kernels side by side, on several streams.",
    "pipelined": "Cuts the batch into fragments, which follow each other through the layers.",
}


@dataclass(frozen=True)
class SketchBar:
    row: int
    start: int
    length: int
    pale: bool


@dataclass(frozen=True)
class ScheduleCard:
    result: ScheduleResult
    title: str
    description: str
    sketch: Sequence[SketchBar]
    factors: speedup.Factors
    rewrites: str  # What `factors.rewrites` comes from.
    samples_per_s: float


def schedule_cards(run: Run) -> list[ScheduleCard]:
    """Return a card for each of the run's results."""
    cards = []
    for result in run.results:
        is_script = run.profiled and result.schedule == EAGER
        description = describe(result.spec, on_cpu=run.device.type == "cpu")
        cards.append(
            ScheduleCard(
                result=result,
                title="the script" if is_script else speedup.title_of(result),
                description="As it runs today, including its wait for data." if is_script else description,
                sketch=sketch_of(result.effective_spec),
                factors=speedup.factors(run, result),
                rewrites=rewrites_of(result),
                samples_per_s=speedup.samples_per_second(run, result),
            )
        )
    return cards


def describe(spec: ScheduleSpec, *, on_cpu: bool) -> str:
    """Say what a schedule does. A modified schedule is described by its modifiers."""
    known = spec.known
    if len(known.modifiers) > 2:
        return f"{known.base}, with {len(known.modifiers)} modifiers together."
    if known.modifiers and AUTO not in known:
        return " ".join([f"As {known.base}.", *(MODIFIERS[word].summary for word in known.modifiers)])
    if len(known.base.words) > 1:
        return f"Combines {' with '.join(known.base.words)}."
    text = " ".join(_DESCRIPTIONS.get(word) or SCHEDULES[word].summary for word in known.base.words)
    return text.replace("kernel", "operation").replace("stream", "thread") if on_cpu else text


def sketch_of(spec: ScheduleSpec) -> list[SketchBar]:
    """Return the bars of a small timeline that shows a schedule's idea. They are not measurements."""
    rows = next((_SKETCHES[word] for word in spec.words if word in _SKETCHES), _SKETCHES[BRANCH_PARALLEL])
    return [
        SketchBar(row=row, start=moments.index(letter), length=moments.count(letter), pale=letter.isupper())
        for row, moments in enumerate(rows)
        for letter in sorted(set(moments) - {"."})
    ]
