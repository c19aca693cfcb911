"""Fixes for two races in Streamlit, which appear when a page polls or the connection is slow.

No setting or public interface reaches them. This module and `polls.py` use Streamlit's internals, which is why
pyproject.toml allows no release newer than the last that was tested.
"""

from typing import Any

from streamlit.proto.ClientState_pb2 import ClientState
from streamlit.runtime.app_session import AppSession
from streamlit.runtime.scriptrunner_utils.script_run_context import ScriptRunContext

from . import polls


def apply() -> None:
    _drop_stale_polls()
    _keep_the_newest_url()


def _drop_stale_polls() -> None:
    """Ignore a poll (a fragment's timed rerun) that arrives while a script runs, names another page, or is needless.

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
            if polls.is_needless(self.session_state, client_state.fragment_id):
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
