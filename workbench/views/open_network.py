"""Open any network: upload or edit a Caffe prototxt or a Python file, see its graph, and run it."""

import ast
import hashlib
import re
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.runs.outside_files import decode
from lanework.engine.runs.run_file import write_atomically
from lanework.engine.spec.settings import Settings, parse_shape
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.caffe.selection import parse_stages
from lanework.engine.workloads.caffe.text_format import MAX_BYTES, LineError
from lanework.sample_nets import EXAMPLE_PROTOTXT

from ..jobs.job import Job
from ..jobs.messages import Limits, Order
from ..present.outline_view import caffe_html, outline_html
from ..privacy import is_hosted
from ..server import hosting
from ..server.job_board import board
from . import display, editor, memory, new_run, progress
from .display import plain, showing_errors
from .editor import Draft, Fault
from .memory import kept

_CAFFE, _PYTHON = "Caffe prototxt", "Python"
_EXAMPLES = {_CAFFE: EXAMPLE_PROTOTXT, _PYTHON: EXAMPLE_PROTOTXT.with_name("two_tower_lstm.py")}
_OUTLINE_LIMITS = Limits(seconds=120, memory_mib=2**30)
_PYTHON_HINT = (
    "The file is your own code, so it runs only when you press a button. "
    "If it imports files beside it, type its path in the sidebar instead, as in `model.py:Net`."
)
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x19]")


def show() -> None:
    left, right = st.columns([6, 5], gap="medium")
    with left:
        kind = _choose_file()
        draft = editor.current(kind, _EXAMPLES[kind])
        editing, fields = st.container(), st.container(horizontal=True)
    hint = "Needed only where the file gives none."
    shape = kept(
        fields.text_input, "Its input shape", placeholder="the file's own", help=hint, live=True, key="file's shape"
    )
    with right:
        buttons = st.container(horizontal=True)
        fault = (_caffe if kind == _CAFFE else _python)(draft, shape, fields, buttons)
    with buttons:
        editor.download_button(draft)
    with editing:
        editor.show(kind, draft, "protobuf" if kind == _CAFFE else "python", fault)


