"""The Traces page, which explains any PyTorch profiler trace: where its time went, why, and what to do."""

from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import streamlit as st

from lanework.engine.analysis.traces.events import Trace
from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.analysis.traces.steps import step_times
from lanework.engine.runs import folders

from ..present.sample_traces import SAMPLE_TRACES
from ..present.trace_view import TraceView, scope_title
from ..reports import TRACE_FORMATS
from ..server import hosting
from ..server.uploads import Upload
from . import display
from .memory import kept, kept_upload

_RECORDING_EXAMPLE = """from torch.profiler import ProfilerActivity, profile, schedule

activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
steps = schedule(wait=1, warmup=2, active=3)
with profile(activities=activities, schedule=steps) as profiler:
    for _ in range(6):
        train_step()
        profiler.step()
profiler.export_chrome_trace("trace.json")"""


class _OpenTrace:
    """A parsed trace, with the views of it that were shown last."""

    def __init__(self, source_id: str, name: str, trace: Trace, origin: str = "", cached_views: int = 2) -> None:
        self.source_id = source_id
        self.trace = trace
        self.explain = lru_cache(cached_views)(partial(_explain, source_id, name, trace, origin))

    @cached_property
    def outlier_steps(self) -> set[str]:
        return {step.step for step in step_times(self.trace) if step.outlier}


# By the upload's id. The tabs that show a trace hold the only strong references, so no visitor can evict another's.
_uploaded_traces: WeakValueDictionary[str, _OpenTrace] = WeakValueDictionary()
_TAB_TRACE = "open trace"


def show() -> None:
    left, right = st.columns([3, 2], vertical_alignment="bottom")
    with left:
        hint = "A .json or .json.gz file, from any version or GPU."
        file = kept_upload("A PyTorch profiler trace", key="trace file", help=hint)
    if not file:
        st.session_state.pop(_TAB_TRACE, None)
    if file:
        opened = _open_upload(file)
    elif sample := _chosen_sample():
        opened = _open_sample(sample)
    else:
        st.caption("See where the GPU's time goes in your own code, why it is idle, and what to do. To record a trace:")
        st.code(_RECORDING_EXAMPLE)
        return
    trace, step = opened.trace, None
    with right, st.container(horizontal=True, vertical_alignment="bottom", horizontal_alignment="right"):
        if trace.steps and trace.events:
            choices = [None, *trace.steps]
            outliers = opened.outlier_steps
            step = kept(
                st.selectbox,
                "Step",
                choices,
                index=choices.index(_default_step(trace)),
                format_func=lambda step: scope_title(step) + (" (an outlier)" if step in outliers else ""),
                placeholder=scope_title(None),
                key=f"step of {opened.source_id}",
                help="One ProfilerStep, including any time that the GPU waited. The first is often a warm-up.",
            )
        view, html = opened.explain(step)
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


def _open_upload(file: Upload) -> _OpenTrace:
    opened = _uploaded_traces.get(file.id)
    if opened is None:
        with st.spinner("Reading the trace…"):
            opened = _OpenTrace(file.id, file.name, read_trace(file.content, file.name, hosting.unpacked_limit()))
            _uploaded_traces[file.id] = opened
            st.session_state[_TAB_TRACE] = opened  # Before the spinner ends, where a rerun can interrupt the script.
    st.session_state[_TAB_TRACE] = opened
    return opened


@cache
def _open_sample(name: str) -> _OpenTrace:
    """Return a sample trace. Everyone shares it, so the view of each of its steps is kept."""
    sample = SAMPLE_TRACES[name]
    trace = sample.load()
    return _OpenTrace(name, name, trace, sample.origin, cached_views=len(trace.steps) + 1)


def _explain(source_id: str, name: str, trace: Trace, origin: str, step: str | None) -> tuple[TraceView, str]:
    view = TraceView.of(name, trace, step, origin)
    return view, view.html(f"trace-{source_id[:8]}-{step}")
