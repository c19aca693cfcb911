"""A Run for the workbench, from the replay of a user's own step. Each time is that of a whole call."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields

from torch.optim.lr_scheduler import LRScheduler

from ..capture.collectives import is_collective
from ..compiler.compiled_step import CompiledStep
from ..device import ranks
from ..experiment.alone import Measured, start, watch_steadily
from ..experiment.side_by_side import compare
from ..runs.run import Check, Run, ScheduleResult, WorkloadFacts
from ..runtime.executor import Executor, LaunchHook
from ..schedules.recipe import Options
from ..spec.schedules import BASELINE, EAGER, ScheduleSpec
from ..spec.settings import Settings
from .observation import REFERENCE, by_way_of
from .real_call import RealCall
from .replay import Replay
from .segment_step import bare

_NOTE = (
    "This is a step wrapped by accelerate. The times include its optimizer. Those of the replays leave out the guards, "
    "and copying the arguments and results."
)
_ITSELF = Check(passed=True, bit_identical=True, message=f"This is {REFERENCE} itself.", reference=REFERENCE)


class _CallExecutor(Executor):
    """Every segment and host call in turn, but for the schedulers. Only `unasked` is traced."""

    def __init__(self, replay: Replay, segments: Sequence[CompiledStep | None], shown: int) -> None:
        with ExitStack() as stack:
            self._executors = [stack.enter_context(one.start()) if one else None for one in segments]
            self._stack = stack.pop_all()
        self._replay, self._shown = replay, shown
        self.cores_per_lane = self.unasked.cores_per_lane

    @property
    def unasked(self) -> Executor:
        executor = self._executors[self._shown]
        assert executor
        return executor

    def step(self) -> None:
        guesses = self._replay.call.answers.guesses
        self._replay.program.run(self._executors, lambda made: [made[view].item() for view in guesses], (LRScheduler,))

    def close(self) -> None:
        self._stack.close()


@dataclass(frozen=True, kw_only=True)
class _WholeCall(CompiledStep):
    """It describes the largest segment, and runs them all."""

    replay: Replay
    segments: tuple[CompiledStep | None, ...]
    shown: int

    @classmethod
    def of(cls, replay: Replay, segments: Sequence[CompiledStep | None], shown: int) -> "_WholeCall":
        own = {field.name: getattr(segments[shown], field.name) for field in fields(CompiledStep)}
        return cls(**own, replay=replay, segments=tuple(segments), shown=shown)

    def start(self, before_launch: LaunchHook | None = None) -> Executor:
        return _CallExecutor(self.replay, self.segments, self.shown)

    def on_one_lane(self) -> CompiledStep:
        return self.of(self.replay, [one and one.on_one_lane() for one in self.segments], self.shown)


def measure_replay(replay: Replay, settings: Settings, losses: Sequence[float | None]) -> Run:
    """It leaves the weights, the optimizers and the random state as they were."""
    shown, largest = max(
        ((index, one) for index, one in enumerate(replay.scheduled) if one),
        key=lambda pair: len(pair[1].compiled.tape.operations),
    )
    step, name, tape = RealCall(replay), settings.schedules[-1], largest.compiled.tape
    with bare(step.device), ranks.alone(), step.undone() as why_no_eager:
        options = Options.of(settings, step.device)
        baseline = ScheduleSpec((BASELINE,))
        serial = [one.compiler.compile(baseline, options) if one else None for one in replay.scheduled]
        checks = []
        for compiled in filter(None, serial):
            with compiled.start() as executor:
                checks.append(compiled.check(executor))
        every: dict[str, tuple[CompiledStep | None, dict[str, object]]] = {}
        if not why_no_eager:
            every[EAGER] = None, {"check": _ITSELF}
        every[BASELINE] = _WholeCall.of(replay, serial, shown), {"check": by_way_of(replay.recorded, checks)}
        own = _WholeCall.of(replay, [one.compiled if one else None for one in replay.scheduled], shown)
        maths = {"same_maths": own.maths_note is None, "maths_note": own.maths_note}
        every[name] = own, {"losses": losses, "setup_s": largest.setup_s, "check": replay.check} | maths
        schedules = []
        for schedule, (whole, facts) in every.items():
            with start(step, whole) as executor:
                facts |= (whole.facts() if whole else {}) | watch_steadily(step, executor, profile=True)
            schedules.append(Measured(ScheduleResult.model_validate(facts | {"schedule": schedule}), whole))
        *_, comparison = compare(step, schedules, {}, lambda done, doing: None, profile=True)
        workload = WorkloadFacts(
            parameters=sum(layer.parameters for layer in tape.layers),
            input_shapes=tuple(tuple(tensor.shape[1:]) for tensor in replay.case.inputs if tensor.dim() > 1),
            data="the program's own",
            synthetic=False,
            held_out_samples=0,
            layers=tape.layers,
        )
        return comparison.as_run(step, settings, _notes(replay, why_no_eager), workload=workload, wrapped=True)


def _notes(replay: Replay, why_no_eager: str | None) -> list[str]:
    notes = [_NOTE, *replay.remarks()]
    if replay.program.left_on_host:
        notes.append("The replays' timelines and plans leave out what steps on the host.")
    if (count := sum(map(bool, replay.scheduled))) > 1:
        notes.append(f"It has {count} stretches between host calls. The timelines and plans show the largest.")
    if any(is_collective(operation.operator) for operation in replay.call.tape.operations):
        notes.append("It was timed on this rank alone, so the times leave out its all-reduces.")
    return notes + ([f"{EAGER} was not timed, because {why_no_eager}."] if why_no_eager else [])
