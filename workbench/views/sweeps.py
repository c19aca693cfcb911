"""Sweeps: the measured or predicted step time, over the values of a setting."""

from functools import lru_cache

import streamlit as st

from lanework.engine.errors import InputError
from lanework.engine.spec.settings import Settings, help_for
from lanework.engine.spec.sweeps import SWEPT_SETTINGS, check_sweeps, parse_values, swept_schedules
from lanework.sample_nets import knobs_of

from ..present.notices import notices_of
from ..present.render import render
from ..present.run_view import with_charts
from ..present.sweep_sections import sweep_sections, sweep_verdict
from ..present.tables import model_terms
from ..server import hosting
from ..server.gpus import gpu_names
from ..server.session import visitor
from ..store import Entry
from . import display, live, new_run, picker
from .memory import kept


def show() -> None:
    display.introduce(
        "Which value of a setting is fastest?", "A sweep gives the step time at each, on a device or by prediction."
    )
    _form()
    chosen = picker.pick_or_watch(lambda header: bool(header.settings.over), fallback="recorded-sweeps-squeezenet")
    if not isinstance(chosen, Entry):
        live.show(chosen)
        return
    display.show(_html(chosen))


@lru_cache(maxsize=4)
def _html(chosen: Entry) -> str:
    run = chosen.load()
    return render(
        "sweeps",
        run=run,
        recorded=chosen.recorded,
        verdict=sweep_verdict(run),
        notices=notices_of(run).naming_controls(),
        sections=with_charts(sweep_sections(run)),
        terms=model_terms(run),
    )


def _form() -> None:
    """Draw the controls that start a sweep with the sidebar's network and settings."""
    lanes_noun = "streams" if gpu_names() else "streams or threads"
    with st.container(horizontal=True, vertical_alignment="bottom", border=True):
        over = kept(
            st.pills,
            "Sweep the sidebar's network over",
            [*SWEPT_SETTINGS, *knobs_of("branchy")],
            default=["fragments", "lanes"],
            selection_mode="multi",
            format_func=lambda name: lanes_noun if name == "lanes" else name,
            wrap=True,
            help="The settings to sweep, one at a time. Only the branchy sample has depth and branches.",
            key="over",
        )
        values = kept(
            st.text_input, "Values", placeholder="automatic", help=help_for("values"), key="values", width=100
        )
        buttons = st.container(horizontal=True, width=230)
        pressed = new_run.start_buttons(buttons, "Sweep", "Predict sweep", run_key="sweep-button")
    if pressed:
        with display.showing_errors():
            if not over:
                raise InputError("Choose a setting to sweep.")
            sidebar = new_run.settings_for(new_run.chosen_network())
            swept = {"over": tuple(over), "values": parse_values(values), "schedules": swept_schedules(over)}
            settings = Settings.parse(**(sidebar.model_dump() | swept))
            check_sweeps(settings, knobs_of(settings.network))
            if not visitor().is_owner:
                hosting.check_visitors_settings(settings)
            pressed(settings)
