"""Patches for Streamlit behaviour that no setting changes.

Three fix bugs that appear when a page polls, or over a slow connection. One records which downloads a guest may fetch.
This is the only use of Streamlit's internals, and the reason why pyproject.toml pins it to one minor version.
"""

import time
from collections import deque
from typing import Any

from streamlit.proto.ClientState_pb2 import ClientState
from streamlit.runtime import Runtime
from streamlit.runtime.app_session import AppSession
from streamlit.runtime.media_file_manager import MediaFileManager
from streamlit.runtime.scriptrunner_utils.script_run_context import ScriptRunContext

from .access import MANAGER_KEY

_DOWNLOAD_LIFETIME_S = 30
_guest_download_paths: deque[str] = deque(maxlen=1000)


def apply() -> None:
    _keep_downloads_alive()
    _record_guest_downloads()
    _drop_stale_polls()
    _keep_the_newest_url()


def is_guest_session(session_id: str) -> bool:
    """Return whether a session exists, and belongs to neither the owner nor the lecturer."""
    info = Runtime.instance()._session_mgr.get_active_session_info(session_id)
    return info is not None and info.session._user_info.get(MANAGER_KEY) == "no"


def is_guest_download(path: str) -> bool:
    """Return whether the file at this URL path was generated for a guest."""
    return path in _guest_download_paths


def _keep_downloads_alive() -> None:
    """Clean up generated downloads at most every `_DOWNLOAD_LIFETIME_S`.

    Streamlit deletes a download at the second clean-up that finds it, and cleans up after every rerun of any page.
    """
    original = MediaFileManager.remove_orphaned_files
    last_cleanup_s = time.monotonic()

    def remove_orphaned_files(self: MediaFileManager) -> None:
        nonlocal last_cleanup_s
        if time.monotonic() - last_cleanup_s > _DOWNLOAD_LIFETIME_S:
            last_cleanup_s = time.monotonic()
            original(self)

    MediaFileManager.remove_orphaned_files = remove_orphaned_files  # type: ignore[method-assign]


def _record_guest_downloads() -> None:
    """Note the URL of each download generated for a guest. Streamlit serves any download to whoever has its URL."""
    original = MediaFileManager.execute_deferred

    def execute_deferred(self: MediaFileManager, file_id: str) -> str:
        request = self._deferred_callables.get(file_id)
        path = original(self, file_id)
        if request and is_guest_session(request["session_id"]):
            _guest_download_paths.append(path)
        return path

    MediaFileManager.execute_deferred = execute_deferred  # type: ignore[method-assign]


def _drop_stale_polls() -> None:
    """Ignore a poll (a fragment's timed rerun) that arrives while a script runs, or that names another page.

    A poll carries the page and the widget values that the browser had when its timer fired. Served after a change of
    page, it takes the browser back, or draws into a page that is gone ("Bad delta path index"). The next poll comes
    soon enough. A poll's widget values are never used, because one that the server has since reset would count as the
    visitor's new choice.
    """
    original = AppSession.request_rerun

    def request_rerun(self: AppSession, client_state: ClientState | None) -> None:
        if client_state is not None and client_state.is_auto_rerun:
            is_other_page = self._client_state.page_script_hash != client_state.page_script_hash
            if self._scriptrunner is not None or is_other_page:
                return
            client_state.ClearField("widget_states")
        original(self, client_state)

    AppSession.request_rerun = request_rerun  # type: ignore[method-assign]


def _keep_the_newest_url() -> None:
    """Start a rerun from the server's copy of the query string, and not from the browser's.

    The browser's copy may lack the latest change, and the rerun would undo it. Within one page, only the server changes
    the query, except for Back and Forward. So the server's copy is the newest.
    """
    original = ScriptRunContext.reset

    def reset(self: ScriptRunContext, query_string: str = "", page_script_hash: str = "", **options: Any) -> None:
        is_same_view = page_script_hash == self.page_script_hash and not options.get("is_history_navigation")
        with self.session_state.query_params() as query:
            newest = query.to_dict()
            original(self, query_string, page_script_hash, **options)
            if is_same_view and query.to_dict() != newest:
                query.from_dict(newest)

    ScriptRunContext.reset = reset  # type: ignore[method-assign, assignment]
