"""A recorded step that a student schedules by hand, and what follows from each plan that they try."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ..errors import DeadlockError
from ..planning.by_hand import as_written, with_needed_waits, written_form
from ..planning.graph import Access, Graph, Task, build_graph
from ..planning.races import Race, races_in
from ..runs.run import Record, Run, ScheduleResult
from ..spec.hand_plan import HandPlan
from ..spec.schedules import BY_HAND
from ..spec.settings import Settings
from .paths import CriticalPath, critical_path_of
from .simulator import Prediction, simulate, step_of

# The time to beat asks for this share of what the planner gains, and for at least this share of the step.
_OF_PLANNERS_GAIN, _LEAST_GAIN = 0.85, 0.1


class PuzzleFile(Record):
    """A Run of `serial` and one planned schedule, with what a Run leaves out: the bytes that each operation uses."""

    run: Run
    roles: tuple[str, ...]  # What each operation is for, such as "weight gradient".
    accesses: tuple[tuple[Access, ...], ...]
    tensors: dict[int, str]  # Each buffer's name.


@dataclass(frozen=True)
class Outcome:
    written: HandPlan  # With the waits that were added, if any were.
    prediction: Prediction | None = None  # None in a deadlock.
    races: tuple[Race, ...] = ()
    deadlock: DeadlockError | None = None

    @property
    def sound(self) -> bool:
        return not (self.races or self.deadlock)


class Puzzle:
    """Its times are all predictions from the recorded costs, so they compare with each other."""

    def __init__(self, file: PuzzleFile) -> None:
        self.file, self.run = file, file.run
        self.planned: ScheduleResult = file.run.results[-1]
        self.operations, self.lanes = self.planned.operations, file.run.settings.lanes or self.planned.lanes
        self._step = step_of(file.run, self.planned)
        self.start = HandPlan((tuple(range(len(self.operations))),))
        self.by_hand = self.planned.spec.plus(BY_HAND)
        self.planners = written_form(self._step.plan)
        self.path: CriticalPath = critical_path_of(self.operations)
        self.bound_us = self._step.lead_us + self.path.span_us
        self.one_lane_us = self._step.lead_us + self.path.work_us
        self.planner_us = simulate(self._step).step_ms * 1e3
        gain_us = max(_OF_PLANNERS_GAIN * (self.one_lane_us - self.planner_us), _LEAST_GAIN * self.one_lane_us)
        self.target_us = math.ceil(self.one_lane_us - gain_us)

    @cached_property
    def graph(self) -> Graph:
        pairs = zip(self.operations, self.file.accesses, strict=True)
        return build_graph([Task(node.name, node.cost_us, accesses) for node, accesses in pairs])

    def parse(self, text: str) -> HandPlan:
        """Raises InputError unless it is a plan of this step, on its lanes."""
        written = HandPlan.parse(text, self.lanes)
        written.require_operations(len(self.operations))
        return written

    def attempt(self, written: HandPlan, *, add_waits: bool) -> Outcome:
        try:
            written = with_needed_waits(self.graph, written) if add_waits else written
            plan = as_written(self.graph, written)
        except DeadlockError as deadlock:
            return Outcome(written, deadlock=deadlock)
        # Ordering the graph's own edges settles every other pair too, so only those are worth showing.
        races = {(race.second, race.first): race for race in races_in(self.graph, plan)}
        direct = tuple(race for _, race in sorted(races.items()) if self.graph.has_edge(race.first, race.second))
        return Outcome(written, simulate(replace(self._step, plan=plan)), direct or tuple(races.values()))

    def settings_for(self, written: HandPlan) -> Settings:
        """To run `written` on this machine, beside the planner's plan."""
        schedules = (self.planned.schedule, str(self.by_hand))
        own = {"schedules": schedules, "plan": str(written), "device": "auto"}
        return Settings.parse(**self.run.settings.model_dump() | own)

    def is_attempted_in(self, settings: Settings) -> bool:
        ours = self.run.settings
        same = all(
            getattr(settings, name) == getattr(ours, name) for name in ("network", "batch", "precision", "lanes")
        )
        return same and str(self.by_hand) in settings.schedules
