"""The simulator: change the lanes, or make a layer faster, and see the predicted timeline."""

from collections import defaultdict
from collections.abc import Sequence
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

_CHANGES = ("lanes", "layer", "speed")
_compared: dict[Entry, list[calibration.Comparison]] = {}


def show() -> None:
    entry = picker.pick(resets=("schedule", *_CHANGES))
    run = entry.load()
    results = {result.schedule: result for result in simulator.offered(run)}
    if not results:
        st.info(display.plain(_left_out(run) or "This run has no parallel schedule."))
        st.button("Open a recorded GPU run", on_click=picker.choose, args=(picker.FIRST_SHOWN,))
        return
    columns = st.columns([6, 4, 7, 4], gap="medium")
    with columns[0]:
        fastest, hint = min(results, key=lambda name: results[name].step_ms), "The plan to start from."
        schedule = display.url_control(
            st.selectbox, "Schedule", "schedule", list(results), fastest, resets=_CHANGES, help=hint
        )
    lanes, module, speed = _controls(results[schedule], columns[1:])
    display.show(_view(entry, schedule, lanes, module, speed))
    _show_errors()


def _show_errors() -> None:
    entries = [one for one in picker.readable_entries().values() if one.header and one.header.device.type == "cuda"]
    place = st.empty()
    for number, entry in enumerate(entries, 1):
        if entry not in _compared:
            # Reading them all takes seconds. Each update lets Streamlit break off if a control has moved.
            place.caption(f"Checking the simulator against run {number} of {len(entries)}")
            _compared[entry] = _comparisons(entry)
    place.empty()
    display.show(_errors(tuple(entries)), key="errors")


def _left_out(run: Run) -> str:
    schedules: dict[str, list[str]] = defaultdict(list)
    for result in challengers(run):
        if reason := simulator.why_not_simulated(run, result):
            schedules[reason].append(result.schedule)
    return " ".join(f"No prediction for {' or '.join(names)}: {reason}." for reason, names in schedules.items())


def _controls(result: ScheduleResult, columns: Sequence[DeltaGenerator]) -> tuple[int, str, float]:
    costs_us, fixed = module_costs_us(result), not simulator.can_replan(result)
    with columns[0]:
        counts = range(1, max(MAX_LANES, result.lanes) + 1)
        hint = "The step is planned anew for this many lanes."
        lanes = display.url_control(st.select_slider, "Lanes", "lanes", counts, result.lanes, help=hint, disabled=fixed)
    with columns[1]:
        module = display.url_control(
            st.selectbox,
            "Layer or module",
            "layer",
            list(costs_us),
            next(iter(costs_us)),
            format_func=lambda name: f"{name} ({wording.number(costs_us[name] / 1e3, 'ms')})",
            help="The costliest come first. Its forward and backward work both change.",
        )
    with columns[2]:
        hint = "How many times as fast that layer's kernels become. The plan stays as it is."
        speed = display.url_control(
            st.select_slider, "Its speed", "speed", simulator.SPEEDS, 1.0, format_func="{:g}×".format, help=hint
        )
    return result.lanes if fixed else lanes, module, speed


@lru_cache(maxsize=16)
def _planned(entry: Entry, schedule: str, lanes: int | None = None) -> simulator.Prediction:
    if lanes:
        return simulator.simulate(simulator.with_lanes(_planned(entry, schedule).step, lanes))
    result = entry.load().result(schedule)
    assert result
    return simulator.simulate(simulator.step_of(entry.load(), result))


@lru_cache(maxsize=16)
def _view(entry: Entry, schedule: str, lanes: int, module: str, speed: float) -> str:
    run, prediction = entry.load(), _planned(entry, schedule, lanes)
    result, change = run.result(schedule), wording.count(lanes, "lane")
    assert result
    if (used := prediction.step.plan.lanes) < lanes:
        change += f", of which the planner uses {used}"
    if speed != 1:
        prediction = simulator.with_speed(prediction.step, module, speed)
        change += f", {module} at {speed:g}× its speed"
    panels = [measured_panel(run, result), predicted_panel(run, change, prediction)]
    return render(
        "what_if",
        run=run,
        recorded=entry.recorded,
        result=result,
        unchanged=_planned(entry, schedule),
        prediction=prediction,
        changed=lanes != result.lanes or speed != 1,
        change=change,
        fixed_lanes=not simulator.can_replan(result),
        left_out=_left_out(run),
        timeline=timeline_payload(panels, f"{entry.id}-{schedule}-what-if"),
    )


def _comparisons(entry: Entry) -> list[calibration.Comparison]:
    try:
        return calibration.compare([entry.load()])
    except InputError:  # Damaged beyond its first lines. Choosing it says so.
        return []


@lru_cache(maxsize=1)
def _errors(entries: tuple[Entry, ...]) -> str:
    comparisons = [one for entry in entries for one in _compared[entry]]
    card = next(entry.header.device.name for entry in entries if entry.recorded and entry.header)
    return render("simulator_error", sentences=error_sentences(comparisons), errors=error_table(comparisons), card=card)
