"""Open a network: upload or edit a Caffe prototxt or a Python file, see its layer graph, and run it."""

import ast
import hashlib
from dataclasses import dataclass
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically
from lanework.engine.spec.settings import Settings, parse_shape
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.caffe.selection import parse_stages
from lanework.engine.workloads.caffe.text_format import LineError

from ..jobs.job import Job
from ..jobs.messages import Limits, RunRequest
from ..present.outline_view import caffe_html, outline_html
from ..server import hosting
from ..server.drafts import Draft
from ..server.job_board import board
from ..server.session import visitor
from . import display, editor, file_chooser, memory, new_run, progress, tab_drafts
from .display import plain, showing_errors
from .editor import SourceProblem
from .python_networks import NetworkCandidates, find_networks

_DRAWING_LIMITS = Limits(seconds=120, memory_mib=2**30)
_PYTHON_HINT = (
    "This file is your own code, so it runs only when you press a button. "
    "If it imports other files from its folder, type its path in the sidebar instead, as in `model.py:Net`."
)


@dataclass(frozen=True)
class _DrawnGraph:
    editor_key: str  # Of the draft that it was drawn from.
    html: str


@dataclass(frozen=True)
class _DrawAttempt:
    """The last press of "Draw its graph"."""

    network: str
    problem: SourceProblem | None


def show() -> None:
    display.introduce("Would your own network gain?", "Upload or edit its Python or Caffe file, and run it.")
    left, right = st.columns([6, 5], gap="medium")
    with left:
        draft = file_chooser.show()
        editor_area = st.container()
        fields = st.container(horizontal=True)
    hint = "One sample's shape, such as 3,224,224. It applies to this file only, and overrides the file's own."
    draft = _draft_field(fields, draft, "input_shape", "Its input shape", placeholder="the file's own", hint=hint)
    with right:
        buttons = st.container(horizontal=True)
        if draft.language == tab_drafts.CAFFE:
            hint = "The Caffe stages to enable, separated by commas."
            draft = _draft_field(fields, draft, "stages", "Stages", placeholder="none", hint=hint)
            problem = _show_caffe(draft, buttons)
        else:
            problem = _show_python(draft, fields, buttons)
    with buttons:
        editor.download_button(draft)
    tab_drafts.show_in_url(draft)
    with editor_area:
        editor.show(draft, problem)


def _draft_field(place: DeltaGenerator, draft: Draft, field: str, label: str, *, placeholder: str, hint: str) -> Draft:
    """Draw a text box for a field of the draft, and return the draft with the box's value."""
    key = f"{field} of {draft.editor_key}"
    # The saved value is only the default. After a restart, the browser may have a newer one.
    value = place.text_input(label, getattr(draft, field), placeholder=placeholder, help=hint, live=True, key=key)
    return tab_drafts.edit(draft.language, **{field: value})


def _show_caffe(draft: Draft, buttons: DeltaGenerator) -> SourceProblem | None:
    """Parse a prototxt, draw its graph, and run it if asked. Return what is wrong with the text, if anything."""
    run_pressed = _run_button(buttons)
    problem = None
    with st.container():
        try:
            stages = parse_stages(draft.stages)
            net = read_net(draft.text, draft.name, stages=stages, input_shape=parse_shape(draft.input_shape))
        except LineError as error:
            problem = SourceProblem(str(error), error.line, error.word)
        except InputError as error:
            problem = SourceProblem(str(error))

        if problem:
            st.error(plain(problem.message))
        else:
            st.session_state["caffe graph"] = _DrawnGraph(draft.editor_key, caffe_html(net, draft.name))
        if run_pressed and not problem:
            with showing_errors():
                network = f"{_path(draft)}:{','.join(stages)}" if stages else str(_path(draft))
                settings = new_run.settings_for(network, draft.input_shape)
                if not visitor().is_owner:
                    hosting.check_visitors_caffe(settings, net, stages)
                _start(draft, settings)
    _show_graph("caffe graph", draft, "The graph as it was before that error:" if problem else None)
    return problem


