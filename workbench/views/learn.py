"""The lessons, and what a lecturer needs: large type, offline files, and a network to shape."""

from functools import lru_cache, partial

import streamlit as st

from lanework.engine.runs import folders
from lanework.sample_nets import SAMPLES

from ..present import lessons
from . import display, new_run

_SANDBOX = "Your own network"
_TITLES = {folders.slug(title): title for title in (*lessons.LESSONS, _SANDBOX)}
_lesson_html = lru_cache(maxsize=12)(lessons.lesson_html)


def show() -> None:
    slugs = list(_TITLES)
    chosen = display.url_control(
        st.pills,
        "Lesson",
        "lesson",
        slugs,
        slugs[0],
        lasting=True,
        format_func=_TITLES.get,
        label_visibility="collapsed",
    )
    title = _TITLES[chosen]
    if title == _SANDBOX:
        _sandbox()
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        large = display.url_control(
            st.toggle, "Large type", "large", (False, True), False, lasting=True, help="For a projector."
        )
        st.space("stretch")
        offers = {"Download this lesson": ([title], chosen), "Download all": (list(lessons.LESSONS), "lessons")}
        for label, (titles, name) in offers.items():
            data = partial(lessons.export, titles, large)
            hint = "One HTML file that works offline."
            st.download_button(label, data, f"lanework-{name}.html", "text/html", help=hint, on_click="ignore")
    if large:
        st.html(display.WITHOUT_SIDEBAR)
    display.show(_lesson_html(title, large))


def _sandbox() -> None:
    st.markdown("#### Shape a network, guess, then run it", anchors=False)
    st.markdown(
        "`branchy` is a row of blocks, each of equal branches that need nothing from each other. Depth makes the "
        "critical path longer; branches put work beside it. Which will raise the speedup? The run uses the "
        "sidebar's settings."
    )
    with st.container(width=520):
        network = new_run.with_knobs("branchy", SAMPLES["branchy"].knobs, key="sandbox")
        new_run.run_button(network, "Run this network", key="run-sandbox")
