"""Schedule it yourself: puzzles in which a student plans a step by hand.

The board in the browser sends each plan here, to be kept in the URL. A plan is checked again before it runs.
"""

import json
from functools import lru_cache, partial

import streamlit as st

from lanework.engine.analysis.puzzle import Outcome
from lanework.engine.errors import InputError

from ..present import web
from ..present.puzzles import (
    PUZZLE_TEXTS,
    PuzzleProgress,
    WrittenPlan,
    board_payload,
    measured_html,
    problems,
    puzzle_named,
)
from ..reports.puzzle_script import puzzle_script
from ..server import solved_puzzles
from ..server.session import visitor
from ..server.tickets import Ticket
from ..store import CACHED_RUNS, Entry
from . import display, memory, picker, progress

_OWN_WAITS = "mine"  # The value of the URL parameter `waits` when the student places the waits.
_POLL_S = 0.5


class _BoardMove(WrittenPlan):
    move_id: int
    progress: PuzzleProgress


def show() -> None:
    names = list(PUZZLE_TEXTS)
    solved = solved_puzzles.solved_by(visitor().id)

    def label(name: str) -> str:
        return f"{names.index(name) + 1}. {PUZZLE_TEXTS[name].title}{' ✓' if name in solved else ''}"

    with st.container(horizontal=True, vertical_alignment="center"):
        name = display.url_control(
            st.pills,
            "Puzzle",
            "puzzle",
            names,
            names[0],
            persistent=True,
            resets=("plan", "waits"),
            format_func=label,
            label_visibility="collapsed",
        )
        st.space("stretch")
        large = display.url_control(
            st.toggle, "Large type", "large", (False, True), False, persistent=True, help="For a projector."
        )
    _board(name, large=large)
    if active := [ticket for ticket in _own_runs(name) if ticket.active]:
        progress.follow(active[0], _follow, _POLL_S)


@st.fragment
def _board(name: str, *, large: bool) -> None:
    """Draw the puzzle's board. It is a fragment, so that a move reruns nothing else."""
    key = f"board {name}"
    sent = (st.session_state.get(key) or {}).get("move")
    move = _BoardMove.model_validate(sent) if sent else None
    has_new_tick = False
    with st.container():
        if move and move != st.session_state.get(f"{key} last move"):
            st.session_state[f"{key} last move"] = move
            _put_in_url(name, move)
            memory.keep(f"progress {name}", move.progress)
            with display.showing_errors():
                has_new_tick = _record_if_solved(name, move.progress)
        current = _current_plan(name)
    outcome = _attempt(name, current)
    student_progress = _current_progress(name)
    payload = board_payload(name, outcome, current.own_waits, student_progress) | {
        "moveId": move.move_id if move else 0
    }
    view = {"evaluation": payload, "progress": student_progress.model_dump(by_alias=True), "large": large}
    js = web.component_script("board_component.js")
    css = web.read("style.css") + web.read("puzzle.css")
    board = st.components.v2.component("lanework_board", js=js, css=css, isolate_styles=False)
    board(data=json.dumps(view), key=key, on_move_change=lambda: None)
    _plan_buttons(name, outcome)
    _show_measurement(name, str(outcome.written))
    if has_new_tick:
        st.rerun()  # The ticks are outside this fragment.


def _attempt(name: str, written: WrittenPlan) -> Outcome:
    puzzle = puzzle_named(name)
    return puzzle.attempt(puzzle.parse(written.plan), add_waits=not written.own_waits)


def _record_if_solved(name: str, student_progress: PuzzleProgress) -> bool:
    """Check what the board reports as the student's answer, and record it. Return whether that is news."""
    puzzle = puzzle_named(name)
    solution = student_progress.solution
    if name in solved_puzzles.solved_by(visitor().id):
        return False
    if puzzle.is_impossible and student_progress.claimed:
        solved_puzzles.record(visitor().id, name, "")
        return True
    if solution and puzzle.beats_target(_attempt(name, solution)):
        solved_puzzles.record(visitor().id, name, solution.plan, own_waits=solution.own_waits)
        return True
    return False


def _saved_solution(name: str) -> WrittenPlan | None:
    solved = solved_puzzles.solved_by(visitor().id).get(name)
    return WrittenPlan(plan=solved.plan, own_waits=solved.own_waits) if solved and solved.plan else None


def _current_progress(name: str) -> PuzzleProgress:
    """Return what the visitor has done in a puzzle. Their answer outlives a restart, and the rest a reload."""
    remembered = memory.recall(f"progress {name}", PuzzleProgress())
    if name not in solved_puzzles.solved_by(visitor().id):
        return remembered
    answer = {"claimed": True} if puzzle_named(name).is_impossible else {"solution": _saved_solution(name)}
    return remembered.model_copy(update=answer)


def _current_plan(name: str) -> WrittenPlan:
    """Return the plan in the URL, or else the plan as the visitor left it, or else their solution."""
    puzzle = puzzle_named(name)
    initial = WrittenPlan(plan=str(puzzle.start))
    if "plan" not in st.query_params:
        remembered = memory.recall(f"plan {name}", None) or _saved_solution(name) or initial
        if remembered != initial:
            _put_in_url(name, remembered)
        return remembered
    try:
        plan = puzzle.parse(st.query_params["plan"])
    except InputError as error:
        st.warning(display.plain(f"The plan in this link does not fit this puzzle, so the puzzle starts over. {error}"))
        return initial
    linked = WrittenPlan(plan=str(plan), own_waits=bool(plan.waits) or st.query_params.get("waits") == _OWN_WAITS)
    memory.keep(f"plan {name}", linked)
    return linked


def _put_in_url(name: str, written: WrittenPlan) -> None:
    query = st.query_params.to_dict() | {"puzzle": name, "plan": written.plan, "waits": _OWN_WAITS}
    if not written.own_waits:
        del query["waits"]
    if query != st.query_params.to_dict():
        st.query_params.from_dict(query)  # One change, so that the browser's Back undoes one move.


def _plan_buttons(name: str, outcome: Outcome) -> None:
    puzzle = puzzle_named(name)
    if outcome.deadlock:
        caption = "A plan with a deadlock can be neither run nor exported."
    elif outcome.races:
        caption = "A plan with a race cannot be run here. Export it to see what the race does."
    else:
        caption = "Run it trains with your plan on this machine, checks the result against eager PyTorch, and times it."
    with st.container(horizontal=True, vertical_alignment="center"):
        pressed = st.button("Run it", type="primary", disabled=not outcome.sound, key="run-it")
        if not outcome.deadlock:
            display.download_button(
                "Export as PyTorch",
                partial(puzzle_script, name, outcome),
                f"{name.replace('-', '_')}.py",
                "text/x-python",
                help="A script with your plan as CUDA streams and events. It needs only torch.",
            )
        st.caption(caption)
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


def _follow(ticket: Ticket) -> None:
    """Show a run's progress, and redraw the page when it ends."""
    progress.skip_polls_without_progress(ticket)
    if not ticket.active:
        if ticket.state == "complete":
            picker.mark_seen(ticket.id)
        st.session_state["just ended"] = ticket.id
        st.rerun()
    if ticket.state == "waiting":
        st.caption("Your plan is waiting for its turn. The top of the page says for how long.")
    else:
        st.caption(display.plain(f"Your plan is being run: {progress.state_of(ticket)}."))


@lru_cache(maxsize=CACHED_RUNS)
def _measured_html(name: str, entry: Entry, *, current: bool, awaited: bool) -> str:
    return measured_html(name, entry.load(), entry.id, current=current, awaited=awaited)
