"""The sidebar's form: a network, schedules and settings, and Run."""

from collections.abc import Sequence
from typing import Any, get_args

import streamlit as st

from lanework.engine.spec.schedules import ABLATION, BASELINE, BY_HAND, DEFAULT_SCHEDULES, MODIFIERS, SCHEDULES
from lanework.engine.spec.settings import (
    MAX_LANES,
    MAX_WORKERS,
    OptimizerName,
    Precision,
    Settings,
    help_for,
    parse_shape,
)
from lanework.engine.workloads.hf_configs import CONFIGS, SMALL_CONFIGS
from lanework.sample_nets import SAMPLES, Knob, sample_name

from ..present import wording
from ..privacy import is_hosted
from ..server import hosting
from ..server.gpus import default_steps, gpu_names
from . import progress
from .display import plain, showing_errors
from .memory import kept

_SUGGESTED = ("googlenet", "squeezenet1_1", "inception_v3", "resnet50", "vgg16")
_COMPOSED = (
    "pipelined+intra-layer",
    "intra-layer+branch-parallel",
    "pipelined+branch-parallel",
    "pipelined+intra-layer+branch-parallel",
    "resource-aware+partitioned",
    *(f"branch-parallel+{modifier}" for modifier in MODIFIERS if modifier != BY_HAND),
)
_DEFAULTS = Settings(network="")


def show() -> None:
    """Not a fragment: leaving a field for a page's button can reach Streamlit as one rerun, of the field's fragment."""
    network = st.session_state["form network"] = _network()
    values = _basic_settings()
    launch = st.container()
    if gpus := gpu_names():
        st.caption(plain(f"Runs train on {gpus[0]}."))
    else:
        st.caption("No GPU found, so runs train on CPU threads. The recorded runs come from a real GPU.")
    with st.expander("More settings"):
        values["schedules"] += _more_schedules()
        st.session_state["form"] = values | _technique_settings() | _recipe_settings() | _more_settings(len(gpus))
    with launch:
        run_button(network, "Run", key="run-button", go_and_watch=False)


def run_button(network: str, label: str, key: str, *, go_and_watch: bool = True) -> None:
    """Starts `network` with the form's other settings."""
    if st.button(label, type="primary", width="stretch", key=key):
        with showing_errors():
            settings = settings_for(network)
            if is_hosted():
                hosting.check_visitors_settings(settings)
            progress.start(settings, go_and_watch=go_and_watch)


def settings_for(network: str, input_shape: str = "") -> Settings:
    values = st.session_state["form"]
    return Settings.parse(
        **values | {"network": network, "input_shape": parse_shape(input_shape or values["input_shape"])}
    )


def with_knobs(name: str, knobs: Sequence[Knob], key: str) -> str:
    """A slider for each of a sample's knobs; gives the network's full name."""
    values = {
        k.name: kept(st.slider, k.name.capitalize(), 1, k.most, k.default, help=k.help, key=f"{key} {k.name}")
        for k in knobs
    }
    return sample_name(name, values)


def _network() -> str:
    options = [*SAMPLES, *(f"torchvision:{name}" for name in _SUGGESTED), "timm:hrnet_w18"]
    options += [f"hf:{name}" for name in (SMALL_CONFIGS if hosting.is_hosted() else CONFIGS)]
    samples = "\n".join(f"- **{name}**: {sample.summary}" for name, sample in SAMPLES.items())
    hint = f"Pick one, or type your own. {plain(help_for('network'))}\n\n{samples}"
    name = (kept(st.selectbox, "Network", options, accept_new_options=True, help=hint, key="network") or "").strip()
    return with_knobs(name, SAMPLES[name].knobs if name in SAMPLES else (), key="sidebar")


def _basic_settings() -> dict[str, Any]:
    summaries = "\n".join(f"- **{name}**: {schedule.summary}" for name, schedule in SCHEDULES.items())
    schedules = kept(
        st.pills,
        "Schedules, beside serial",
        [name for name in SCHEDULES if name != BASELINE],
        default=[name for name in DEFAULT_SCHEDULES if name != BASELINE],
        selection_mode="multi",
        help=f"{help_for('schedules')}\n\n{summaries}",
        key="schedules",
    )
    left, right = st.columns(2)
    return {
        "schedules": tuple(schedules),
        "batch": kept(left.number_input, "Batch", 1, value=_DEFAULTS.batch, help=help_for("batch"), key="batch"),
        "steps": kept(
            right.number_input,
            "Steps",
            1,
            value=default_steps(),
            help=help_for("steps"),
            key="steps",
        ),
        "precision": kept(
            st.radio, "Precision", get_args(Precision), horizontal=True, help=help_for("precision"), key="precision"
        ),
        "fuse": kept(st.toggle, "Fuse kernels", help=help_for("fuse"), key="fuse"),
        "data": kept(
            st.selectbox,
            "Data",
            hosting.VISITORS_DATA if is_hosted() else (*hosting.VISITORS_DATA, "mnist", "cifar10", "cifar100"),
            index=None,
            placeholder="digits, or the network's own",
            accept_new_options=not is_hosted(),
            help=plain(help_for("data")),
            key="data",
        ),
    }


