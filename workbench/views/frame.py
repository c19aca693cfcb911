"""What surrounds every page: the navigation, the form for a new run, and the runs in progress."""

import streamlit as st

from lanework.engine.runs.folders import slug

from ..present import web
from ..server.job_board import board
from . import (
    compare,
    learn,
    network,
    new_run,
    open_network,
    progress,
    puzzles,
    resources,
    runs,
    sweeps,
    traces,
    what_if,
)
from .display import showing_errors

_SPACING = """<style>
[data-testid=stMainBlockContainer] { padding: 4.2rem 2rem 3rem; }
[data-testid=stMainBlockContainer] > div, [data-testid=stSidebar] [data-testid=stVerticalBlock] { gap: .6rem; }
[data-testid=stSidebarHeader] { height: 3.75rem; margin-bottom: 0; }
[data-testid=stSidebarUserContent] { padding-bottom: 1rem; }
</style>"""
_PATHS = {"Open a network": "caffe"}  # Links to a page keep working when its title changes.
_LOGO = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 150 30" width="150" height="30">
<rect y="3" width="28" height="6" rx="2" fill="#0072B2"/>
<rect x="5" y="12" width="14" height="6" rx="2" fill="#E69F00"/>
<rect x="11" y="21" width="15" height="6" rx="2" fill="#009E73"/>
<text x="36" y="23" font-family="system-ui, sans-serif" font-size="21" font-weight="700"
 fill="#2F8FC7">Lanework</text></svg>"""


def show_app() -> None:
    st.set_page_config(page_title="Lanework", page_icon="📊", layout="wide", initial_sidebar_state=270)
    st.logo(_LOGO)
    st.html(_SPACING)
    home = st.Page(compare.show, title="Compare", default=True)
    others = {
        "Network": network,
        "What if": what_if,
        "Sweeps": sweeps,
        "Resources": resources,
        "Learn": learn,
        "Schedule it yourself": puzzles,
        "Runs": runs,
        "Open a network": open_network,
        "Traces": traces,
    }
    pages = [st.Page(view.show, title=title, url_path=_PATHS.get(title, slug(title))) for title, view in others.items()]
    page = st.navigation([home, *pages], position="top")
    st.session_state["home page"] = home
    st.session_state["page path"] = page.url_path
    with st.sidebar:
        new_run.show()
        st.html(f"<script>(() => {{{web.read('page.js')}}})()</script>", unsafe_allow_javascript=True)
    with st.container():  # Always there, so that the page below keeps its place, and its state.
        progress.show()
    with showing_errors():
        page.run()
    board().keep_a_worker_ready()
