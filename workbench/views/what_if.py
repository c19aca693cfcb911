"""What if: change the number of streams, or make a layer faster, and see the timeline that the simulator predicts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.analysis import calibration, simulator
from lanework.engine.analysis.layers import module_costs_us
from lanework.engine.analysis.speedup import challengers
from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.spec.settings import MAX_LANES

from ..present import wording
from ..present.charts.timeline import measured_panel, predicted_panel, timeline_payload
from ..present.render import render
from ..present.simulator_errors import error_sentences, error_table
from ..store import Entry
from . import display, picker

_SCENARIO_PARAMETERS = ("lanes", "layer", "speed")  # In the URL.
_comparisons_by_run: dict[Entry, list[calibration.SimulatedCase]] = {}


@dataclass(frozen=True)
class _Scenario:
    """The change to simulate: a number of streams, and how many times as fast one module runs."""

    lanes: int
    module: str
    speed: float


def show() -> None:
    display.introduce("What would more streams, or a faster layer, gain?", "A simulator predicts it, without a GPU.")
    entry = picker.pick(resets=("schedule", *_SCENARIO_PARAMETERS))
    run = entry.load()
    results = {result.schedule: result for result in simulator.simulatable_results(run)}
    if not results:
        st.info(display.plain(_why_no_prediction(run) or "This run has no parallel schedule."))
        st.button("Open a recorded GPU run", on_click=picker.choose, args=(picker.DEFAULT_RUN,))
        return
    columns = st.columns([6, 4, 7, 4])
    with columns[0]:
        fastest = min(results, key=lambda name: results[name].step_ms)
        hint = "The measured schedule to start from."
        schedule = display.url_control(
            st.selectbox, "Schedule", "schedule", list(results), fastest, resets=_SCENARIO_PARAMETERS, help=hint
        )
    scenario = _controls(results[schedule], columns[1:])
    display.show(_html(entry, schedule, scenario))
    _show_simulator_error()


def _show_simulator_error() -> None:
    """Show how far the simulator's predictions are from the measurements, over every GPU run."""
    readable = picker.readable_entries().values()
    entries = [entry for entry in readable if entry.header and entry.header.device.type == "cuda"]
    placeholder = st.empty()
    for number, entry in enumerate(entries, 1):
        if entry not in _comparisons_by_run:
            # Reading them all takes seconds. Each update lets Streamlit interrupt the script if a control has moved.
            placeholder.caption(f"Checking the simulator against run {number} of {len(entries)}")
            _comparisons_by_run[entry] = _comparisons(entry)
    placeholder.empty()
    display.show(_simulator_error_html(tuple(entries)), key="errors")


def _why_no_prediction(run: Run) -> str:
    """Return a sentence for each reason that keeps some of a run's schedules from being simulated."""
    schedules: dict[str, list[str]] = defaultdict(list)
    for result in challengers(run):
        if reason := simulator.why_not_simulated(run, result):
            schedules[reason].append(result.schedule)
    return " ".join(f"No prediction for {' or '.join(names)}: {reason}." for reason, names in schedules.items())


def _controls(result: ScheduleResult, columns: Sequence[DeltaGenerator]) -> _Scenario:
    costs_us = module_costs_us(result)
    can_replan = simulator.can_replan(result)
    with columns[0]:
        counts = range(1, max(MAX_LANES, result.lanes) + 1)
        hint = "The step is planned again for this many CUDA streams."
        lanes = display.url_control(
            st.select_slider, "Streams", "lanes", counts, result.lanes, help=hint, disabled=not can_replan
        )
    with columns[1]:
        module = display.url_control(
            st.selectbox,
            "Layer or module",
            "layer",
            list(costs_us),
            next(iter(costs_us)),
            format_func=lambda name: f"{name} ({wording.number(costs_us[name] / 1e3, 'ms')})",
            help="Sorted by kernel time, longest first. Both its forward and its backward pass change.",
        )
    with columns[2]:
        hint = "How many times as fast that layer's kernels become. The plan stays as it is."
        speed = display.url_control(
            st.select_slider, "Its speed", "speed", simulator.SPEEDS, 1.0, format_func="{:g}×".format, help=hint
        )
    return _Scenario(lanes=lanes if can_replan else result.lanes, module=module, speed=speed)


@lru_cache(maxsize=16)
def _simulate(entry: Entry, schedule: str, lanes: int | None = None) -> simulator.Prediction:
    """Simulate a schedule as it was measured, or planned again for `lanes` streams."""
    if lanes:
        return simulator.simulate(simulator.with_lanes(_simulate(entry, schedule).step, lanes))
    result = entry.load().result(schedule)
    assert result
    return simulator.simulate(simulator.step_of(entry.load(), result))


@lru_cache(maxsize=16)
def _html(entry: Entry, schedule: str, scenario: _Scenario) -> str:
    run = entry.load()
    result = run.result(schedule)
    assert result
    prediction = _simulate(entry, schedule, scenario.lanes)
    change = wording.count(scenario.lanes, "stream")
    if prediction.step.plan.lanes < scenario.lanes:
        change += f", of which the planner uses {prediction.step.plan.lanes}"
    if scenario.speed != 1:
        prediction = simulator.with_speed(prediction.step, scenario.module, scenario.speed)
        change += f", {scenario.module} at {scenario.speed:g}× its speed"
    panels = [measured_panel(run, result), predicted_panel(run, change, prediction)]
    return render(
        "what_if",
        run=run,
        recorded=entry.recorded,
        result=result,
        unchanged=_simulate(entry, schedule),
        prediction=prediction,
        changed=scenario.lanes != result.lanes or scenario.speed != 1,
        change=change,
        fixed_lanes=not simulator.can_replan(result),
        left_out=_why_no_prediction(run),
        timeline=timeline_payload(panels, f"{entry.id}-{schedule}-what-if"),
    )


def _comparisons(entry: Entry) -> list[calibration.SimulatedCase]:
    try:
        return calibration.compare([entry.load()])
    except InputError:  # The file is damaged after its header. The visitor is told if they choose that run.
        return []


@lru_cache(maxsize=1)
def _simulator_error_html(entries: tuple[Entry, ...]) -> str:
    comparisons = [comparison for entry in entries for comparison in _comparisons_by_run[entry]]
    card = next(entry.header.device.name for entry in entries if entry.recorded and entry.header)
    return render("simulator_error", sentences=error_sentences(comparisons), errors=error_table(comparisons), card=card)
