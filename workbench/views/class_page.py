"""Class, on a shared server: the lecturer's link, queue, students and download. A student sees their own page."""

import os
from dataclasses import dataclass
from datetime import date
from urllib.parse import urlsplit

import streamlit as st

from ..present.puzzles import PUZZLE_TEXTS
from ..present.render import render
from ..server.access import LECTURER_VARIABLE, TOKEN_VARIABLE
from ..server.address import is_loopback, public_link
from ..server.class_archive import class_archive
from ..server.class_work import work_of
from ..server.job_board import board
from ..server.roster import roster
from ..server.session import sign_in_id, visitor
from ..server.tickets import Ticket
from . import display, membership, picker, progress, starter_network

_POLL_S = 3.1  # Not the status strip's period, because a poll that arrives during another is dropped.
_RUNS_PER_ROW = 4
_PENDING_STUDENT = "student dialog"
_LOOPBACK_WARNING = (
    "**This link works only on this computer.**  \nFor students on other computers, start the server with "
    "`--host 0.0.0.0`, or give your proxy's address with `--public-url`."
)


@dataclass(frozen=True)
class _QueueRow:
    ticket: Ticket
    owner: str
    status: str


def show() -> None:
    if student := roster().student(visitor().id):
        membership.show_student_page(student)
        return
    _check_is_lecturer()
    display.introduce("The class's link.", "A student who opens it gives a name, and gets a private link of their own.")
    membership.show_link(roster().class_token)
    if is_loopback(urlsplit(public_link()).netloc):
        st.warning(_LOOPBACK_WARNING)
    with st.container(horizontal=True, vertical_alignment="center"):
        display.download_button(
            "Download everyone's work",
            lambda: class_archive(work_of(roster().students())),
            f"lanework-class-{date.today()}.zip",
            "application/zip",
            help="A folder for each student, and CSV tables of the students and of their runs.",
        )
        starter_network.show_lecturers_menu()
        _links_menu()
        st.space("stretch")
        membership.sign_out_button(
            "To come back, you need the lecturer's link. It is under Links, and the server prints it when it starts."
        )
    st.fragment(_queue_and_students, run_every=_POLL_S)()
    if student_id := st.session_state.pop(_PENDING_STUDENT, None):
        _student_details(student_id)


def _check_is_lecturer() -> None:
    """Stop the script unless the lecturer is still signed in. A fragment or a dialog can outlast the sign-in."""
    if not visitor().manages_all:
        st.stop()


def _queue_and_students() -> None:
    _check_is_lecturer()
    active = [ticket for ticket in board().tickets() if ticket.active]
    with st.container(horizontal=True, vertical_alignment="center"):
        waiting = f"{len(board().waiting())} waiting"
        st.markdown(f"**Queue** · {waiting}" + (" · :orange[**paused**]" if board().is_paused else ""), width="content")
        _pause_button()
    rows = [_QueueRow(ticket, roster().name_of(ticket.owner), progress.state_of(ticket)) for ticket in active]
    queue_action = display.show(render("class_queue", rows=rows), key="queue")

    students = sorted(roster().students(), key=lambda student: student.name.casefold())
    st.markdown(f"**Students** · {len(students)} joined")
    html = render("class_work", work=work_of(students), puzzles=PUZZLE_TEXTS, max_runs=_RUNS_PER_ROW, manages=True)
    students_action = display.show(html, key="students")
    if action := queue_action or students_action:
        _carry_out(*action.split(" ", maxsplit=1))


def _pause_button() -> None:
    is_paused = board().is_paused
    hint = "While it is paused, the running run finishes, and students can still add theirs."
    if st.button("Resume the queue" if is_paused else "Pause the queue", help=hint):
        with display.showing_errors():
            board().set_paused(paused=not is_paused)
            st.rerun()


def _carry_out(verb: str, target_id: str) -> None:
    if verb == "open":
        picker.open_run(target_id)
    elif verb == "student":
        st.session_state[_PENDING_STUDENT] = target_id  # A fragment's own dialog would close at its next poll.
    elif ticket := board().find(target_id):
        board().cancel(ticket, visitor())
    st.rerun()


def _links_menu() -> None:
    with st.popover("Links", key="links"), display.showing_errors():
        hint = "The old one stops working. Students who have joined stay signed in."
        if _replace_button("Replace the class's link", TOKEN_VARIABLE, hint):
            roster().replace_class_token()
            st.rerun()
        hint = "The old one stops working, and your other browsers are signed out."
        if _replace_button("Replace the lecturer's link", LECTURER_VARIABLE, hint):
            roster().replace_lecturer_token(kept_sign_in_id=sign_in_id())
            st.markdown("It is replaced. Save the new one.")
        with st.expander("Show the lecturer's link"):
            membership.show_link(roster().lecturer_token)


def _replace_button(label: str, variable: str, hint: str) -> bool:
    is_fixed = bool(os.environ.get(variable))
    pressed = st.button(label, disabled=is_fixed)
    st.caption(f"`{variable}` chooses its token. Change that, and restart the server." if is_fixed else hint)
    return pressed


@st.dialog("A student's work and link", width="large")
def _student_details(student_id: str) -> None:
    _check_is_lecturer()
    student = roster().student(student_id)
    assert student
    membership.show_work(student)
    with st.expander("Private link"), display.showing_errors():
        st.caption("Give this only to the student. Replacing it signs out their browsers, and keeps their work.")
        if st.button("Replace this link"):
            roster().replace_student_token(student_id)
        membership.show_link((roster().student(student_id) or student).token)
    with st.expander("Change the name"):
        membership.rename_form(student)
