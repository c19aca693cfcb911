"""The frame around every page: the navigation, the form for a new run, and the status of runs in progress."""

from itertools import chain
from pathlib import Path

import streamlit as st

from lanework.engine.runs.folders import slug

from ..present import web
from ..privacy import is_hosted
from ..server import polls
from ..server.job_board import board
from ..server.session import visitor
from . import (
    class_page,
    compare,
    learn,
    membership,
    network,
    new_run,
    open_network,
    predict_button,
    profile_script,
    progress,
    puzzles,
    resources,
    runs,
    sweeps,
    traces,
    what_if,
)
from .display import preload_scripts, showing_errors

_SPACING_CSS = """<style>
[data-testid=stMainBlockContainer] { padding: 3.75rem clamp(1rem, 3vw, 2rem) 3rem; --lw-header-height: 3.75rem; }
[class*=st-key-picker] { min-width: 15rem; }
:has(> .st-key-scripts) { display: none; }
[data-testid=stMainBlockContainer] > div, [data-testid=stSidebar] [data-testid=stVerticalBlock] { gap: .6rem; }
[data-testid=stSidebarHeader] { height: 3.75rem; margin-bottom: 0; }
[data-testid=stSidebarUserContent] { padding-bottom: 1rem; }
[class*=st-key-job-] { padding: .35rem .4rem .35rem 1rem; }
:is([class*=st-key-job-], [class*=st-key-outcome-]) { gap: .5rem; }
[class*=st-key-outcome-] [data-testid=stAlertContainer] { padding: .45rem 1rem; }
[data-testid=stVerticalBlock]:has(> * > :is([class*=st-key-job-], [class*=st-key-outcome-])) {
  gap: .4rem;
}
.st-key-sandbox-status { min-height: 1.4rem; margin: -.5rem 0; }
:has(> .st-key-notices):not(:has(p)) { position: absolute; }
@media (prefers-reduced-motion) { [data-testid=stStatusWidgetRunningIcon] { display: none; } }
</style>"""
_MENUS = {  # Grouped by what the visitor came to do.
    "Measure": {"Open a network": open_network, "Profile a script": profile_script, "Sweeps": sweeps, "Runs": runs},
    "Explain": {"Network": network, "Resources": resources, "What if": what_if, "Traces": traces},
    "Learn": {"Lessons": learn, "Schedule it yourself": puzzles},
}
_PAGES_WITH_FORM = {"Compare", "Open a network", "Sweeps"}  # The others have the full width.
_PATHS = {"Open a network": "caffe", "Lessons": "learn"}  # Any other page's URL path follows from its title.
# Highlights the open page's menu and appends the page's title, which a closed menu would not show.
_CURRENT_MENU_CSS = """<style>
nav > :nth-child({position}) [data-testid=stTopNavSection] {{ background: rgba(128,128,128,.16); }}
nav > :nth-child({position}) [data-testid=stTopNavSection] p::after {{ content: ": {title}"; font-weight: 600; }}
</style>"""
_LOGO = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 150 30" width="150" height="30">
<rect y="3" width="28" height="6" rx="2" fill="#0072B2"/>
<rect x="5" y="12" width="14" height="6" rx="2" fill="#E69F00"/>
<rect x="11" y="21" width="15" height="6" rx="2" fill="#009E73"/>
<text x="36" y="23" font-family="system-ui, sans-serif" font-size="21" font-weight="700"
 fill="#2F8FC7">Lanework</text></svg>"""

_ICON = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 28 30">
<rect y="3" width="28" height="6" rx="2" fill="#0072B2"/>
<rect x="5" y="12" width="14" height="6" rx="2" fill="#E69F00"/>
<rect x="11" y="21" width="15" height="6" rx="2" fill="#009E73"/></svg>"""

_GUEST_NOTICE = (
    "You are a guest here: you can run the built-in networks, but no Python files, and you see only your own runs. "
    "The owner's link, with its token, is printed in the terminal where `lanework` was started. "
    "The token is also in the file `access/token`, in Lanework's data folder."
)
_FORM_FIXES_JS = Path(__file__).with_name("form_fixes.js").read_text(encoding="utf-8")


def show_app() -> None:
    """Draw the frame, and the page that the URL names."""
    st.set_page_config(page_title="Lanework", page_icon=_ICON, layout="wide", initial_sidebar_state=270)
    polls.resume_all()
    st.logo(_LOGO)
    st.html(_SPACING_CSS)
    home = st.Page(compare.show, title="Compare", default=True)
    top_level = [home, st.Page(class_page.show, title="Class", url_path="class")] if is_hosted() else [home]
    menus = {}
    for menu, modules in _MENUS.items():
        menus[menu] = [
            st.Page(module.show, title=title, url_path=_PATHS.get(title, slug(title)))
            for title, module in modules.items()
        ]
    is_admitted = membership.is_admitted()
    page = st.navigation({"": top_level, **menus}, position="top" if is_admitted else "hidden")
    if not is_admitted:
        membership.show_entrance()
        return
    if is_hosted():
        membership.show_name_in_menu()
    for position, pages in enumerate(menus.values(), start=len(top_level) + 1):  # CSS counts from 1.
        if page in pages:
            st.html(_CURRENT_MENU_CSS.format(position=position, title=page.title))
    st.session_state["pages"] = {each.title: each for each in chain(top_level, *menus.values())}
    st.session_state["page path"] = page.url_path
    if page.title in _PAGES_WITH_FORM:
        with st.sidebar:
            new_run.show()
    with st.container(key="scripts"):
        st.html(f"<script>(() => {{{web.read('page.js')}}})()</script>", unsafe_allow_javascript=True)
        st.html(f"<script>(() => {{{_FORM_FIXES_JS}}})()</script>", unsafe_allow_javascript=True)
        if page is home:
            preload_scripts()
    # Drawn even when empty, so that the page below keeps its position, and with it its state.
    with st.container(key="notices"):
        if visitor().is_guest:
            st.info(_GUEST_NOTICE)
        if page.title != "Class":
            membership.show_welcome()
        progress.show()
        if page.title not in _PAGES_WITH_FORM:
            # The browser keeps the last page's emptied sidebar until one more script ends, so one poll must be served.
            polls.resume_all()
        predict_button.show_status()
        st.session_state["link notices"] = st.empty()  # Where a page says that its link names a missing run.
    with showing_errors():
        page.run()
    board().keep_a_worker_ready()
