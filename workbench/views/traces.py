"""Any PyTorch profiler trace: where its time went, why, and what to do."""

from functools import partial
from pathlib import Path

import streamlit as st

from lanework.engine.analysis.traces.events import Trace
from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.runs import folders

from ..present.trace_view import WHOLE, TraceView
from ..reports import TRACE_FORMS
from ..server import hosting
from . import display
from .memory import Upload, kept, kept_upload

_HOW = """from torch.profiler import ProfilerActivity, profile, schedule

activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
steps = schedule(wait=1, warmup=2, active=3)
with profile(activities=activities, schedule=steps) as profiler:
    for _ in range(6):
        train_step()
        profiler.step()
profiler.export_chrome_trace("trace.json")"""


def show() -> None:
    left, right = st.columns([3, 2], vertical_alignment="bottom")
    with left:
        hint = "A .json or .json.gz file, from any version or GPU."
        file = kept_upload("A PyTorch profiler trace", key="trace file", help=hint)
    if file is None:
        st.caption(
            "See where the GPU's time goes in your own code, why it stands idle, and what to do. To record a trace:"
        )
        st.code(_HOW)
        return
    trace, step = _read(file.id, file.name, file), None
    with right, st.container(horizontal=True, vertical_alignment="bottom", horizontal_alignment="right"):
        if steps := trace.steps:
            step = kept(
                st.selectbox,
                "Step",
                [None, *steps],
                index=len(steps) // 2 + 1 if len(steps) > 1 else 0,
                format_func=lambda step: WHOLE if step is None else f"step {step}",
                placeholder=WHOLE,
                key=f"step of {file.id}",
                help="The time in which one ProfilerStep's work ran. The first is often a warm-up.",
            )
        view, html = _explained(file.id, file.name, step, trace)
        _downloads(view)
    display.show(html)


def _downloads(view: TraceView) -> None:
    name = folders.slug(f"{Path(view.name.removesuffix('.gz')).stem} {view.scope if view.trace.step else 'report'}")
    with st.popover("Report"):
        for ending, form in TRACE_FORMS.items():
            data = partial(form.write, view)
            st.download_button(form.title, data, name + ending, form.mime, on_click="ignore", width="stretch")


@st.cache_resource(max_entries=2, show_spinner="Reading the trace…")
def _read(file_id: str, name: str, _file: Upload) -> Trace:
    return read_trace(_file.content, name, hosting.unpacked_limit())


@st.cache_resource(max_entries=2, show_spinner=False)
def _explained(file_id: str, name: str, step: str | None, _trace: Trace) -> tuple[TraceView, str]:
    view = TraceView.of(name, _trace, step)
    return view, view.html(f"trace-{file_id[:8]}-{step}")
