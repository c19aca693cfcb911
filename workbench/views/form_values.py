"""Turn a run's settings back into the values of the sidebar's controls."""

from dataclasses import dataclass, field

from lanework.engine.errors import InputError
from lanework.engine.spec.schedules import BASELINE, BY_HAND, SCHEDULES, ScheduleSpec
from lanework.engine.spec.settings import Settings
from lanework.sample_nets import is_sample, knob_values, sample_name

from ..present.controls import CONTROL_LABELS
from ..server.hosting import VISITOR_DATASETS

MAX_BUDGET_S = 600
SM_SHARE_RANGE = (0.1, 0.9)
_COPIED_AS_THEY_ARE = {
    "accumulate",
    "batch",
    "deterministic",
    "fragments",
    "fuse",
    "in_flight",
    "lanes",
    "lr",
    "optimizer",
    "parts",
    "precision",
    "seed",
    "steps",
    "trimmed",
    "weight_decay",
    "workers",
}


@dataclass(frozen=True)
class FormValues:
    by_key: dict[str, object]  # By the key of the control.
    left_out: list[str] = field(default_factory=list)  # The settings that the form does not repeat, for a message.


def form_values(settings: Settings, devices: list[str], *, is_owner: bool) -> FormValues:
    """Return a value for every control. `devices` are the choices of the Device box."""
    values = settings.model_dump(include=_COPIED_AS_THEY_ARE)
    left_out = []
    values |= _network_values(settings)

    by_hand = [name for name in settings.schedules if BY_HAND in ScheduleSpec.parse(name)]
    schedules = [name for name in dict.fromkeys(settings.schedules) if name not in (BASELINE, *by_hand)]
    values["schedules"] = [name for name in schedules if name in SCHEDULES]
    values["composed"] = [name for name in schedules if name not in SCHEDULES]
    values["ablate"] = False  # An ablation's schedules are among the composed ones.
    left_out += by_hand

    values["budget"] = settings.budget and min(max(round(settings.budget), 1), MAX_BUDGET_S)
    values["sm_share"] = min(max(settings.sm_share, SM_SHARE_RANGE[0]), SM_SHARE_RANGE[1])
    values["workspace"] = round(settings.workspace)
    values["device"] = settings.device if settings.device in devices else "auto"
    if settings.device not in (*devices, "cuda"):
        left_out.append(CONTROL_LABELS["device"])

    may_read_data = is_owner or settings.data is None or settings.data in VISITOR_DATASETS
    values["data"] = settings.data if may_read_data else None
    values["weights"] = (settings.weights or "") if is_owner else ""
    values["save_weights"] = ""  # Another run would overwrite the weights that this one saved.
    if not may_read_data:
        left_out.append(CONTROL_LABELS["data"])
    if settings.weights and not is_owner:
        left_out.append(CONTROL_LABELS["weights"])
    if settings.save_weights:
        left_out.append(CONTROL_LABELS["save_weights"])

    if settings.over:
        values["over"] = list(settings.over)
        values["values"] = ",".join(map(str, settings.values))
    return FormValues(values, left_out)


def _network_values(settings: Settings) -> dict[str, object]:
    """Return the values of the Network box, of a sample's sliders, and of the input shape's box."""
    network = settings.network
    values: dict[str, object] = {"network": network}
    if is_sample(network):
        try:
            knobs = knob_values(network)
        except InputError:  # Run will then say what is wrong with the name.
            pass
        else:
            name = network.partition(":")[0]
            values = {"network": name} | {f"sidebar {knob}": value for knob, value in knobs.items()}
            network = sample_name(name, knobs)
    return values | {f"shape of {network}": ",".join(map(str, settings.input_shape or ()))}
