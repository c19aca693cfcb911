"""The home page: one run's schedules, side by side."""

from functools import lru_cache, partial
from typing import Literal

import streamlit as st

from lanework.engine.runs import folders

from ..present import wording
from ..present.run_view import run_html
from ..reports import FORMS
from ..store import Entry
from . import display, live, picker


def show() -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        chosen = picker.pick_or_watch()
        if isinstance(chosen, Entry):
            _downloads(chosen)
    if isinstance(chosen, Entry):
        display.show(_view(chosen))
    else:
        live.show(chosen)


def _downloads(entry: Entry) -> None:
    run = entry.load()
    name = folders.slug(wording.name(run))

    def button(ending: str, title: str, width: Literal["content", "stretch"]) -> None:
        form, empty = FORMS[ending], ending == ".trace.json" and not any(r.timeline for r in run.results)
        data = partial(form.write, run)
        st.download_button(title, data, name + ending, form.mime, on_click="ignore", disabled=empty, width=width)

    button(".html", "Download report", "content")
    with st.popover("Other formats"):
        for ending in [ending for ending in FORMS if ending != ".html"]:
            button(ending, FORMS[ending].title, "stretch")
        st.download_button("Run file", entry.content, name + folders.SUFFIX, on_click="ignore", width="stretch")


@lru_cache(maxsize=8)
def _view(entry: Entry) -> str:
    return run_html(entry.load(), entry.recorded, entry.id)
