"""The sidebar's form: choose a network, schedules and settings, and start a run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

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
from ..present.controls import CONTROL_LABELS, naming_controls
from ..server import hosting
from ..server.gpus import default_steps, gpu_names
from ..server.session import visitor
from . import predict_button, progress
from .display import plain, showing_errors
from .form_values import MAX_BUDGET_S, SM_SHARE_RANGE, form_values
from .memory import keep, kept, recall

_TORCHVISION_SUGGESTIONS = ("googlenet", "squeezenet1_1", "inception_v3", "resnet50", "vgg16")
_DOWNLOADED_DATASETS = ("mnist", "cifar10", "cifar100")
_COMPOSED_SUGGESTIONS = (
    "pipelined+intra-layer",
    "intra-layer+branch-parallel",
    "pipelined+branch-parallel",
    "pipelined+intra-layer+branch-parallel",
    "resource-aware+partitioned",
    *(f"branch-parallel+{modifier}" for modifier in MODIFIERS if modifier != BY_HAND),
)
_DEFAULTS = Settings(network="")


def show() -> None:
    """Draw the form, and keep its values in the session for the pages that start runs.

    This is not a fragment. Leaving a field for a page's button can reach Streamlit as a single rerun, and that would
    rerun only the field's fragment.
    """
    message = _apply_pending_values()
    st.markdown("**Start a new run**")
    network = _network()
    fields = _basic_settings()
    button_area = st.container()
    if gpus := gpu_names():
        st.caption(plain(f"Run trains on {gpus[0]}. Predict shows at once what an NVIDIA H200 would do."))
    else:
        st.caption("No GPU found. Predict shows what an NVIDIA H200 would do, and Run trains on CPU threads.")
    with st.expander("More settings"):
        fields["schedules"] += _more_schedules()
        fields |= _schedule_settings()
        fields |= _training_settings()
        input_shape = _input_shape(network)
        fields |= _device_settings()
    st.session_state["form network"] = network
    st.session_state["form input shape"] = input_shape
    st.session_state["form fields"] = fields
    with button_area:
        pressed = start_buttons(st.container(horizontal=True), "Run", "Predict", run_key="run-button")
        if pressed:
            with showing_errors():
                pressed(_permitted_settings(network))
    if message:
        st.toast(message, icon=":material/edit:", duration="long")


def fill(settings: Settings, changed: str = "", *, predicted: bool = False, message: str = "") -> None:
    """Have the form show `settings` from the next rerun on. `changed` says how they differ from a run's.

    `message` takes the place of the usual one, which names the button to press.
    """
    values = form_values(settings, _devices(), is_owner=visitor().is_owner)
    button = "Sweep" if settings.over else "Run"
    if predicted:
        button = "Predict"
    message = message or f"The sidebar now has this run's settings{changed}. Press **{button}** to start."
    if values.left_out:
        message += f" Left out: {plain(', '.join(values.left_out))}."
    st.session_state["form pending"] = (values.by_key, message)


def start_buttons(
    place: DeltaGenerator, run_label: str, predict_label: str, *, run_key: str, go_and_watch: bool = False
) -> Callable[[Settings], None] | None:
    """Draw a button that runs and one that predicts. With no GPU, predicting comes first and is the main one.

    Return the function that does what the pressed button says, if one was pressed. form_fixes.js must list `run_key`.
    """
    choices: list[tuple[str, str, Callable[[Settings], None]]] = [
        (run_label, run_key, partial(progress.start, go_and_watch=go_and_watch)),
        (predict_label, f"predict-{run_key}", predict_button.start),
    ]
    if not gpu_names():
        choices.reverse()
    pressed = None
    for position, (label, key, start) in enumerate(choices):
        if place.button(label, type="secondary" if position else "primary", width="stretch", key=key):
            pressed = start
    return pressed


def run_button(network: str, label: str, key: str) -> None:
    """Draw a button that starts `network` with the form's other settings. form_fixes.js must list `key`."""
    if st.button(label, type="primary", width="stretch", key=key):
        with showing_errors():
            progress.start(_permitted_settings(network), go_and_watch=True)


