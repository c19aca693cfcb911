"""Put rendered HTML and messages on a page, and keep its controls in the URL."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import streamlit as st

from lanework.engine.errors import LaneworkError

from .. import privacy
from ..present import web
from ..present.controls import naming_controls
from ..server import downloads, polls
from ..server.session import visitor
from . import memory

T = TypeVar("T")
_ASCII_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
# Streamlit turns these into links, its logo and typographic signs even when they are escaped, but not inside code.
_REWRITTEN_WORD = re.compile(r"www\.|://|\w@|:streamlit:|^(?:<->|->|<-|--|>=|<=|~=)$", re.IGNORECASE)


def show(html: str, key: str = "view") -> str | None:
    """Show HTML and draw its charts. `html` must come from `render`, which escapes every name in it.

    Return the `data-action` of the button that was just pressed in it, if one was.
    """
    view = st.components.v2.component(
        "lanework_view", js=web.component_script("component.js"), css=web.stylesheet(), isolate_styles=False
    )
    # The data is bytes, because Streamlit would import pandas to inspect any other type.
    return view(data=html.encode(), key=key, on_action_change=lambda: None).action


def preload_scripts() -> None:
    """Have the browser load Plotly now, which takes about as long as the server needs for its first view."""
    st.components.v2.component("lanework_preload", js=web.component_script("preload.js"))()


def introduce(question: str, explanation: str) -> None:
    """Open a page with one line: the question that it answers, and how."""
    st.markdown(f"**{question}** {explanation}")


def download_button(
    label: str, write: Callable[[], bytes | str], file_name: str, mime: str, *, key: str | None = None, **options: Any
) -> None:
    """Draw a button that downloads what `write` returns. Two buttons with one label on a page need a `key`."""
    st.link_button(label, downloads.offer(key or label, write, file_name, mime), **options)


def plain(text: str) -> str:
    """Escape text for a label or a message, which Streamlit would otherwise read as Markdown."""
    escaped = re.sub(r"\S+", lambda word: _plain_word(word[0]), text)
    return "  \n".join(line.strip() for line in escaped.splitlines())


def _plain_word(word: str) -> str:
    if not _REWRITTEN_WORD.search(word):
        return _ASCII_PUNCTUATION.sub(r"\\\g<0>", word)
    fence = "`" * (word.count("`") + 1)
    return f"{fence} {word} {fence}"


def visible_text(text: str) -> str:
    """Return `text` as the current visitor may see it. Only the owner sees the server's folders."""
    hides_folders = privacy.is_hosted() or not visitor().is_owner  # Someone who is joining a class is no visitor yet.
    return privacy.visible(text, hide_folders=hides_folders)


@contextmanager
def showing_errors() -> Iterator[None]:
    """Show a LaneworkError from the block as a message on the page."""
    try:
        yield
    except LaneworkError as error:
        st.error(plain(naming_controls(visible_text(str(error)))))


def remember(name: str, value: object, default: object = None, resets: Sequence[str] = ()) -> None:
    """Put a control's value in the URL, unless it is the default. `resets` names parameters to remove with it."""
    query = {other: text for other, text in st.query_params.items() if other not in resets}
    if value is None or value == default:
        query.pop(name, None)
    else:
        query[name] = str(value)
    if query != st.query_params.to_dict():
        st.query_params.from_dict(query)  # One change, so that the browser's Back undoes all of it.
        polls.resume_all()  # The status strip depends on which run the page shows.


def requested_value(name: str, *, persistent: bool) -> str | None:
    """Return the text that the URL, or for a persistent control the visitor's last choice, gives a `url_control`."""
    return st.query_params.get(name, memory.recall(f"url {name}", None) if persistent else None)


def url_control(
    control: Callable[..., Any],
    label: str,
    name: str,
    choices: Sequence[T],
    default: T,
    *,
    persistent: bool = False,
    resets: Sequence[str] = (),
    **options: Any,
) -> T:
    """Draw a Streamlit control over `choices` whose value is the URL parameter `name`, and return the value.

    A change of page clears the URL. A `persistent` control then comes back as the visitor left it.
    `resets` names the controls whose values lose their meaning when this one changes.
    """
    key = f"url {name}"
    requested = requested_value(name, persistent=persistent)
    value = next((choice for choice in choices if str(choice) == requested), default)
    st.session_state[key] = value
    if persistent and requested is not None:
        memory.keep(key, str(value))
        remember(name, value)

    def on_change() -> None:
        remember(name, st.session_state[key], default=None if persistent else default, resets=resets)

    if control is st.toggle:
        control(label, key=key, on_change=on_change, **options)
    else:
        control(label, choices, key=key, on_change=on_change, **options)
    return value
