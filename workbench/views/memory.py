"""Remember what a visitor has typed, chosen or uploaded, across a change of page and a reload.

    depth = kept(st.slider, "Depth", 1, 16, 2, key="depth")
    trace = kept_upload("A trace", key="trace")

Streamlit forgets a widget's value once the widget is not drawn. Here each tab has its own values, and a new or reloaded
tab starts with those that its browser set last. They are held in the server's memory, for the most recent visitors.
A class's uploads are on disk instead, so that they survive a restart, and no student's can evict another's.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import streamlit as st

from lanework.engine.errors import RunError

from ..privacy import is_hosted
from ..server import hosting, uploads
from ..server.session import visitor
from ..server.uploads import Upload

T = TypeVar("T")

_MAX_VISITORS = 1000
_MAX_UPLOADED_BYTES = 2**30
_values_by_visitor: dict[str, dict[str, Any]] = {}  # Ordered by last change, the most recent last.
_lock = threading.Lock()


def recall(key: str, default: T) -> T:
    """Return the value that this tab keeps under `key`."""
    return _tab_values().get(key, default)


def keep(key: str, value: object) -> None:
    """Store a value for this tab and its browser. The least recent visitors' values are evicted to make room."""
    _tab_values()[key] = value
    visitor_id = visitor().id
    with _lock:
        values = _values_by_visitor.pop(visitor_id, {})
        _values_by_visitor[visitor_id] = values | {key: value}
        while len(_values_by_visitor) > 1 and _is_over_limit():
            del _values_by_visitor[next(iter(_values_by_visitor))]


def kept(widget: Callable[..., T], *args: Any, key: str, **options: Any) -> T:
    """Draw any Streamlit widget but a button or an uploader, and remember its value. `key` must be unique."""
    values = _tab_values()
    if key in values and key not in st.session_state:
        st.session_state[key] = values[key]
    return widget(*args, key=key, on_change=lambda: keep(key, st.session_state[key]), **options)


def kept_upload(label: str, *, key: str, **options: Any) -> Upload | None:
    """Draw a file uploader, and return the file last uploaded to it.

    A browser cannot put a file back into an uploader, so a line below it names the remembered file.
    """

    def store(upload: Upload | None) -> None:
        if not is_hosted():
            keep(key, upload)
            return
        _tab_values()[key] = upload
        with suppress(RunError):  # On a full disk, the file still works in this tab.
            uploads.save(visitor().id, key, upload)

    def on_change() -> None:
        file = st.session_state[key]
        store(Upload(file.file_id, file.name, file.getvalue()) if file else None)

    if is_hosted() and key not in _tab_values():
        _tab_values()[key] = uploads.load(visitor().id, key)
    limit_mb = hosting.upload_limit_mb()
    file_in_widget = st.file_uploader(label, key=key, on_change=on_change, max_upload_size=limit_mb, **options)
    upload: Upload | None = recall(key, None)
    if upload and not file_in_widget:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.text(f"Showing {upload.name}")
            st.button(
                "Close", key=f"close {key}", type="tertiary", icon=":material/close:", on_click=store, args=(None,)
            )
    return upload


def _tab_values() -> dict[str, Any]:
    if "kept" not in st.session_state:
        st.session_state["kept"] = dict(_values_by_visitor.get(visitor().id, {}))
    return st.session_state["kept"]


def _is_over_limit() -> bool:
    uploaded_bytes = 0
    for values in _values_by_visitor.values():
        uploaded_bytes += sum(len(value.content) for value in values.values() if isinstance(value, Upload))
    return len(_values_by_visitor) > _MAX_VISITORS or uploaded_bytes > _MAX_UPLOADED_BYTES
