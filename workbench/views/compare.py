"""Compare, the home page: one run's schedules side by side."""

from functools import lru_cache, partial
from typing import Literal

import streamlit as st

from lanework.engine.runs import folders

from ..present import wording
from ..present.run_view import run_html
from ..reports import RUN_FORMATS
from ..store import Entry
from . import display, live, picker


def show() -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        chosen = picker.pick_or_watch()
        if isinstance(chosen, Entry):
            _download_buttons(chosen)
    if isinstance(chosen, Entry):
        display.show(_html(chosen))
    else:
        live.show(chosen)


def _download_buttons(entry: Entry) -> None:
    run = entry.load()
    stem = folders.slug(wording.name(run))
    has_timeline = any(result.timeline for result in run.results)

    def report_button(suffix: str, label: str, width: Literal["content", "stretch"]) -> None:
        st.download_button(
            label,
            data=partial(RUN_FORMATS[suffix].write, run),
            file_name=stem + suffix,
            mime=RUN_FORMATS[suffix].mime,
            on_click="ignore",
            disabled=suffix == ".trace.json" and not has_timeline,
            width=width,
        )

    report_button(".html", "Download report", width="content")
    with st.popover("Other formats"):
        for suffix, report_format in RUN_FORMATS.items():
            if suffix != ".html":
                report_button(suffix, report_format.title, width="stretch")
        st.download_button("Run file", entry.content, stem + folders.SUFFIX, on_click="ignore", width="stretch")


@lru_cache(maxsize=8)
def _html(entry: Entry) -> str:
    return run_html(entry.load(), entry.recorded, entry.id)
