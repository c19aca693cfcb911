"""Runs in progress: their bars, Cancel, and opening the result when one ends."""

import streamlit as st

from lanework.engine.spec.settings import Settings

from .. import store
from ..server import hosting, job_board
from . import picker
from .display import plain, remember


def start(settings: Settings) -> None:
    st.session_state["job"] = job_board.submit(settings)
    st.session_state.pop("outcome", None)
    st.rerun()


def owns(run_id: str) -> bool:
    """On a shared server, a visitor may change only the runs that they made."""
    return not hosting.is_hosted() or run_id in st.session_state.get("own runs", ())


def claim(run_id: str) -> None:
    st.session_state.setdefault("own runs", set()).add(run_id)


def show(*, at_home: bool) -> None:
    running = job_board.running()
    adopted = None if hosting.is_hosted() else next(iter(running), None)
    job_id = st.session_state.pop("job", None) or st.query_params.get("job") or adopted
    job = job_board.find(job_id)
    if job and job_id in running:
        st.session_state["job"] = job_id
    remember("job", st.session_state.get("job"))
    if job and job_id not in running:
        path = job.orders[0].path
        # A saved run itself says how it ended.
        st.session_state["outcome"] = None if path.exists() else job.status
        if path.exists():
            claim(run_id := store.id_of(path))
            picker.choose(run_id)
            if not at_home:
                picker.open_run(run_id)
    if running:
        _bars(set(running))
    if status := st.session_state.get("outcome"):
        with st.container(horizontal=True, vertical_alignment="center"):
            (st.info if status.state == "cancelled" else st.error)(plain(status.message))
            st.button("Dismiss", on_click=st.session_state.pop, args=("outcome",))


@st.fragment(run_every=0.5)
def _bars(shown: set[str]) -> None:
    running = job_board.running()
    if set(running) != shown:
        st.rerun()
    for job_id, job in running.items():
        with st.container(horizontal=True, vertical_alignment="center", border=True):
            status = job.status
            st.progress(min(status.done, 1.0), plain(f"{job.orders[0].settings.network} · {status.message}"))
            may_cancel = not hosting.is_hosted() or job_id == st.session_state.get("job")
            if may_cancel and st.button("Cancel", key=f"cancel-{job_id}"):
                job.cancel()
                st.rerun()
