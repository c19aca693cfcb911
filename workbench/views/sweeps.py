"""Prediction against measurement, over the values of a setting."""

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.spec.settings import Settings, help_for
from lanework.engine.spec.sweeps import SWEPT_SETTINGS, check_sweeps, parse_values, swept_schedules
from lanework.sample_nets import knobs_of

from ..present.render import render
from ..present.run_view import with_charts
from ..present.sections import sweep_sections
from ..present.tables import model_terms
from ..privacy import is_hosted
from ..server import hosting
from ..store import Entry
from . import display, live, new_run, picker, progress
from .memory import kept


def show() -> None:
    _form()
    entry = picker.pick_or_watch(lambda header: bool(header.settings.over), usual="recorded-sweeps-squeezenet")
    if not isinstance(entry, Entry):
        live.show(entry)
        return
    run = entry.load()
    sections = with_charts(sweep_sections(run))
    display.show(render("sweeps", run=run, recorded=entry.recorded, sections=sections, terms=model_terms(run)))


def _form() -> None:
    with st.container(horizontal=True, vertical_alignment="bottom", border=True):
        over = kept(
            st.pills,
            "Sweep the sidebar's network over",
            [*SWEPT_SETTINGS, *knobs_of("branchy")],
            default=["fragments", "lanes"],
            selection_mode="multi",
            help=f"{help_for('over')} Of the samples, branchy has a depth and branches.",
            key="over",
        )
        values = kept(
            st.text_input, "Values", placeholder="automatic", help=help_for("values"), key="values", width=100
        )
        pressed = st.button("Sweep", type="primary", key="sweep-button")
    if pressed:
        with display.showing_errors():
            if not over:
                raise InputError("Choose a setting to sweep.")
            chosen = new_run.settings_for(st.session_state["form network"])
            swept = {"over": tuple(over), "values": parse_values(values), "schedules": swept_schedules(over)}
            settings = Settings.parse(**chosen.model_dump() | swept)
            check_sweeps(settings, knobs_of(settings.network))
            if is_hosted():
                hosting.check_visitors_settings(settings)
            progress.start(settings)
