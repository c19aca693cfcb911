"""What a sweep can vary, and which schedule each setting belongs to. It imports no torch."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from ..errors import InputError, unknown_name
from .settings import Settings


@dataclass(frozen=True)
class SweptSetting:
    schedule: str
    usual: Callable[[Settings], tuple[int, ...]]


SWEPT_SETTINGS = {
    "fragments": SweptSetting("pipelined", lambda settings: (1, 2, 3, 4, 6, 8)),
    "lanes": SweptSetting("branch-parallel", lambda settings: (1, 2, 3, 4, 6, 8, 12)),
    "workers": SweptSetting("batch-parallel", lambda settings: (1, 2, 4, 8, 16)),
    "parts": SweptSetting("intra-layer", lambda settings: (1, 2, 4, 8)),
    "batch": SweptSetting("branch-parallel", lambda settings: tuple(settings.batch * n // 4 for n in (1, 2, 4, 8, 16))),
}
_KNOB = SweptSetting("branch-parallel", lambda settings: (1, 2, 4, 8, 16))  # A setting of the network itself.


def swept_setting(over: str) -> SweptSetting:
    return SWEPT_SETTINGS.get(over, _KNOB)


def swept_schedules(over: Iterable[str]) -> tuple[str, ...]:
    return tuple(swept_setting(name).schedule for name in over)


def parse_values(text: str | None) -> tuple[int, ...]:
    words = (text or "").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"Bad values {text!r}: expected whole numbers, such as 1,2,4.")
    return tuple(map(int, words))


def values_of(settings: Settings, over: str) -> list[int]:
    most = settings.batch if over in ("fragments", "workers") else float("inf")
    return sorted(set(settings.values) or {value for value in swept_setting(over).usual(settings) if 0 < value <= most})


def at_value(settings: Settings, over: str, value: int) -> Settings:
    """The settings of one point, or an InputError if the value is out of range."""
    changes = {"schedules": (swept_setting(over).schedule,), "over": (), "values": ()}
    return Settings.parse(**settings.model_dump() | changes | ({over: value} if over in SWEPT_SETTINGS else {}))


def check_sweeps(settings: Settings, knobs: Collection[str] = ()) -> None:
    for over in settings.over:
        if over not in (*SWEPT_SETTINGS, *knobs):
            raise unknown_name("setting to sweep", over, (*SWEPT_SETTINGS, *knobs))
        for value in values_of(settings, over):
            at_value(settings, over, value)
