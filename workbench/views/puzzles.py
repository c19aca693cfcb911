"""Schedule it yourself. Each plan comes here to be kept in the URL, and is checked again before it runs."""

import json
from functools import lru_cache

import streamlit as st

from lanework.engine.analysis.puzzle import Outcome
from lanework.engine.errors import InputError
from lanework.engine.spec.hand_plan import HandPlan

from .. import store
from ..present import web
from ..present.puzzles import BRIEFS, board_payload, measured_html, problems, puzzle_named
from ..server.tickets import Ticket
from ..store import Entry
from . import display, memory, picker, progress

_OWN_WAITS = "mine"
_POLL_S = 0.5


def show() -> None:
    st.html(display.WITHOUT_SIDEBAR)
    names = list(BRIEFS)
    name = display.url_control(
        st.pills,
        "Puzzle",
        "puzzle",
        names,
        names[0],
        lasting=True,
        resets=("plan", "waits"),
        format_func=lambda name: f"{names.index(name) + 1}. {BRIEFS[name].title}",
        label_visibility="collapsed",
    )
    _board(name)
    if waiting := [ticket for ticket in _own_runs(name) if ticket.active]:
        _follow(waiting[0])


@st.fragment
def _board(name: str) -> None:
    """A fragment, so that a move reruns nothing else."""
    puzzle, key = puzzle_named(name), f"board {name}"
    move = (st.session_state.get(key) or {}).get("move") or {}
    if move and move != st.session_state.get(f"{key} taken"):
        _remember(name, str(move["plan"]), bool(move["ownWaits"]))
        st.session_state[f"{key} taken"] = move
    with st.container():
        written, own_waits = _plan_of(name)
    outcome = puzzle.attempt(written, add_waits=not own_waits)
    payload = board_payload(name, outcome, own_waits) | {"moveId": move.get("moveId", 0)}
    js, css = web.component_script("board_component.js"), web.read("style.css") + web.read("puzzle.css")
    board = st.components.v2.component("lanework_board", js=js, css=css, isolate_styles=False)
    board(data=json.dumps(payload), key=key, on_move_change=lambda: None)
    _run_it(name, outcome)


def _plan_of(name: str) -> tuple[HandPlan, bool]:
    """From the URL or, after a change of page, as the visitor left it. The second is whether they place the waits."""
    puzzle, fresh = puzzle_named(name), (puzzle_named(name).start, False)
    if "plan" not in st.query_params:
        if (kept := memory.recall(f"plan {name}", fresh)) != fresh:
            _remember(name, str(kept[0]), kept[1])
        return kept
    try:
        written = puzzle.parse(st.query_params["plan"])
    except InputError as error:
        st.warning(display.plain(f"The plan in this link does not fit this puzzle, so it starts afresh. {error}"))
        return fresh
    linked = written, bool(written.waits) or st.query_params.get("waits") == _OWN_WAITS
    memory.keep(f"plan {name}", linked)
    return linked


def _remember(name: str, plan: str, own_waits: bool) -> None:
    """In one change, so that the browser's Back undoes one move."""
    st.query_params.from_dict({"puzzle": name, "plan": plan} | ({"waits": _OWN_WAITS} if own_waits else {}))


def _run_it(name: str, outcome: Outcome) -> None:
    puzzle, plan = puzzle_named(name), str(outcome.written)
    with st.container(horizontal=True, vertical_alignment="center"):
        pressed = st.button("Run it", type="primary", disabled=not outcome.sound, key="run-it")
        st.caption(
            "Trains with your plan on this machine, checks its numbers against eager PyTorch, and times it."
            if outcome.sound
            else "A plan with a race or a deadlock does not run."
        )
    with st.container(), display.showing_errors():
        if pressed and not outcome.sound:
            raise InputError(problems(puzzle, outcome)[0])
        if pressed:
            progress.start(puzzle.settings_for(outcome.written))
    ended = {ticket.settings.plan: ticket for ticket in _own_runs(name) if not ticket.active and ticket.path.exists()}
    if ended and (entry := store.find(ended.get(plan, [*ended.values()][-1]).path)):
        awaited = st.session_state.pop("just ended", None) == entry.id and plan in ended
        with display.showing_errors():
            display.show(_measured(name, entry, current=plan in ended, awaited=awaited), key="measured")


def _own_runs(name: str) -> list[Ticket]:
    return [ticket for ticket in progress.own_tickets() if puzzle_named(name).is_attempted_in(ticket.settings)]


@st.fragment(run_every=_POLL_S)
def _follow(ticket: Ticket) -> None:
    if not ticket.active:
        if ticket.state == "complete":
            picker.mark_seen(ticket.id)
        st.session_state["just ended"] = ticket.id
        st.rerun()
    st.caption(display.plain(f"Your plan is being run: {progress.state_of(ticket)}."))


@lru_cache(maxsize=8)
def _measured(name: str, entry: Entry, *, current: bool, awaited: bool) -> str:
    return measured_html(name, entry.load(), entry.id, current=current, awaited=awaited)