def _permitted_settings(network: str) -> Settings:
    settings = settings_for(network)
    if not visitor().is_owner:
        hosting.check_visitors_settings(settings)
    return settings


def chosen_network() -> str:
    return st.session_state["form network"]


def settings_for(network: str, input_shape: str = "") -> Settings:
    """Return the form's settings for `network`. The form's input shape applies only to the form's own network."""
    if not input_shape and network == chosen_network():
        input_shape = st.session_state["form input shape"]
    return Settings.parse(network=network, input_shape=parse_shape(input_shape), **st.session_state["form fields"])


def with_knobs(name: str, knobs: Sequence[Knob], key: str) -> str:
    """Draw a slider for each of a sample's parameters, and return the network's name with their values."""
    values = {}
    for knob in knobs:
        values[knob.name] = kept(
            st.slider,
            knob.name.capitalize(),
            min_value=1,
            max_value=knob.maximum,
            value=knob.default,
            help=knob.help,
            key=f"{key} {knob.name}",
        )
    return sample_name(name, values)


def _apply_pending_values() -> str | None:
    """Carry out `fill`, and return its message. Streamlit lets a control's value change only before it is drawn."""
    values, message = st.session_state.pop("form pending", ({}, None))
    for key, value in values.items():
        keep(key, value)
        st.session_state[key] = value
    return message


def _network() -> str:
    configs = CONFIGS if visitor().is_owner else SMALL_CONFIGS
    options = [
        *SAMPLES,
        *(f"torchvision:{name}" for name in _TORCHVISION_SUGGESTIONS),
        "timm:hrnet_w18",
        *(f"hf:{name}" for name in configs),
    ]
    samples = "\n".join(f"- **{name}**: {sample.summary}" for name, sample in SAMPLES.items())
    hint = f"Pick one, or type your own. {plain(help_for('network'))}\n\n{samples}"
    options = _with_typed_value(options, "network")
    name = (kept(st.selectbox, "Network", options, accept_new_options=True, help=hint, key="network") or "").strip()
    knobs = SAMPLES[name].knobs if name in SAMPLES else ()
    return with_knobs(name, knobs, key="sidebar")


def _with_typed_value(options: Sequence[str], key: str) -> list[str]:
    """Add a select box's typed value to its options. Otherwise, typing that value again would pick the first option."""
    typed = recall(key, None)
    return [*options, typed] if typed and typed not in options else list(options)


def _basic_settings() -> dict[str, Any]:
    """Draw the fields above Run. Like the other groups of fields, this returns keyword arguments of Settings."""
    summaries = "\n".join(f"- **{name}**: {schedule.summary}" for name, schedule in SCHEDULES.items())
    schedules = kept(
        st.pills,
        CONTROL_LABELS["schedules"],
        [name for name in SCHEDULES if name != BASELINE],
        default=[name for name in DEFAULT_SCHEDULES if name != BASELINE],
        selection_mode="multi",
        help=f"{help_for('schedules')}\n\n{summaries}",
        key="schedules",
    )
    left, right = st.columns(2)
    with left:
        batch = _number("batch", min_value=1)
    with right:
        steps = _number("steps", min_value=1, value=default_steps())
    return {
        "schedules": tuple(schedules),
        "batch": batch,
        "steps": steps,
        "precision": _field(st.radio, "precision", options=get_args(Precision), horizontal=True),
        "fuse": _field(st.toggle, "fuse"),
        "data": _data(),
    }


def _data() -> str | None:
    options = list(hosting.VISITOR_DATASETS)
    if visitor().is_owner:
        options = _with_typed_value([*options, *_DOWNLOADED_DATASETS], "data")
    return _field(
        st.selectbox,
        "data",
        options=options,
        index=None,
        placeholder="digits, or the network's own",
        accept_new_options=visitor().is_owner,
    )


