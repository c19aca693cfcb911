"""Open a network: upload or edit a Caffe prototxt or a Python file, see its graph and timeline, and run it."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.errors import InputError, LaneworkError
from lanework.engine.runs import folders
from lanework.engine.spec.settings import Settings, parse_shape
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.caffe.selection import parse_stages
from lanework.engine.workloads.caffe.text_format import LineError

from ..jobs.job import Job
from ..jobs.messages import Limits, RunRequest
from ..present.controls import naming_controls
from ..present.outline_view import caffe_html, outline_html, outline_of
from ..server import hosting, network_texts
from ..server.drafts import Draft
from ..server.job_board import board
from ..server.session import visitor
from . import display, editor, file_chooser, memory, new_run, sandbox, tab_drafts
from .display import plain, showing_errors, visible_text
from .editor import SourceProblem
from .predicting import PredictionError
from .python_networks import NetworkCandidates, find_networks

_DRAWING_LIMITS = Limits(seconds=120, memory_mib=2**30)
_FIX_FIRST = "The prediction waits for that error to be fixed."
_PYTHON_HINT = (
    "This file is your own code, so it runs only when you press a button, or turn on Follow my edits. "
    "If it imports other files from its folder, type its path in the sidebar instead, as in `model.py:Net`."
)


@dataclass(frozen=True)
class _DrawnGraph:
    editor_key: str  # Of the draft that it was drawn from.
    html: str


@dataclass(frozen=True)
class _DrawAttempt:
    """The last time that a Python draft was run to draw it."""

    network: str
    problem: SourceProblem | None


@dataclass(frozen=True)
class _PageAreas:
    editor: DeltaGenerator
    fields: DeltaGenerator  # Below the editor.
    notes: DeltaGenerator  # Below the fields.
    buttons: DeltaGenerator


def show() -> None:
    display.introduce("Would your own network gain?", "Edit its Python or Caffe file, and watch its streams fill.")
    left, right = st.columns(2, gap="medium")
    with left:
        draft = file_chooser.show()
        editor_area = st.container()
        fields = st.container(horizontal=True)
        notes = st.container()
    hint = "One sample's shape, such as 3,224,224. It applies to this file only, and overrides the file's own."
    draft = _draft_field(fields, draft, "input_shape", "Its input shape", placeholder="the file's own", hint=hint)
    if draft.language == tab_drafts.CAFFE:
        hint = "The Caffe stages to enable, separated by commas."
        draft = _draft_field(fields, draft, "stages", "Stages", placeholder="none", hint=hint)
    tab_drafts.show_in_url(draft)
    with right:
        areas = _PageAreas(editor=editor_area, fields=fields, notes=notes, buttons=st.container(horizontal=True))
        if draft.language == tab_drafts.CAFFE:
            _show_caffe(draft, areas)
        else:
            _show_python(draft, areas)


def _draft_field(place: DeltaGenerator, draft: Draft, field: str, label: str, *, placeholder: str, hint: str) -> Draft:
    """Draw a text box for a field of the draft, and return the draft with the box's value."""
    key = f"{field} of {draft.editor_key}"
    # The saved value is only the default. After a restart, the browser may have a newer one.
    value = place.text_input(label, getattr(draft, field), placeholder=placeholder, help=hint, live=True, key=key)
    return tab_drafts.edit(draft.language, **{field: value})


def _show_caffe(draft: Draft, areas: _PageAreas) -> None:
    """Parse a prototxt, draw its graph, start it if asked, and predict its timeline."""
    start = _start_buttons(draft, areas.buttons)
    messages = st.container()
    try:
        stages = parse_stages(draft.stages)
        net = read_net(draft.text, draft.name, stages=stages, input_shape=parse_shape(draft.input_shape))
    except InputError as error:
        line, word = (error.line, error.word) if isinstance(error, LineError) else (None, None)
        messages.error(plain(str(error)))
        _show_editor(draft, areas, SourceProblem(str(error), line, word))
        _show_graph("caffe graph", draft, "The graph as it was before that error:")
        sandbox.show(draft, _FIX_FIRST)
        return

    def settings_at(path: Path) -> Settings:
        settings = new_run.settings_for(network_texts.caffe_name(path, stages), draft.input_shape)
        if not visitor().is_owner:
            hosting.check_visitors_caffe(settings, net, stages)
        return settings

    if start:
        with messages, showing_errors():
            settings = settings_at(_path(draft))
            _write(draft)
            start(settings)
    _show_editor(draft, areas, problem=None)
    areas.notes.caption(plain(" ".join(net.notes)))
    st.session_state["caffe graph"] = _DrawnGraph(draft.editor_key, caffe_html(net, draft.name))
    _show_graph("caffe graph", draft, caption=None)
    try:
        sandbox.predict(draft, settings_at(sandbox.scratch_path(draft)))
    except LaneworkError as error:
        sandbox.show(draft, f"No prediction: {naming_controls(visible_text(str(error)))}")
    else:
        sandbox.show(draft)


