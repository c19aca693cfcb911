"""Join a class, see one's own private link, and sign out."""

import streamlit as st

from ..present import web
from ..present.puzzles import PUZZLE_TEXTS
from ..present.render import render
from ..server.address import public_link
from ..server.class_work import work_of
from ..server.roster import Student, roster
from ..server.session import sign_in_id, visitor
from . import display, picker

_JUST_JOINED = "just joined"
_PRIVATE_LINK_HINT = (
    "It brings back your runs, drafts and solved puzzles on any computer. Anyone who has it can act as you, "
    "so keep it to yourself."
)

# Appends a name to the menu's second item, Class. A page's title cannot hold it, because titles are Markdown.
_NAME_IN_MENU_CSS = """<style>nav > :nth-child(2) p::after {{
  content: ": {name}"; display: inline-block; max-width: 10em; overflow: hidden; text-overflow: ellipsis;
  white-space: pre; vertical-align: bottom;
}}</style>"""


def is_admitted() -> bool:
    """Return whether this tab may see the pages. In a class, a newcomer may not, nor a browser that has signed out."""
    sign_in = sign_in_id()
    return sign_in is None or roster().visitor_of(sign_in) is not None


def show_entrance() -> None:
    """Draw what a tab that is not admitted sees in place of every page."""
    sign_in = sign_in_id()
    assert sign_in
    with st.container(horizontal_alignment="center"), st.container(width=520):
        if roster().is_signed_in(sign_in):
            _join_form(sign_in)
            return
        st.subheader("This tab is signed out", anchor=False)
        st.html('<a href="./">Sign in again</a>')


def show_name_in_menu() -> None:
    """Show who is signed in on every page, so that no one works under another's name on a borrowed computer."""
    escaped = "".join(f"\\{ord(character):06x}" for character in roster().name_of(visitor().id))
    st.html(_NAME_IN_MENU_CSS.format(name=escaped))


def show_welcome() -> None:
    """Show a student who has just joined their private link, until they dismiss it."""
    if st.session_state.get(_JUST_JOINED) and (student := roster().student(visitor().id)):
        with st.container(border=True, key="welcome"):
            st.markdown(f"**Save your private link.** {_PRIVATE_LINK_HINT} It is also on the Class page.")
            with st.container(horizontal=True, vertical_alignment="center"):
                show_link(student.token)
                st.button("I have saved it", on_click=st.session_state.pop, args=(_JUST_JOINED, None))


def show_student_page(student: Student) -> None:
    st.session_state.pop(_JUST_JOINED, None)
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text(f"You have joined as {student.name}.", width="stretch")
        with st.popover("Change your name"):
            rename_form(student)
        sign_out_button("Save your private link first, or you will have to ask the lecturer for it.")
    st.markdown(f"**Your private link.** {_PRIVATE_LINK_HINT}")
    show_link(student.token)
    st.markdown("**Your work.** The lecturer can see it. Other students see a run only if the lecturer shares it.")
    show_work(student)


def show_work(student: Student) -> None:
    """Draw all of one student's runs and solved puzzles."""
    html = render("class_work", work=work_of([student]), puzzles=PUZZLE_TEXTS, max_runs=None, manages=False)
    if action := display.show(html, key="student work"):
        picker.open_run(action.removeprefix("open "))


def show_link(token: str) -> None:
    component = st.components.v2.component(
        "lanework_link", js=web.component_script("link_component.js"), css=web.stylesheet(), isolate_styles=False
    )
    component(data=public_link(token=token))


def rename_form(student: Student) -> None:
    with st.form("rename student", border=False):
        name = st.text_input("Name", student.name)
        if st.form_submit_button("Save the name"):
            with display.showing_errors():
                roster().rename(student.id, name)
                st.rerun()


def sign_out_button(hint: str) -> None:
    if st.button("Sign out", help=hint):
        roster().sign_out(sign_in_id() or "")
        st.rerun()


def _join_form(sign_in: str) -> None:
    st.subheader("Join the class", anchor=False)
    with st.form("join", border=False):
        name = st.text_input("Your name", help="The lecturer sees it beside your runs and solved puzzles.")
        if st.form_submit_button("Join", type="primary"):
            with display.showing_errors():
                roster().join(sign_in, name)
                st.session_state[_JUST_JOINED] = True
                st.rerun()
    st.caption("If you have joined before, open your private link instead, to get your work back.")
    display.preload_scripts()  # While the student types.
