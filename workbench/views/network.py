"""Network: a run's layer graph beside the timeline of one schedule."""

from functools import lru_cache

import streamlit as st

from lanework.engine.analysis.speedup import best
from lanework.engine.spec.schedules import EAGER

from ..present.charts.network import network_payload
from ..present.charts.timeline import result_panel, timeline_payload
from ..present.render import render
from ..store import Entry
from . import display, picker


def show() -> None:
    display.introduce("Which layers take the time?", "Click one to see its kernels on the timeline.")
    with st.container(horizontal=True, vertical_alignment="center"):
        entry = picker.pick(resets=("schedule",))
        run = entry.load()
        schedules = [result.schedule for result in run.results if result.operations and result.schedule != EAGER]
        if schedules:
            fastest = best(run)
            default = fastest.schedule if fastest and fastest.operations else schedules[-1]
            schedule = display.url_control(
                st.selectbox, "Schedule", "schedule", schedules, default, label_visibility="collapsed", width=220
            )
    if schedules:
        display.show(_html(entry, schedule))
    else:
        st.info("This run captured no operations, so it has no layer graph.")


@lru_cache(maxsize=8)
def _html(entry: Entry, schedule: str) -> str:
    run = entry.load()
    key = f"{entry.id}-network"
    result = run.result(schedule)
    assert result
    graph = network_payload(run, result, f"{key}-graph")
    timeline = timeline_payload([result_panel(run, result)], key, colour="lane") if result.timeline else None
    return render("network", run=run, result=result, recorded=entry.recorded, graph=graph, timeline=timeline)
