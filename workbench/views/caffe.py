"""A Caffe network: upload it or edit it, watch its graph, and run it."""

import hashlib
from pathlib import Path

import streamlit as st

from lanework.engine.runs import folders
from lanework.engine.runs.folders import home
from lanework.engine.runs.outside_files import decode
from lanework.engine.runs.run_file import write_atomically
from lanework.engine.spec.settings import parse_shape
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.caffe.selection import parse_stages
from lanework.engine.workloads.caffe.text_format import MAX_BYTES
from lanework.sample_nets import EXAMPLE_PROTOTXT

from ..present.charts.network import caffe_payload
from ..present.render import render
from ..server import hosting
from . import display, new_run, progress

_EDITOR = "<style>.st-key-prototxt textarea { font: 12px/1.45 ui-monospace, monospace; }</style>"


def show() -> None:
    state = st.session_state
    name, text = state.setdefault("caffe", (EXAMPLE_PROTOTXT.stem, EXAMPLE_PROTOTXT.read_text()))
    state["prototxt"] = text  # A widget forgets its value on other pages; "caffe" does not.
    left, right = st.columns(2, gap="medium")
    with left:
        hint = "A train or deploy file, in the new syntax or the old. No code in it is run."
        st.file_uploader(
            "A Caffe .prototxt", key="upload", on_change=_uploaded, help=hint, max_upload_size=MAX_BYTES // 2**20
        )
        hint = "The graph follows when you press Ctrl+Enter, or click elsewhere."
        st.text_area("Or edit it here", key="prototxt", height=470, on_change=_edited, help=hint)
        shape_column, stage_column = st.columns(2)
        hint = "Needed only where the file gives none."
        shape = shape_column.text_input("Its input shape", placeholder="the file's own", help=hint)
        stages = stage_column.text_input(
            "Stages", placeholder="none", help="Caffe stages to switch on, with commas between."
        )
        st.html(_EDITOR)
    with right, display.showing_errors():
        chosen = parse_stages(stages)
        given = parse_shape(shape or state["form"]["input_shape"])
        net = read_net(text, f"{name}.prototxt", stages=chosen, input_shape=given)
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
        path = home() / "networks" / digest / f"{name}.prototxt"
        with st.container(horizontal=True):
            pressed = st.button("Run this network", type="primary", width="stretch")
            st.download_button("Download", text, path.name, on_click="ignore")
        if pressed:
            settings = new_run.settings_for(":".join([str(path), *([",".join(chosen)] if chosen else [])]), shape)
            if hosting.is_hosted():
                hosting.check_visitors_caffe(settings, net, chosen)
            write_atomically(path, text.encode(errors="replace"))
            progress.start(settings)
        display.show(render("caffe", net=net, graph=caffe_payload(net, "caffe")))


def _uploaded() -> None:
    if file := st.session_state["upload"]:
        st.session_state["caffe"] = folders.slug(Path(file.name).stem), decode(file.getvalue())


def _edited() -> None:
    st.session_state["caffe"] = st.session_state["caffe"][0], st.session_state["prototxt"]