def _show_python(draft: Draft, fields: DeltaGenerator, buttons: DeltaGenerator) -> SourceProblem | None:
    """Offer a Python file's networks, and draw or run one if asked. Return what is wrong with the text, if anything."""
    candidates, problem = _parse_python(draft)
    name = memory.kept(
        fields.selectbox,
        "Network in the file",
        candidates.names,
        index=candidates.names.index(candidates.default) if candidates.default else None,
        placeholder="Choose one",
        help="An nn.Module or its class, or a function that returns an nn.Module or a Workload. Lanework calls it.",
        key=f"network of {draft.editor_key} among {candidates}",
    )
    network = f"{_path(draft)}:{name}"
    run_pressed = _run_button(buttons)
    draw_pressed = buttons.button("Draw its graph", help="This runs the file, and one training step on the CPU.")
    with st.container():
        if (run_pressed or draw_pressed) and not problem:
            with showing_errors():
                if name is None:
                    raise InputError("Choose the network in the file first. Nothing in it is evidently an nn.Module.")
                settings = new_run.settings_for(network, draft.input_shape)
                if run_pressed:
                    _start(draft, settings)
                else:
                    with st.spinner("Running one step on the CPU…"):
                        _draw(draft, settings)

        attempt: _DrawAttempt | None = st.session_state.get("draw attempt")
        is_drawn = attempt is not None and attempt.network == network
        if attempt and is_drawn and not problem:
            problem = attempt.problem
        if problem:
            st.error(plain(problem.message))
        elif not attempt:
            st.caption(_PYTHON_HINT)
    _show_graph("python graph", draft, None if is_drawn and not problem else "The graph as it was last drawn:")
    return problem


def _parse_python(draft: Draft) -> tuple[NetworkCandidates, SourceProblem | None]:
    nothing = NetworkCandidates(names=[], default=None)
    try:
        candidates = find_networks(ast.parse(draft.text, draft.name))
    except SyntaxError as error:
        return nothing, SourceProblem(f"{draft.name}, line {error.lineno}: {error.msg}", error.lineno)
    except (ValueError, RecursionError, MemoryError) as error:
        return nothing, SourceProblem(f"{draft.name} cannot be read as Python: {error}")
    return candidates, None if candidates.names else SourceProblem(f"{draft.name} defines no network.")


def _draw(draft: Draft, settings: Settings) -> None:
    """Trace the network's layers in a worker process, and keep the graph or the error in the session."""
    _write(draft)
    small_settings = settings.model_copy(update={"batch": 2, "device": "cpu"})
    order = RunRequest(settings=small_settings, path=folders.new_run_path("none"))
    job = Job([order], _DRAWING_LIMITS, worker=board().take_worker(), outline_only=True)
    placeholder = st.empty()
    try:
        while job.wait(0.1).state == "running":
            placeholder.empty()  # Each update lets Streamlit interrupt the script if the visitor has moved on.
    finally:
        status = job.cancel()  # A job that has already ended keeps its own status.
    problem = None
    if job.outline:
        st.session_state["python graph"] = _DrawnGraph(draft.editor_key, outline_html(job.outline, draft.name))
    else:
        problem = SourceProblem(status.message.replace(str(_path(draft).resolve()), draft.name), status.line)
    st.session_state["draw attempt"] = _DrawAttempt(settings.network, problem)


def _run_button(buttons: DeltaGenerator) -> bool:
    hint = "Train it with the sidebar's settings."
    return buttons.button("Run this network", type="primary", width="stretch", help=hint, key="run-file")


def _show_graph(key: str, draft: Draft, caption: str | None) -> None:
    """Show the draft's last good graph. It stays while the text is broken, as it is in the middle of most edits."""
    graph: _DrawnGraph | None = st.session_state.get(key)
    if graph and graph.editor_key == draft.editor_key:
        with st.container():
            if caption:
                st.caption(caption)
        display.show(graph.html)


def _path(draft: Draft) -> Path:
    """Return a path unique to the draft's text, so that a run's command still repeats it after later edits."""
    digest = hashlib.sha256(draft.text.encode(errors="replace")).hexdigest()[:12]
    return folders.networks_folder() / digest / draft.name


def _write(draft: Draft) -> None:
    write_atomically(_path(draft), draft.text.encode(errors="replace"))


def _start(draft: Draft, settings: Settings) -> None:
    _write(draft)
    progress.start(settings, go_and_watch=True)
