"""Two faults of Streamlit's that a page shows once it polls, and that no setting cures.

This is the only use of Streamlit's internals, and the reason why pyproject.toml holds it to one minor version.
"""

import time

from streamlit.proto.ClientState_pb2 import ClientState
from streamlit.runtime.app_session import AppSession
from streamlit.runtime.media_file_manager import MediaFileManager

_DOWNLOAD_LIFE_S = 30


def apply() -> None:
    _keep_downloads_alive()
    _drop_stale_polls()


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
    """A poll carries the page and the URL that the browser had when its timer fired.

    Served after a change of page, it takes the browser back, or draws into a page that is gone ("Bad delta path
    index"). So a poll is dropped while a script runs, or if it names another page. The next one comes soon.
    """
    request_rerun = AppSession.request_rerun

    def unless_stale(self: AppSession, client_state: ClientState | None) -> None:
        is_poll = client_state is not None and client_state.is_auto_rerun
        page = client_state and client_state.page_script_hash
        if not is_poll or (self._scriptrunner is None and self._client_state.page_script_hash == page):
            request_rerun(self, client_state)

    AppSession.request_rerun = unless_stale  # type: ignore[method-assign]
