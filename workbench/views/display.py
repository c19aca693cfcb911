"""Putting views and messages on a page."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import streamlit as st

from lanework.engine.errors import LaneworkError

from ..present import web
from ..privacy import visible
from . import memory

T = TypeVar("T")
WITHOUT_SIDEBAR = "<style>[data-testid=stSidebar] { display: none; }</style>"


def show(html: str, key: str = "view") -> None:
    """`html` must come from `render`, which escapes every name in it."""
    view = st.components.v2.component(
        "lanework_view", js=web.component_script("component.js"), css=web.read("style.css"), isolate_styles=False
    )
    view(data=html, key=key)  # A string: for a dictionary, Streamlit would import pandas to look through it.


def plain(text: str) -> str:
    """Streamlit reads Markdown in labels and messages; a user's text must stay text."""
    escaped = re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text)
    return "  \n".join(line.strip() for line in escaped.splitlines())


@contextmanager
def showing_errors() -> Iterator[None]:
    try:
        yield
    except LaneworkError as error:
        st.error(plain(visible(str(error))))


def remember(name: str, value: object, default: object = None, resets: Sequence[str] = ()) -> None:
    """Keep a control's value in the URL, so that the URL restores the view. `resets` names values to drop with it."""
    query = {other: text for other, text in st.query_params.items() if other not in resets} | {name: str(value)}
    if value is None or value == default:
        del query[name]
    if query != st.query_params.to_dict():
        st.query_params.from_dict(query)  # In one change, so that the browser's Back undoes it whole.


def url_control(
    control: Callable[..., Any],
    label: str,
    name: str,
    choices: Sequence[T],
    default: T,
    *,
    lasting: bool = False,
    resets: Sequence[str] = (),
    **options: Any,
) -> T:
    """A Streamlit control over `choices` whose value the URL holds as `name`.

    A change of page clears the URL. A `lasting` control then comes back as the visitor left it.
    `resets` names the controls whose values mean nothing once this one changes.
    """
    key = f"url {name}"
    wanted = st.query_params.get(name, memory.recall(key, None) if lasting else None)
    value = st.session_state[key] = next((choice for choice in choices if str(choice) == wanted), default)
    if lasting and wanted is not None:
        memory.keep(key, str(value))
        remember(name, value)

    def changed() -> None:
        remember(name, st.session_state[key], None if lasting else default, resets)

    control(label, *([] if control is st.toggle else [choices]), key=key, on_change=changed, **options)
    return value