def _show_python(draft: Draft, areas: _PageAreas) -> None:
    """Offer a Python file's networks, and draw, start or follow one if asked."""
    candidates, syntax_problem = _parse_python(draft)
    name = memory.kept(
        areas.fields.selectbox,
        "Network in the file",
        candidates.names,
        index=candidates.names.index(candidates.default) if candidates.default else None,
        placeholder="Choose one",
        help="An nn.Module or its class, or a function that returns an nn.Module or a Workload. Lanework calls it.",
        key=f"network of {draft.editor_key} among {candidates}",
    )
    network = f"{_path(draft)}:{name}"
    start = _start_buttons(draft, areas.buttons)
    with st.container(horizontal=True, vertical_alignment="center"):
        hint = "Run the file after each edit, to draw its graph and predict its timeline."
        is_followed = st.toggle("Follow my edits", help=hint, key=f"follow {draft.editor_key}")
        hint = "This runs the file once, and one training step on the CPU."
        draw_pressed = st.button("Draw its graph", type="tertiary", help=hint, disabled=is_followed)

    def settings_at(path: Path) -> Settings:
        if name is None:
            raise InputError("Choose the network in the file first. Nothing in it is evidently an nn.Module.")
        return new_run.settings_for(f"{path}:{name}", draft.input_shape)

    with st.container():
        if (start or draw_pressed) and not syntax_problem:
            with showing_errors():
                settings = settings_at(_path(draft))
                _write(draft)
                if start:
                    start(settings)
                else:
                    with st.spinner("Running one step on the CPU…"):
                        _draw(draft, settings)
        attempt = _attempt_at(network)
        problem = syntax_problem or (attempt.problem if attempt else None)
        if problem:
            st.error(plain(problem.message))
        elif not is_followed and "draw attempt" not in st.session_state:
            st.caption(_PYTHON_HINT)
    _show_editor(draft, areas, problem)

    if is_followed and not syntax_problem:
        _follow(draft, network, settings_at)
        attempt = _attempt_at(network)
        if attempt and attempt.problem != problem:  # The editor above has been drawn with the old one.
            st.rerun()
    is_current = (is_followed or attempt is not None) and not problem
    _show_graph("python graph", draft, None if is_current else "The graph as it was last drawn:")
    if is_followed:
        sandbox.show(draft, _FIX_FIRST if problem else "")


def _attempt_at(network: str) -> _DrawAttempt | None:
    attempt: _DrawAttempt | None = st.session_state.get("draw attempt")
    return attempt if attempt and attempt.network == network else None


def _follow(draft: Draft, network: str, settings_at: Callable[[Path], Settings]) -> None:
    """Predict a Python draft. Once that has ended, keep its graph or its error in the session."""
    try:
        run = sandbox.predict(draft, settings_at(sandbox.scratch_path(draft)))
    except LaneworkError as error:
        line = error.line if isinstance(error, PredictionError) else None
        st.session_state["draw attempt"] = _DrawAttempt(network, SourceProblem(naming_controls(str(error)), line))
        return
    if run:
        st.session_state["draw attempt"] = _DrawAttempt(network, problem=None)
        st.session_state["python graph"] = _DrawnGraph(draft.editor_key, outline_html(outline_of(run), draft.name))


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


def _start_buttons(draft: Draft, place: DeltaGenerator) -> Callable[[Settings], None] | None:
    start = new_run.start_buttons(place, "Run this network", "Predict in full", run_key="run-file", go_and_watch=True)
    with place:
        editor.download_button(draft)
    return start


def _show_editor(draft: Draft, areas: _PageAreas, problem: SourceProblem | None) -> None:
    with areas.editor:
        editor.show(draft, problem)


def _show_graph(key: str, draft: Draft, caption: str | None) -> None:
    """Show the draft's last good graph. It stays while the text is broken, as it is in the middle of most edits."""
    graph: _DrawnGraph | None = st.session_state.get(key)
    if graph and graph.editor_key == draft.editor_key:
        with st.container():
            if caption:
                st.caption(caption)
        display.show(graph.html)


def _path(draft: Draft) -> Path:
    return network_texts.path_for(draft.name, draft.text)


def _write(draft: Draft) -> None:
    network_texts.write(_path(draft), draft.text)
