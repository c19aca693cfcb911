"""The settings that a sweep can vary, and the schedule that each one affects."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from ..errors import InputError, unknown_name
from .settings import Settings


@dataclass(frozen=True)
class SweptSetting:
    """The schedule that a sweep over a setting measures, and the values that it tries unless told otherwise."""

    schedule: str
    default_values: Callable[[Settings], tuple[int, ...]]


def _batch_sizes(settings: Settings) -> tuple[int, ...]:
    """Return batch sizes from a quarter of the given one to four times it."""
    return tuple(settings.batch * quarters // 4 for quarters in (1, 2, 4, 8, 16))


SWEPT_SETTINGS = {
    "fragments": SweptSetting("pipelined", default_values=lambda settings: (1, 2, 3, 4, 6, 8)),
    "lanes": SweptSetting("branch-parallel", default_values=lambda settings: (1, 2, 3, 4, 6, 8, 12)),
    "workers": SweptSetting("batch-parallel", default_values=lambda settings: (1, 2, 4, 8, 16)),
    "parts": SweptSetting("intra-layer", default_values=lambda settings: (1, 2, 4, 8)),
    "batch": SweptSetting("branch-parallel", default_values=_batch_sizes),
}
# For a parameter of the network itself, such as a sample's depth.
_NETWORK_PARAMETER = SweptSetting("branch-parallel", default_values=lambda settings: (1, 2, 4, 8, 16))


def swept_setting(over: str) -> SweptSetting:
    return SWEPT_SETTINGS.get(over, _NETWORK_PARAMETER)


def swept_schedules(over: Iterable[str]) -> tuple[str, ...]:
    """Return the schedule that is measured for each swept setting."""
    return tuple(swept_setting(name).schedule for name in over)


def parse_values(text: str | None) -> tuple[int, ...]:
    """Read whole numbers that are separated by commas or spaces."""
    words = (text or "").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"Bad values {text!r}: expected whole numbers, such as 1,2,4.")
    return tuple(map(int, words))


def values_of(settings: Settings, over: str) -> list[int]:
    """Return the values to sweep, in order: the user's own, or else the defaults that fit the batch."""
    if settings.values:
        return sorted(set(settings.values))
    values = {value for value in swept_setting(over).default_values(settings) if value > 0}
    if over in ("fragments", "workers"):
        values = {value for value in values if value <= settings.batch}
    return sorted(values)


def at_value(settings: Settings, over: str, value: int) -> Settings:
    """Return the settings for one point of a sweep, or raise InputError if the value is out of range."""
    fields = settings.model_dump() | {"schedules": (swept_setting(over).schedule,), "over": (), "values": ()}
    if over in SWEPT_SETTINGS:
        fields[over] = value
    return Settings.parse(**fields)


def check_sweeps(settings: Settings, knobs: Collection[str] = ()) -> None:
    """Raise InputError for an unknown setting or a value out of range. `knobs` names the network's own parameters."""
    known = (*SWEPT_SETTINGS, *knobs)
    for over in settings.over:
        if over not in known:
            raise unknown_name("setting to sweep", over, known)
        for value in values_of(settings, over):
            at_value(settings, over, value)
