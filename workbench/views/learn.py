"""Lessons: one lesson's slides, and the downloads that work offline. The browser turns the slides by itself."""

from functools import partial

import streamlit as st

from ..present.lessons import deck
from ..server import downloads
from ..server.address import public_link
from . import display, memory

_LESSONS_BY_SLUG = {lesson.slug: lesson for lesson in deck.LESSONS}


def show() -> None:
    requested = display.requested_value("lesson", persistent=True)
    lesson = _LESSONS_BY_SLUG.get(requested or "", deck.LESSONS[0])
    memory.keep("url lesson", lesson.slug)
    large = st.query_params.get("large") == "True"
    links = {
        "This lesson": _offer([lesson], lesson.slug, large),
        "All lessons": _offer(deck.LESSONS, "lessons", large),
    }
    with st.spinner("Preparing the lesson…"):
        html = deck.page_html(lesson, large=large, downloads=links)
    chosen = display.show(html)
    if chosen in _LESSONS_BY_SLUG and chosen != lesson.slug:
        display.remember("lesson", chosen)
        st.rerun()


def _offer(lessons: list[deck.Lesson], stem: str, large: bool) -> str:
    write = partial(deck.export, lessons, large=large, workbench=public_link())
    return downloads.offer(f"lessons {stem}", write, f"lanework-{stem}.html", "text/html")
