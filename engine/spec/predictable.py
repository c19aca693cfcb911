"""Which settings can be predicted. This does not import torch, so that a page can ask too."""

from ..errors import InputError
from .schedules import AUTO, DEFAULT_SCHEDULES, EAGER, FUSED, OWN_KERNELS, ScheduleSpec
from .settings import Settings

PREDICTED_SCHEDULES = tuple(name for name in DEFAULT_SCHEDULES if name != EAGER)

_OTHER_KERNELS = "the cost model knows only PyTorch's own kernels"
_TIMES_ALGORITHMS = "it chooses cuDNN's algorithms by timing them"
_UNPREDICTABLE = {
    EAGER: "its time depends on the host's CPU",
    AUTO: "it chooses a schedule by timing several",
    FUSED: _OTHER_KERNELS,
    OWN_KERNELS: _OTHER_KERNELS,
    "own-pooling": _OTHER_KERNELS,
    "fastest-alone": _TIMES_ALGORITHMS,
    "fastest-together": _TIMES_ALGORITHMS,
    "partitioned": "the simulator shares the whole GPU among the streams",
}


def why_unpredictable(schedule: str) -> str | None:
    """Return a clause that says why a schedule cannot be predicted, or None if it can."""
    return next((_UNPREDICTABLE[word] for word in ScheduleSpec.parse(schedule).words if word in _UNPREDICTABLE), None)


def require_predictable(settings: Settings) -> None:
    """Raise InputError if the settings ask for anything that a prediction cannot give."""
    for schedule in settings.schedules:
        if reason := why_unpredictable(schedule):
            raise InputError(f"Cannot predict {schedule}: {reason}. Leave it out, or measure it with `lanework run`.")
    if settings.fuse:
        raise InputError(f"Cannot predict --fuse: {_OTHER_KERNELS}. Leave it out, or measure it with `lanework run`.")
    if settings.save_weights:
        raise InputError("A prediction trains nothing, so it has no weights to save. Leave out --save-weights.")
    if settings.device == "cpu":
        raise InputError("A prediction is for a GPU, not for --device cpu. Leave that out, or use `lanework run`.")


def predictable_part(settings: Settings) -> Settings:
    """Return the settings without what `require_predictable` refuses."""
    schedules = tuple(schedule for schedule in settings.schedules if why_unpredictable(schedule) is None)
    device = "auto" if settings.device == "cpu" else settings.device
    return settings.model_copy(update={"schedules": schedules, "fuse": False, "save_weights": None, "device": device})
