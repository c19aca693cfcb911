"""Find the visitor whose page Streamlit is running."""

import secrets

import streamlit as st

from ..privacy import is_hosted
from .access import MANAGER_KEY, VISITOR_COOKIE, Visitor, identify


def visitor() -> Visitor:
    """Return the visitor of the current browser tab."""
    if "visitor" not in st.session_state:
        # Every session of a real server has the key. Streamlit's AppTest runs the pages with no server.
        manages_all = st.user[MANAGER_KEY] == "yes" if MANAGER_KEY in st.user else not is_hosted()
        cookie = st.context.cookies.to_dict().get(VISITOR_COOKIE) or secrets.token_hex()  # A browser may keep none.
        st.session_state["visitor"] = identify(cookie, manages_all=manages_all)
    return st.session_state["visitor"]
