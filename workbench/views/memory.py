"""What a visitor has typed, chosen or uploaded. It outlives the widgets, so it survives a change of page and a reload.

    depth = kept(st.slider, "Depth", 1, 16, 2, key="depth")
    trace = kept_upload("A trace", key="trace")

Each tab has its own values, and a new or reloaded tab starts from those that its browser set last.
They are held in the server's memory, for the most recent visitors.
"""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import streamlit as st

from ..server.access import Visitor, identify

T = TypeVar("T")

_MOST_VISITORS, _MOST_UPLOADED_BYTES = 1000, 2**30
_by_visitor: dict[str, dict[str, Any]] = {}  # The visitor who changed something last comes last.
_lock = threading.Lock()


@dataclass(frozen=True)
class Upload:
    id: str
    name: str
    content: bytes


def visitor() -> Visitor:
    if "visitor" not in st.session_state:
        st.session_state["visitor"] = identify(st.context.cookies.to_dict(), fallback=secrets.token_hex())
    return st.session_state["visitor"]


def recall(key: str, default: T) -> T:
    return _of_this_tab().get(key, default)


def keep(key: str, value: object) -> None:
    _of_this_tab()[key] = value
    with _lock:
        _by_visitor[visitor().id] = _by_visitor.pop(visitor().id, {}) | {key: value}
        while len(_by_visitor) > 1 and (len(_by_visitor) > _MOST_VISITORS or _uploaded_bytes() > _MOST_UPLOADED_BYTES):
            del _by_visitor[next(iter(_by_visitor))]


def kept(widget: Callable[..., T], *args: Any, key: str, **options: Any) -> T:
    """Any Streamlit widget but a button or an uploader. `key` must be unique in the whole app."""
    values = _of_this_tab()
    if key in values and key not in st.session_state:
        st.session_state[key] = values[key]
    return widget(*args, key=key, on_change=lambda: keep(key, st.session_state[key]), **options)


def kept_upload(label: str, *, key: str, **options: Any) -> Upload | None:
    """A file uploader. A browser cannot put a file back into one, so a line under it names the file that was kept."""

    def changed() -> None:
        file = st.session_state[key]
        keep(key, file and Upload(file.file_id, file.name, file.getvalue()))

    in_widget = st.file_uploader(label, key=key, on_change=changed, **options)
    upload: Upload | None = recall(key, None)
    if upload and not in_widget:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.text(f"Showing {upload.name}")
            st.button(
                "Close", key=f"close {key}", type="tertiary", icon=":material/close:", on_click=keep, args=(key, None)
            )
    return upload


def _of_this_tab() -> dict[str, Any]:
    return st.session_state.setdefault("kept", dict(_by_visitor.get(visitor().id, {})))


def _uploaded_bytes() -> int:
    return sum(len(v.content) for values in _by_visitor.values() for v in values.values() if isinstance(v, Upload))
