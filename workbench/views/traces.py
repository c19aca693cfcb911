"""Any PyTorch profiler trace, in Lanework's timeline."""

import streamlit as st

from lanework.engine.analysis.traces.reader import Trace, read_trace
from lanework.engine.analysis.traces.summary import summarise

from ..present import tables, wording
from ..present.charts.timeline import timeline_payload
from ..present.charts.trace_panels import MOST_EVENTS, trace_panels
from ..present.render import render
from ..server import hosting
from . import display
from .memory import Upload, kept, kept_upload

_WHOLE = "the whole trace"
_HOW = """from torch.profiler import ProfilerActivity, profile

with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
    train_step()
profiler.export_chrome_trace("trace.json")"""


def show() -> None:
    left, right = st.columns([3, 1], vertical_alignment="bottom")
    with left:
        hint = "A .json or .json.gz file, from any version or GPU."
        file = kept_upload("A PyTorch profiler trace", key="trace file", help=hint)
    if file is None:
        st.caption("See how much overlaps in a trace of your own code. To record one:")
        st.code(_HOW)
        return
    trace = _read(file.id, file.name, file)
    step = None
    if steps := trace.steps:
        step = kept(
            right.selectbox,
            "Step",
            [None, *steps],
            index=len(steps) // 2 + 1 if len(steps) > 1 else 0,
            format_func=lambda step: _WHOLE if step is None else f"step {step}",
            placeholder=_WHOLE,
            key=f"step of {file.id}",
            help="What one ProfilerStep launched. The first is often a warm-up.",
        )
    shown = trace if step is None else trace.only_step(step)
    summary, panels, key = summarise(shown), trace_panels(shown), f"trace-{file.id[:8]}-{step}"
    html = render(
        "trace",
        name=f"{file.name}, {_WHOLE if step is None else f'step {step}'}",
        verdict=wording.trace_verdict(summary),
        totals=tables.trace(summary),
        timeline=timeline_payload(panels, key, colour="kind") if panels else None,
        hidden=max(len(shown.events) - MOST_EVENTS, 0),
    )
    display.show(html)


@st.cache_resource(max_entries=2, show_spinner="Reading the trace…")
def _read(file_id: str, name: str, _file: Upload) -> Trace:
    return read_trace(_file.content, name, hosting.unpacked_limit())
