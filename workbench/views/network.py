"""The layer graph beside one schedule's timeline."""

from functools import lru_cache

import streamlit as st

from lanework.engine.analysis.speedup import best
from lanework.engine.spec.schedules import EAGER

from ..present.render import render
from ..store import Entry
from . import display, picker


def show() -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        entry = picker.pick()
        run = entry.load()
        planned = [result.schedule for result in run.results if result.operations and result.schedule != EAGER]
        if planned:
            leader = best(run)
            default = leader.schedule if leader and leader.operations else planned[-1]
            schedule = display.url_control(
                st.selectbox,
                "Schedule",
                "schedule",
                planned,
                default,
                label_visibility="collapsed",
                width=220,
            )
    if planned:
        display.show(_view(entry, schedule))
    else:
        st.info("This run recorded no tape, so it has no layer graph.")


@lru_cache(maxsize=8)
def _view(entry: Entry, schedule: str) -> str:
    run = entry.load()
    return render("network", run=run, result=run.result(schedule), recorded=entry.recorded, key=f"{entry.id}-network")
