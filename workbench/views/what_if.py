"""The simulator: change the lanes, or make a layer faster, and see the predicted timeline."""

from collections.abc import Sequence
from functools import cache, lru_cache

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.analysis import calibration
from lanework.engine.analysis.layers import module_costs_us
from lanework.engine.analysis.simulator import Prediction, Step, can_simulate, simulate, step_of, what_if
from lanework.engine.analysis.speedup import challengers
from lanework.engine.runs.run import ScheduleResult
from lanework.engine.spec.settings import MAX_LANES

from .. import store
from ..present import tables, wording
from ..present.charts.timeline import measured_panel, predicted_panel, timeline_payload
from ..present.render import render
from ..store import Entry
from . import display, picker

_SPEEDS = (0.5, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 10.0, 100.0)


def show() -> None:
    entry = picker.pick()
    run = entry.load()
    results = {result.schedule: result for result in challengers(run) if can_simulate(run, result)}
    if not results:
        st.info(
            "The simulator needs the traced GPU timeline of branch-parallel or pipelined. Choose a recorded run above."
        )
        return
    columns = st.columns([5, 5, 7, 5], gap="medium")
    with columns[0]:
        names = list(results)
        schedule = display.url_control(
            st.selectbox, "Schedule", "schedule", names, names[0], help="The plan to start from."
        )
    lanes, module, speed = _controls(results[schedule], columns[1:])
    display.show(_view(entry, schedule, lanes, module, speed))
    display.show(_errors(), key="errors")


def _controls(result: ScheduleResult, columns: Sequence[DeltaGenerator]) -> tuple[int, str, float]:
    costs_us = module_costs_us(result)
    with columns[0]:
        counts = range(1, max(MAX_LANES, result.lanes) + 1)
        hint = "The step is planned anew for this many lanes."
        lanes = display.url_control(st.select_slider, "Lanes", "lanes", counts, result.lanes, help=hint)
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
        hint = "How many times as fast that layer's kernels become."
        speed = display.url_control(
            st.select_slider, "Its speed", "speed", _SPEEDS, 1.0, format_func="{:g}×".format, help=hint
        )
    return lanes, module, speed


@lru_cache(maxsize=4)
def _measured(entry: Entry, schedule: str) -> tuple[ScheduleResult, Step, Prediction]:
    result = entry.load().result(schedule)
    assert result
    step = step_of(entry.load(), result)
    return result, step, simulate(step)


@lru_cache(maxsize=16)
def _view(entry: Entry, schedule: str, lanes: int, module: str, speed: float) -> str:
    result, measured, unchanged = _measured(entry, schedule)
    step = what_if(measured, lanes, module, speed)
    change = f"{lanes} lane{'s' * (lanes > 1)}" + (f", {module} at {speed:g}× its speed" if speed != 1 else "")
    prediction = unchanged if step is measured else simulate(step)
    panels = [measured_panel(entry.load(), result), predicted_panel(change, step, prediction)]
    return render(
        "what_if",
        run=entry.load(),
        recorded=entry.recorded,
        result=result,
        unchanged=unchanged,
        prediction=prediction,
        changed=step is not measured,
        change=change,
        timeline=timeline_payload(panels, f"{entry.id}-what-if"),
    )


@cache
def _errors() -> str:
    runs = [entry.load() for entry in store.recorded_entries(techniques=False)]
    comparisons = calibration.compare(runs)
    return render(
        "simulator_error",
        errors=tables.simulator_errors(comparisons),
        median=calibration.unseen_median_error(comparisons),
        worst=max(abs(one.error) for one in comparisons if not one.fitted),
        card=runs[0].device.name,
    )
