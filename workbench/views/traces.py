"""The Traces page, which explains any PyTorch profiler trace: where its time went, why, and what to do."""

from functools import partial
from pathlib import Path

import streamlit as st

from lanework.engine.analysis.traces.events import Trace
from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.analysis.traces.steps import step_times
from lanework.engine.runs import folders

from ..present.sample_traces import SAMPLE_TRACES
from ..present.trace_view import TraceView, scope_title
from ..reports import TRACE_FORMATS
from ..server import hosting
from . import display
from .memory import Upload, kept, kept_upload

_RECORDING_EXAMPLE = """from torch.profiler import ProfilerActivity, profile, schedule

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
    if file:
        source_id, name, origin = file.id, file.name, ""
        trace = _read(file.id, file.name, file)
    elif sample := _chosen_sample():
        source_id, name, origin = sample, sample, SAMPLE_TRACES[sample].origin
        trace = _read_sample(sample)
    else:
        st.caption("See where the GPU's time goes in your own code, why it is idle, and what to do. To record a trace:")
        st.code(_RECORDING_EXAMPLE)
        return
    step = None
    with right, st.container(horizontal=True, vertical_alignment="bottom", horizontal_alignment="right"):
        if trace.steps and trace.events:
            choices = [None, *trace.steps]
            outliers = _outlier_steps(source_id, trace)
            step = kept(
                st.selectbox,
                "Step",
                choices,
                index=choices.index(_default_step(trace)),
                format_func=lambda step: scope_title(step) + (" (an outlier)" if step in outliers else ""),
                placeholder=scope_title(None),
                key=f"step of {source_id}",
                help="One ProfilerStep, including any time that the GPU waited. The first is often a warm-up.",
            )
        view, html = _explain(source_id, name, step, origin, trace)
        _download_buttons(view)
    display.show(html)


def _chosen_sample() -> str | None:
    return kept(
        st.pills,
        "Or try a sample",
        list(SAMPLE_TRACES),
        format_func=lambda name: SAMPLE_TRACES[name].title,
        key="sample trace",
    )


def _default_step(trace: Trace) -> str | None:
    """Return the middle one of the steps that launched GPU work, or None (the whole trace) if there is only one."""
    launching = {event.step for event in trace.events}
    steps = [step for step in trace.steps if step in launching]
    return steps[len(steps) // 2] if len(steps) > 1 else None


def _download_buttons(view: TraceView) -> None:
    name = folders.slug(f"{Path(view.name.removesuffix('.gz')).stem} {view.scope if view.trace.step else 'report'}")
    with st.popover("Report"):
        for ending, form in TRACE_FORMATS.items():
            data = partial(form.write, view)
            display.download_button(form.title, data, name + ending, form.mime, width="stretch")


@st.cache_resource(max_entries=2, show_spinner="Reading the trace…")
def _read(file_id: str, name: str, _file: Upload) -> Trace:
    return read_trace(_file.content, name, hosting.unpacked_limit())


@st.cache_resource(show_spinner=False)
def _read_sample(name: str) -> Trace:
    return SAMPLE_TRACES[name].load()


@st.cache_resource(max_entries=2, show_spinner=False)
def _outlier_steps(source_id: str, _trace: Trace) -> set[str]:
    return {step.step for step in step_times(_trace) if step.outlier}


@st.cache_resource(max_entries=2, show_spinner=False)
def _explain(source_id: str, name: str, step: str | None, origin: str, _trace: Trace) -> tuple[TraceView, str]:
    view = TraceView.of(name, _trace, step, origin)
    return view, view.html(f"trace-{source_id[:8]}-{step}")
