"""Schedule it yourself: puzzles in which a student plans a step by hand.

The board in the browser sends each plan here, to be kept in the URL. A plan is checked again before it runs.
"""

import json
from dataclasses import dataclass
from functools import lru_cache

import streamlit as st

from lanework.engine.analysis.puzzle import Outcome
from lanework.engine.errors import InputError
from lanework.engine.spec.hand_plan import HandPlan

from ..present import web
from ..present.puzzles import PUZZLE_TEXTS, board_payload, measured_html, problems, puzzle_named
from ..server.tickets import Ticket
from ..store import Entry
from . import display, memory, picker, progress

_OWN_WAITS = "mine"  # The value of the URL parameter `waits` when the student places the waits.
_POLL_S = 0.5


@dataclass(frozen=True)
class _StudentPlan:
    plan: HandPlan
    own_waits: bool = False  # The student places the waits, which Lanework otherwise adds.


def show() -> None:
    names = list(PUZZLE_TEXTS)
    name = display.url_control(
        st.pills,
        "Puzzle",
        "puzzle",
        names,
        names[0],
        persistent=True,
        resets=("plan", "waits"),
        format_func=lambda name: f"{names.index(name) + 1}. {PUZZLE_TEXTS[name].title}",
        label_visibility="collapsed",
    )
    _board(name)
    if active := [ticket for ticket in _own_runs(name) if ticket.active]:
        _follow(active[0])


@st.fragment
def _board(name: str) -> None:
    """Draw the puzzle's board. It is a fragment, so that a move reruns nothing else."""
    key = f"board {name}"
    move = (st.session_state.get(key) or {}).get("move") or {}
    if move and move != st.session_state.get(f"{key} last move"):
        _put_in_url(name, str(move["plan"]), bool(move["ownWaits"]))
        st.session_state[f"{key} last move"] = move
    with st.container():
        current = _current_plan(name)
    outcome = puzzle_named(name).attempt(current.plan, add_waits=not current.own_waits)
    payload = board_payload(name, outcome, current.own_waits) | {"moveId": move.get("moveId", 0)}
    js = web.component_script("board_component.js")
    css = web.read("style.css") + web.read("puzzle.css")
    board = st.components.v2.component("lanework_board", js=js, css=css, isolate_styles=False)
    board(data=json.dumps(payload), key=key, on_move_change=lambda: None)
    _run_button(name, outcome)
    _show_measurement(name, str(outcome.written))


def _current_plan(name: str) -> _StudentPlan:
    """Return the plan in the URL or, after a change of page, the plan as the visitor left it."""
    puzzle = puzzle_named(name)
    initial = _StudentPlan(puzzle.start)
    if "plan" not in st.query_params:
        remembered = memory.recall(f"plan {name}", initial)
        if remembered != initial:
            _put_in_url(name, str(remembered.plan), remembered.own_waits)
        return remembered
    try:
        plan = puzzle.parse(st.query_params["plan"])
    except InputError as error:
        st.warning(display.plain(f"The plan in this link does not fit this puzzle, so the puzzle starts over. {error}"))
        return initial
    linked = _StudentPlan(plan, own_waits=bool(plan.waits) or st.query_params.get("waits") == _OWN_WAITS)
    memory.keep(f"plan {name}", linked)
    return linked


def _put_in_url(name: str, plan: str, own_waits: bool) -> None:
    query = {"puzzle": name, "plan": plan}
    if own_waits:
        query["waits"] = _OWN_WAITS
    st.query_params.from_dict(query)  # One change, so that the browser's Back undoes one move.


def _run_button(name: str, outcome: Outcome) -> None:
    puzzle = puzzle_named(name)
    with st.container(horizontal=True, vertical_alignment="center"):
        pressed = st.button("Run it", type="primary", disabled=not outcome.sound, key="run-it")
        st.caption(
            "Trains with your plan on this machine, checks the result against eager PyTorch, and times it."
            if outcome.sound
            else "A plan with a race or a deadlock cannot be run."
        )
    with st.container(), display.showing_errors():
        if pressed and not outcome.sound:
            raise InputError(problems(puzzle, outcome)[0])
        if pressed:
            progress.start(puzzle.settings_for(outcome.written))


def _show_measurement(name: str, plan: str) -> None:
    """Show the visitor's finished run of `plan`, or else their latest run of this puzzle."""
    ended = {ticket.settings.plan: ticket for ticket in _own_runs(name) if not ticket.active and ticket.path.exists()}
    if not ended:
        return
    is_current = plan in ended
    entry = picker.entry_of(ended[plan] if is_current else list(ended.values())[-1])
    if entry:
        just_ended = st.session_state.pop("just ended", None) == entry.id
        with display.showing_errors():
            html = _measured_html(name, entry, current=is_current, awaited=just_ended and is_current)
            display.show(html, key="measured")


def _own_runs(name: str) -> list[Ticket]:
    return [ticket for ticket in progress.own_tickets() if puzzle_named(name).is_attempted_in(ticket.settings)]


@st.fragment(run_every=_POLL_S)
def _follow(ticket: Ticket) -> None:
    """Show a run's progress, and redraw the page when it ends."""
    if not ticket.active:
        if ticket.state == "complete":
            picker.mark_seen(ticket.id)
        st.session_state["just ended"] = ticket.id
        st.rerun()
    st.caption(display.plain(f"Your plan is being run: {progress.state_of(ticket)}."))


@lru_cache(maxsize=8)
def _measured_html(name: str, entry: Entry, *, current: bool, awaited: bool) -> str:
    return measured_html(name, entry.load(), entry.id, current=current, awaited=awaited)
