"""Lessons: the lessons themselves, in large type or as offline files if wanted, and a network to experiment with."""

from functools import lru_cache, partial

import streamlit as st

from lanework.engine.runs import folders
from lanework.sample_nets import SAMPLES

from ..present import lessons
from . import display, new_run

_SANDBOX = "Your own network"
_TITLES_BY_SLUG = {folders.slug(title): title for title in (*lessons.LESSONS, _SANDBOX)}
_lesson_html = lru_cache(maxsize=12)(lessons.lesson_html)


def show() -> None:
    slugs = list(_TITLES_BY_SLUG)
    chosen = display.url_control(
        st.pills,
        "Lesson",
        "lesson",
        slugs,
        slugs[0],
        persistent=True,
        format_func=_TITLES_BY_SLUG.get,
        label_visibility="collapsed",
    )
    title = _TITLES_BY_SLUG[chosen]
    if title == _SANDBOX:
        _sandbox()
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        large = display.url_control(
            st.toggle,
            "Large type",
            "large",
            (False, True),
            False,
            persistent=True,
            help="Larger text, for a projector.",
        )
        st.space("stretch")
        _download_button("Download this lesson", [title], stem=chosen, large=large)
        _download_button("Download all", list(lessons.LESSONS), stem="lessons", large=large)
    display.show(_lesson_html(title, large))


def shows_sandbox() -> bool:
    """Return whether the page is about to show the one lesson that starts runs."""
    return display.requested_value("lesson", persistent=True) == folders.slug(_SANDBOX)


def _download_button(label: str, titles: list[str], *, stem: str, large: bool) -> None:
    display.download_button(
        label,
        partial(lessons.export, titles, large),
        file_name=f"lanework-{stem}.html",
        mime="text/html",
        help="One HTML file that works offline.",
    )


def _sandbox() -> None:
    st.markdown("#### Change a network, predict its speedup, then run it", anchors=False)
    st.markdown(
        "`branchy` is a chain of blocks, and each block has identical branches that do not depend on each other. "
        "More depth makes the critical path longer. More branches add work that can run in parallel with it. "
        "Which will raise the speedup? The run uses the sidebar's settings."
    )
    with st.container(width=520):
        network = new_run.with_knobs("branchy", SAMPLES["branchy"].knobs, key="sandbox")
        new_run.run_button(network, "Run this network", key="run-sandbox")
