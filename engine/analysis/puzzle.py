"""A recorded step that a student schedules by hand, and the outcome of each plan that they try."""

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

# To beat the target time, a plan must save this share of what the planner saves,
_SHARE_OF_PLANNERS_SAVING = 0.85
# and at least this share of the step.
_MIN_SAVING_SHARE = 0.1


class PuzzleFile(Record):
    """A Run of `serial` and one planned schedule, plus the memory accesses, which a Run does not store."""

    run: Run
    roles: tuple[str, ...]  # What each operation is for, such as "weight gradient".
    accesses: tuple[tuple[Access, ...], ...]
    tensors: dict[int, str]  # Each buffer's name.


@dataclass(frozen=True)
class Outcome:
    """What would happen if a hand-written plan ran."""

    written: HandPlan  # With the waits that were added, if any were.
    prediction: Prediction | None = None  # None in a deadlock.
    races: tuple[Race, ...] = ()
    deadlock: DeadlockError | None = None

    @property
    def sound(self) -> bool:
        """Whether the plan is free of races and deadlocks."""
        return not (self.races or self.deadlock)


class Puzzle:
    """A step to schedule by hand. All its times are predicted from the recorded costs, so they are comparable."""

    def __init__(self, file: PuzzleFile) -> None:
        self.file = file
        self.run = file.run
        self.planned: ScheduleResult = file.run.results[-1]
        self.operations = self.planned.operations
        self.lanes = file.run.settings.lanes or self.planned.lanes
        self._step = step_of(file.run, self.planned)
        self.start = HandPlan((tuple(range(len(self.operations))),))  # Everything on one lane.
        self.by_hand = self.planned.spec.plus(BY_HAND)
        self.planner_solution = written_form(self._step.plan)  # The planner's own solution.
        self.path: CriticalPath = critical_path_of(self.operations)
        self.bound_us = self._step.lead_us + self.path.span_us
        self.one_lane_us = self._step.lead_us + self.path.work_us
        self.planner_us = simulate(self._step).step_ms * 1e3
        planners_saving_us = self.one_lane_us - self.planner_us
        saving_us = max(_SHARE_OF_PLANNERS_SAVING * planners_saving_us, _MIN_SAVING_SHARE * self.one_lane_us)
        self.target_us = math.ceil(self.one_lane_us - saving_us)

    @property
    def is_impossible(self) -> bool:
        """Whether the critical path alone takes longer than the target."""
        return self.bound_us >= self.target_us

    @cached_property
    def graph(self) -> Graph:
        pairs = zip(self.operations, self.file.accesses, strict=True)
        return build_graph([Task(node.name, node.cost_us, accesses) for node, accesses in pairs])

    def parse(self, text: str) -> HandPlan:
        """Parse a plan. Raises InputError unless it covers this step's operations and fits its lanes."""
        written = HandPlan.parse(text, self.lanes)
        written.require_operations(len(self.operations))
        return written

    def attempt(self, written: HandPlan, *, add_waits: bool) -> Outcome:
        """Check a plan for deadlocks and races, and predict its time. `add_waits` first adds any missing waits."""
        try:
            written = with_needed_waits(self.graph, written) if add_waits else written
            plan = as_written(self.graph, written)
        except DeadlockError as deadlock:
            return Outcome(written, deadlock=deadlock)
        # Fixing the races between direct dependencies fixes all the others too, so show only those.
        races = {(race.second, race.first): race for race in races_in(self.graph, plan)}
        direct = tuple(race for _, race in sorted(races.items()) if self.graph.has_edge(race.first, race.second))
        return Outcome(written, simulate(replace(self._step, plan=plan)), direct or tuple(races.values()))

    def beats_target(self, outcome: Outcome) -> bool:
        return outcome.sound and outcome.prediction is not None and outcome.prediction.step_ms * 1e3 < self.target_us

    def is_planners(self, written: HandPlan) -> bool:
        """Return whether a plan has the planner's lanes, in any order."""
        return set(filter(None, written.lanes)) == set(filter(None, self.planner_solution.lanes))

    def settings_for(self, written: HandPlan) -> Settings:
        """Return settings that run both `written` and the planner's plan on this machine."""
        schedules = (self.planned.schedule, str(self.by_hand))
        overrides = {"schedules": schedules, "plan": str(written), "device": "auto"}
        return Settings.parse(**self.run.settings.model_dump() | overrides)

    def is_attempted_in(self, settings: Settings) -> bool:
        """Return whether `settings` run a hand-written plan for this puzzle."""
        names = ("network", "batch", "precision", "lanes")
        same_step = all(getattr(settings, name) == getattr(self.run.settings, name) for name in names)
        return same_step and str(self.by_hand) in settings.schedules