def _choose_file() -> str:
    label = "A Caffe .prototxt" if is_hosted() else "A Caffe .prototxt, or a Python file"
    hint = "A train or deploy file, in the new syntax or the old. No code is run until you ask for it."
    st.file_uploader(label, key="upload", on_change=_uploaded, help=hint, max_upload_size=MAX_BYTES // 2**20)
    with st.container():
        if refusal := st.session_state.pop("refused upload", None):
            st.error(plain(refusal))
    with st.container(horizontal=True, vertical_alignment="center"):
        kind = _CAFFE
        if not is_hosted():
            options = {"default": _CAFFE, "required": True, "label_visibility": "collapsed"}
            kind = kept(st.segmented_control, "Language", list(_EXAMPLES), **options, key="language") or _CAFFE
        st.caption(plain(editor.current(kind, _EXAMPLES[kind]).name))
        if memory.recall(f"{kind} before upload", None):
            st.button("Undo the upload", type="tertiary", on_click=_undo_upload, args=(kind,))
    return kind


def _uploaded() -> None:
    if not (file := st.session_state["upload"]):
        return
    name, text = Path(file.name), decode(file.getvalue())
    kind = _PYTHON if name.suffix.lower() == ".py" else _CAFFE
    if _NOT_TEXT.search(text) or not text.strip():
        problem = f"{file.name} is {'not a text file' if text.strip() else 'empty'}."
    elif kind == _PYTHON and is_hosted():
        problem = "This shared server runs no Python files."
    else:
        memory.keep(f"{kind} before upload", editor.current(kind, _EXAMPLES[kind]))
        memory.keep(kind, Draft(folders.slug(name.stem) + _EXAMPLES[kind].suffix, text))
        memory.keep("language", kind)
        st.session_state["language"] = kind
        return
    st.session_state["refused upload"] = f"{problem} The editor keeps its text."


def _undo_upload(kind: str) -> None:
    if before := memory.recall(f"{kind} before upload", None):
        memory.keep(kind, Draft(before.name, before.text))
        memory.keep(f"{kind} before upload", None)


def _caffe(draft: Draft, shape: str, fields: DeltaGenerator, buttons: DeltaGenerator) -> Fault | None:
    hint = "Caffe stages to switch on, with commas between."
    typed_stages = kept(fields.text_input, "Stages", placeholder="none", help=hint, live=True, key="stages")
    pressed, fault = _run_button(buttons), None
    with st.container():
        try:
            stages = parse_stages(typed_stages)
            given = parse_shape(shape or st.session_state["form"]["input_shape"])
            net = read_net(draft.text, draft.name, stages=stages, input_shape=given)
        except InputError as error:
            fault = Fault(str(error), error.line, error.word) if isinstance(error, LineError) else Fault(str(error))
            st.error(plain(fault.message))
        else:
            st.session_state["caffe graph"] = draft.version, caffe_html(net, draft.name)
        if pressed and not fault:
            with showing_errors():
                settings = new_run.settings_for(":".join(filter(None, [str(_path(draft)), ",".join(stages)])), shape)
                if is_hosted():
                    hosting.check_visitors_caffe(settings, net, stages)
                _start(draft, settings)
    _show_graph("caffe graph", draft, "The graph as it was before that error:" if fault else None)
    return fault


def _python(draft: Draft, shape: str, fields: DeltaGenerator, buttons: DeltaGenerator) -> Fault | None:
    names, fault = _networks_in(draft)
    hint = "A module's class, or a function that returns a module or a Workload."
    name = kept(fields.selectbox, "Network in the file", names, help=hint, key=f"name among {names}")
    network = f"{_path(draft)}:{name}"
    pressed = _run_button(buttons)
    draw = buttons.button("Draw its graph", help="This runs the file, and one training step on the CPU.")
    with st.container():
        if draw and not fault:
            with showing_errors(), st.spinner("Running one step on the CPU…"):
                _draw(draft, new_run.settings_for(network, shape))
        drawn, failure = st.session_state.get("python drawn", (None, None))
        if pressed and not fault:
            with showing_errors():
                _start(draft, new_run.settings_for(network, shape))
        if fault := fault or (failure if drawn == network else None):
            st.error(plain(fault.message))
        elif not drawn:
            st.caption(_PYTHON_HINT)
    stale = drawn != network or fault
    _show_graph("python graph", draft, "The graph as it was last drawn:" if stale else None)
    return fault


def _networks_in(draft: Draft) -> tuple[list[str], Fault | None]:
    """The names that might be the network, the likeliest first: a file tends to end with the whole of its parts."""
    try:
        statements = ast.parse(draft.text, draft.name).body[::-1]
    except SyntaxError as error:
        return [], Fault(f"{draft.name}, line {error.lineno}: {error.msg}", error.lineno)
    except (ValueError, RecursionError, MemoryError) as error:
        return [], Fault(f"{draft.name} cannot be read as Python: {error}")
    names = [one.name for one in statements if isinstance(one, ast.ClassDef) and one.bases]
    for one in statements:
        if isinstance(one, ast.FunctionDef) and len(one.args.args) == len(one.args.defaults):
            names.append(one.name)
        elif isinstance(one, ast.Assign) and isinstance(one.value, ast.Call):
            names += [target.id for target in one.targets if isinstance(target, ast.Name)]
    return list(dict.fromkeys(names)), None if names else Fault(f"{draft.name} defines no network.")


def _draw(draft: Draft, settings: Settings) -> None:
    write_atomically(_path(draft), draft.text.encode(errors="replace"))
    order = Order(settings=settings.model_copy(update={"batch": 2, "device": "cpu"}), path=folders.new_run_path("none"))
    job = Job([order], _OUTLINE_LIMITS, worker=board().take_worker(), outline_only=True)
    place = st.empty()
    try:
        while job.wait(0.1).state == "running":
            place.empty()  # Each update lets Streamlit break off if the visitor has gone on.
    finally:
        status = job.cancel()  # A job that has ended keeps its own status.
    message = status.message.replace(str(_path(draft).resolve()), draft.name)
    st.session_state["python drawn"] = settings.network, None if job.outline else Fault(message, status.line)
    if job.outline:
        st.session_state["python graph"] = draft.version, outline_html(job.outline, draft.name)


def _run_button(buttons: DeltaGenerator) -> bool:
    return buttons.button("Run this network", type="primary", width="stretch", help="With the sidebar's settings.")


def _show_graph(key: str, draft: Draft, caveat: str | None) -> None:
    """The last good graph stays while the text is broken, as it is in the middle of most edits."""
    version, html = st.session_state.get(key, (None, ""))
    if version == draft.version:
        with st.container():
            if caveat:
                st.caption(caveat)
        display.show(html)


def _path(draft: Draft) -> Path:
    """Each text has a file of its own, so that a run's command repeats it however the editor changes later."""
    return (
        folders.home() / "networks" / hashlib.sha256(draft.text.encode(errors="replace")).hexdigest()[:12] / draft.name
    )


def _start(draft: Draft, settings: Settings) -> None:
    write_atomically(_path(draft), draft.text.encode(errors="replace"))
    progress.start(settings, go_and_watch=True)