def _more_schedules() -> tuple[str, ...]:
    modifiers = "\n".join(f"- **+{name}**: {modifier.summary}" for name, modifier in MODIFIERS.items())
    hint = f"Schedules joined by +, followed by modifiers. Pick some, or type your own.\n\n{modifiers}"
    options = list(dict.fromkeys([*_COMPOSED_SUGGESTIONS, *recall("composed", ())]))
    schedules = kept(st.multiselect, "Composed schedules", options, accept_new_options=True, help=hint, key="composed")
    if kept(st.toggle, "Ablation", help=wording.ABLATE_HELP, key="ablate"):
        return (*schedules, *ABLATION)
    return tuple(schedules)


def _schedule_settings() -> dict[str, Any]:
    return {
        "lanes": _number("lanes", min_value=1, max_value=MAX_LANES),
        "fragments": _number("fragments", min_value=1, max_value=64),
        "parts": _number("parts", min_value=1, max_value=MAX_LANES),
        "workers": _number("workers", min_value=1, max_value=MAX_WORKERS),
        "budget": _number("budget", min_value=1, max_value=MAX_BUDGET_S),
        "sm_share": _field(
            st.slider,
            "sm_share",
            min_value=SM_SHARE_RANGE[0],
            max_value=SM_SHARE_RANGE[1],
            value=_DEFAULTS.sm_share,
            step=0.05,
        ),
        "workspace": _number("workspace", min_value=0, value=int(_DEFAULTS.workspace)),
    }


def _training_settings() -> dict[str, Any]:
    accumulate = _number("accumulate", min_value=1, max_value=64)
    in_flight = _number("in_flight", min_value=1, max_value=64, disabled=accumulate == 1)
    return {
        "accumulate": accumulate,
        "in_flight": in_flight if accumulate > 1 else _DEFAULTS.in_flight,
        "weight_decay": _number("weight_decay", min_value=0.0, format="%g"),
        "weights": _path("weights", placeholder="random; or a file, or pretrained"),
        "save_weights": _path("save_weights", placeholder="such as trained.safetensors"),
        "optimizer": _field(st.radio, "optimizer", options=get_args(OptimizerName), horizontal=True),
        "trimmed": _field(st.toggle, "trimmed"),
        "lr": _number("lr", min_value=0.0, format="%g"),
    }


def _input_shape(network: str) -> str:
    """Draw the input shape's box. Each network has its own, so a shape typed for one never overrides another's."""
    hint = f"{help_for('input_shape')} It applies only to the network chosen above."
    return kept(
        st.text_input,
        CONTROL_LABELS["input_shape"],
        placeholder="the network's own",
        help=hint,
        key=f"shape of {network}",
    )


def _devices() -> list[str]:
    return ["auto", "cpu", *(f"cuda:{index}" for index in range(len(gpu_names())))]


def _device_settings() -> dict[str, Any]:
    return {
        "device": _field(st.selectbox, "device", options=_devices()),
        "seed": _number("seed", min_value=0),
        "deterministic": _field(st.toggle, "deterministic"),
    }


def _field(widget: Any, setting: str, **arguments: Any) -> Any:
    """Draw a widget for a field of Settings, with the field's description as its help."""
    label = "Streams or threads" if setting == "lanes" and not gpu_names() else CONTROL_LABELS[setting]
    return kept(widget, label, help=plain(naming_controls(help_for(setting))), key=setting, **arguments)


def _number(setting: str, **arguments: Any) -> Any:
    """Draw a number field that starts at the setting's default. A default of None reads "automatic"."""
    arguments.setdefault("value", getattr(_DEFAULTS, setting))
    placeholder = "automatic" if arguments["value"] is None else None
    return _field(st.number_input, setting, placeholder=placeholder, **arguments)


def _path(setting: str, placeholder: str) -> str | None:
    """Draw a box for a file's path. Only the owner may name the server's files."""
    if not visitor().is_owner:
        return None
    return _field(st.text_input, setting, placeholder=placeholder).strip() or None
