"""Find the visitor whose page Streamlit is running."""

import secrets
from weakref import WeakValueDictionary

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

from ..privacy import is_hosted
from .access import MANAGER_KEY, SIGN_IN_KEY, VISITOR_COOKIE, Visitor, identify
from .roster import roster

# An entry goes when Streamlit drops its session's state.
_visitors_by_session: WeakValueDictionary[str, Visitor] = WeakValueDictionary()


def visitor() -> Visitor:
    """Return the visitor of the current browser tab.

    If the browser has been signed out of a class, this abandons the script, callback or fragment that called it. The
    frame then runs again, and draws no page.
    """
    if sign_in := sign_in_id():
        return roster().visitor_of(sign_in) or st.rerun()
    if "visitor" not in st.session_state:
        # Every session of a real server has the key. Streamlit's AppTest runs the pages with no server.
        manages_all = st.user[MANAGER_KEY] == "yes" if MANAGER_KEY in st.user else not is_hosted()
        cookie = st.context.cookies.to_dict().get(VISITOR_COOKIE) or secrets.token_hex()  # A browser may keep none.
        st.session_state["visitor"] = identify(cookie, manages_all=manages_all)
        if context := get_script_run_ctx():
            _visitors_by_session[context.session_id] = st.session_state["visitor"]
    return st.session_state["visitor"]


def sign_in_id() -> str | None:
    """Return the id of the sign-in with which this tab connected to a shared server. A local server has none."""
    if "sign-in" not in st.session_state:
        st.session_state["sign-in"] = st.user.get(SIGN_IN_KEY) if is_hosted() else None
    return st.session_state["sign-in"]


def is_guest_session(session_id: str) -> bool:
    """Return whether a local server's session exists, and is not the owner's."""
    known = _visitors_by_session.get(session_id)
    return known is not None and not known.manages_all
