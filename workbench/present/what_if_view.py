"""Renders What if: a schedule as it is, beside the simulator's prediction for it with some changes."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

from lanework.engine.analysis import simulator
from lanework.engine.analysis.speedup import challengers
from lanework.engine.runs.run import Run, ScheduleResult

from . import wording
from .charts.timeline import predicted_panel, result_panel, timeline_payload
from .render import render


@dataclass(frozen=True)
class Scenario:
    """What to simulate: streams, the batch and its micro-batches, and how many times as fast one module runs."""

    lanes: int
    batch: int
    accumulate: int
    module: str
    speed: float

    def resizes(self, run: Run) -> bool:
        """Return whether the operations differ from the run's, so that the cost model has to give their times."""
        return (self.batch, self.accumulate) != (run.settings.batch, run.settings.accumulate)


@dataclass(frozen=True)
class PlannedStep:
    """One schedule of a run. Steps are equal only if they are of the same Run object, which makes them cheap keys."""

    run: Run = field(compare=False)
    schedule: str
    run_identity: int

    @classmethod
    def of(cls, run: Run, schedule: str) -> "PlannedStep":
        return cls(run, schedule, id(run))

    @property
    def result(self) -> ScheduleResult:
        result = self.run.result(self.schedule)
        assert result
        return result


def what_if_html(
    start: PlannedStep, scenario: Scenario, *, unchanged: PlannedStep, resized: PlannedStep, recorded: bool, key: str
) -> str:
    """Return the page's body.

    `resized` has the scenario's batch and micro-batches, and `unchanged` has those of `start`. Their operations' times
    come from the same source, so that the ratio of their predictions is the effect of the scenario alone.
    """
    run, result = start.run, start.result
    can_replan = simulator.can_replan(result)
    before = _simulate(unchanged, result.lanes if can_replan else None)
    after = _simulate(resized, scenario.lanes if can_replan else None)
    if scenario.speed != 1:
        after = simulator.with_speed(after.step, scenario.module, scenario.speed)
    change = _describe(scenario, run, after.step.plan.lanes if can_replan else scenario.lanes)
    is_changed = scenario.lanes != result.lanes or scenario.speed != 1 or scenario.resizes(run)
    panels = [result_panel(run, result)]
    if is_changed or not run.predicted:
        panels.append(predicted_panel(resized.run, change, after))
    return render(
        "what_if",
        run=run,
        recorded=recorded,
        result=result,
        resized=resized.run,
        resized_result=resized.result,
        is_resized=scenario.resizes(run),
        unchanged=before,
        prediction=after,
        gain=(scenario.batch / after.step_ms) / (run.settings.batch / before.step_ms),
        samples=wording.samples_noun(run),
        changed=is_changed,
        change=change,
        fixed_lanes=not can_replan,
        left_out=why_not_simulated(run),
        timeline=timeline_payload(panels, key),
    )


def why_not_simulated(run: Run) -> str:
    """Return a sentence for each reason that keeps some of a run's schedules from being simulated."""
    schedules: dict[str, list[str]] = defaultdict(list)
    for result in challengers(run):
        if reason := simulator.why_not_simulated(run, result):
            schedules[reason].append(result.schedule)
    return " ".join(f"No prediction for {' or '.join(names)}: {reason}." for reason, names in schedules.items())


@lru_cache(maxsize=16)
def _simulate(step: PlannedStep, lanes: int | None) -> simulator.Prediction:
    """Simulate a step with its own plan, or planned again for `lanes` streams."""
    if lanes:
        return simulator.simulate(simulator.with_lanes(_simulate(step, None).step, lanes))
    return simulator.simulate(simulator.step_of(step.run, step.result))


def _describe(scenario: Scenario, run: Run, lanes_used: int) -> str:
    parts = []
    if scenario.resizes(run):
        micro_batches = f" in {scenario.accumulate} micro-batches" if scenario.accumulate > 1 else ""
        parts.append(f"batch {scenario.batch}{micro_batches}")
    parts.append(wording.count(scenario.lanes, "stream"))
    if lanes_used < scenario.lanes:
        parts.append(f"of which the planner uses {lanes_used}")
    if scenario.speed != 1:
        parts.append(f"{scenario.module} at {scenario.speed:g}× its speed")
    return ", ".join(parts)
