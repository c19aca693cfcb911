"""Skip the polls that would redraw a fragment as it already is.

A poll costs the server a script's run, and the browser a render of the page. With a class of browsers, nearly all of
them bring no news. `streamlit_patches.py` asks `is_needless` before it serves one.
"""

from collections.abc import Callable

import streamlit as st
from streamlit.runtime.scriptrunner_utils.script_run_context import ThreadState
from streamlit.runtime.state import SessionState

_CHECKS = "poll checks"  # In a session's state: for each fragment's id, whether what it last drew is still current.


def skip_while(is_current: Callable[[], bool]) -> None:
    """Skip the calling fragment's next polls, until `is_current` returns False or `resume_all` is called.

    `is_current` is called outside any script, so it must be quick, and cannot use `st` or `visitor()`.
    """
    st.session_state.setdefault(_CHECKS, {})[ThreadState.get().fragment_id] = is_current


def is_needless(state: SessionState, fragment_id: str) -> bool:
    """Return whether a fragment's poll can be skipped. If not, the fragment has to call `skip_while` again."""
    checks = _checks_in(state)
    if fragment_id in checks and checks[fragment_id]():
        return True
    checks.pop(fragment_id, None)
    return False


def resume_all() -> None:
    """Serve the next poll of each of this tab's fragments, because the page around them has changed."""
    st.session_state.pop(_CHECKS, None)


def _checks_in(state: SessionState) -> dict[str, Callable[[], bool]]:
    return state[_CHECKS] if _CHECKS in state else {}  # noqa: SIM401 - SessionState has no `get`.