def _more_schedules() -> tuple[str, ...]:
    modifiers = "\n".join(f"- **+{name}**: {modifier.summary}" for name, modifier in MODIFIERS.items())
    hint = f"Schedules joined by +, and then modifiers. Pick some, or type your own.\n\n{modifiers}"
    composed = kept(st.multiselect, "Composed schedules", _COMPOSED, accept_new_options=True, help=hint, key="composed")
    return (*composed, *(ABLATION if kept(st.toggle, "Ablation", help=wording.ABLATE_HELP, key="ablate") else ()))


def _technique_settings() -> dict[str, Any]:
    def automatic(label: str, name: str, most: int) -> int | None:
        return kept(st.number_input, label, 1, most, None, placeholder="automatic", help=help_for(name), key=name)

    return {
        "lanes": automatic("Lanes", "lanes", MAX_LANES),
        "fragments": kept(
            st.number_input, "Fragments", 1, 64, _DEFAULTS.fragments, help=help_for("fragments"), key="fragments"
        ),
        "parts": automatic("Parts", "parts", MAX_LANES),
        "workers": automatic("Workers", "workers", MAX_WORKERS),
        "budget": kept(
            st.number_input,
            "auto's budget (s)",
            1,
            600,
            None,
            placeholder="automatic",
            help=help_for("budget"),
            key="budget",
        ),
        "sm_share": kept(
            st.slider,
            "Lane 0's share of SMs",
            0.1,
            0.9,
            _DEFAULTS.sm_share,
            0.05,
            help=help_for("sm_share"),
            key="sm_share",
        ),
        "workspace": kept(
            st.number_input,
            "Workspace (MiB)",
            0,
            value=int(_DEFAULTS.workspace),
            help=help_for("workspace"),
            key="workspace",
        ),
    }


def _recipe_settings() -> dict[str, Any]:
    def number(label: str, name: str, *limits: float, **options: Any) -> Any:
        default = getattr(_DEFAULTS, name)
        return kept(st.number_input, label, *limits, value=default, help=help_for(name), key=name, **options)

    def file(label: str, name: str, placeholder: str) -> str | None:
        if hosting.is_hosted():
            return None
        return kept(st.text_input, label, placeholder=placeholder, help=plain(help_for(name)), key=name).strip() or None

    accumulate = number("Micro-batches", "accumulate", 1, 64)
    in_flight = number("Micro-batches in flight", "in_flight", 1, 64, disabled=accumulate == 1)
    return {
        "accumulate": accumulate,
        "in_flight": in_flight if accumulate > 1 else _DEFAULTS.in_flight,
        "weight_decay": number("Weight decay", "weight_decay", 0.0, format="%g", placeholder="automatic"),
        "weights": file("First weights", "weights", "fresh; or a file, or pretrained"),
        "save_weights": file("Save weights as", "save_weights", "such as trained.safetensors"),
    }


def _more_settings(gpus: int) -> dict[str, Any]:
    devices = ["auto", "cpu", *(f"cuda:{index}" for index in range(gpus))]
    return {
        "optimizer": kept(
            st.radio, "Optimizer", get_args(OptimizerName), horizontal=True, help=help_for("optimizer"), key="optimizer"
        ),
        "lr": kept(
            st.number_input,
            "Learning rate",
            0.0,
            value=None,
            format="%g",
            placeholder="automatic",
            help=help_for("lr"),
            key="lr",
        ),
        "input_shape": kept(
            st.text_input,
            "Input shape",
            placeholder="the network's own",
            help=help_for("input_shape"),
            key="input_shape",
        ),
        "device": kept(st.selectbox, "Device", devices, help=help_for("device"), key="device"),
        "seed": kept(st.number_input, "Seed", 0, value=_DEFAULTS.seed, help=help_for("seed"), key="seed"),
        "deterministic": kept(st.toggle, "Deterministic", help=help_for("deterministic"), key="deterministic"),
    }
