"""Faults of Streamlit's that a page shows once it polls, or over a slow link, and that no setting cures.

This is the only use of Streamlit's internals, and the reason why pyproject.toml holds it to one minor version.
"""

import time
from typing import Any

from streamlit.proto.ClientState_pb2 import ClientState
from streamlit.runtime.app_session import AppSession
from streamlit.runtime.media_file_manager import MediaFileManager
from streamlit.runtime.scriptrunner_utils.script_run_context import ScriptRunContext

_DOWNLOAD_LIFE_S = 30


def apply() -> None:
    _keep_downloads_alive()
    _drop_stale_polls()
    _keep_the_newest_url()


def _keep_downloads_alive() -> None:
    """A generated download is deleted by the second sweep that finds it, and every rerun of anyone's page sweeps."""
    sweep, last = MediaFileManager.remove_orphaned_files, time.monotonic()

    def sweep_seldom(self: MediaFileManager) -> None:
        nonlocal last
        if time.monotonic() - last > _DOWNLOAD_LIFE_S:
            last = time.monotonic()
            sweep(self)

    MediaFileManager.remove_orphaned_files = sweep_seldom  # type: ignore[method-assign]


def _drop_stale_polls() -> None:
    """A poll carries the page and the controls' values that the browser had when its timer fired.

    Served after a change of page, it takes the browser back, or draws into a page that is gone ("Bad delta path
    index"). So a poll is dropped while a script runs, or if it names another page. The next one comes soon.
    Its values are never taken: one that the server has since reset would count as the visitor's new choice.
    """
    request_rerun = AppSession.request_rerun

    def unless_stale(self: AppSession, client_state: ClientState | None) -> None:
        if client_state is not None and client_state.is_auto_rerun:
            if self._scriptrunner is not None or self._client_state.page_script_hash != client_state.page_script_hash:
                return
            client_state.ClearField("widget_states")
        request_rerun(self, client_state)

    AppSession.request_rerun = unless_stale  # type: ignore[method-assign]


def _keep_the_newest_url() -> None:
    """Each rerun starts from the URL that the browser sent, which may not have the last change yet, and so undoes it.

    Within a page only the server changes the query, but for Back and Forward. So its own copy is the newest.
    """
    reset = ScriptRunContext.reset

    def keeping_the_query(
        self: ScriptRunContext, query_string: str = "", page_script_hash: str = "", **more: Any
    ) -> None:
        stays = page_script_hash == self.page_script_hash and not more.get("is_history_navigation")
        with self.session_state.query_params() as query:
            newest = query.to_dict()
            reset(self, query_string, page_script_hash, **more)
            if stays and query.to_dict() != newest:
                query.from_dict(newest)

    ScriptRunContext.reset = keeping_the_query  # type: ignore[method-assign, assignment]
