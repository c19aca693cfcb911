"""Reading a profiler's Chrome trace. Events are sifted as they are parsed, so memory follows the GPU's share."""

import json
import re
import sys
from bisect import bisect_right
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any

from ...errors import InputError
from ...runs.outside_files import MAX_UNPACKED_BYTES, decode, unpack
from .events import DeviceEvent, Kind

_KINDS: dict[str, Kind] = {
    "kernel": "kernel", "gpu_memcpy": "memcpy", "memcpy": "memcpy", "gpu_memset": "memset", "memset": "memset"
}  # fmt: skip
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_STEP = "ProfilerStep#"
# On Windows the profiler writes paths into names without escaping their backslashes.
_REPAIRS = (
    (re.compile(r'(\\\\)|\\(?!["/bfnrt]|u[0-9a-fA-F]{4})'), r"\\\\"),
    (re.compile(r'(?<!\\)\\(?="\s*[,}\]])'), r"\\\\"),
)
_MISREAD_ESCAPES = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


@dataclass(frozen=True)
class Trace:
    events: list[DeviceEvent]  # In order of start, timed from the first.
    gpu_names: dict[str, str]

    @property
    def steps(self) -> list[str]:
        return list(dict.fromkeys(event.step for event in self.events if event.step is not None))

    def only_step(self, step: str) -> "Trace":
        if step not in self.steps:
            raise InputError(
                f"The trace has no step {step} with GPU work. Its steps: {', '.join(self.steps) or 'none'}."
            )
        return replace(self, events=[event for event in self.events if event.step == step])


def read_trace(content: bytes, name: str, limit: int = MAX_UNPACKED_BYTES) -> Trace:
    text = decode(unpack(content, name, limit))
    first_error = None
    for repair in (None, *_REPAIRS):
        if repair and "\\" not in text:
            break
        text = repair[0].sub(repair[1], text) if repair else text
        sieve = _Sieve(name)
        try:
            # Decimal, because a float cannot hold the fraction of an epoch-sized timestamp.
            document = json.loads(text, object_hook=sieve.sift, parse_float=Decimal, strict=False)
        except RecursionError as error:
            raise InputError(f"{name} is nested too deeply to be read.") from error
        except (ValueError, InvalidOperation) as error:
            first_error = first_error or error
        else:
            return sieve.trace(document)
    raise InputError(f"{name} is not valid JSON; it may have been cut short: {first_error}.")


class _Sieve:
    def __init__(self, name: str) -> None:
        self._name = name
        self._found: list[tuple[int, DeviceEvent]] = []
        self._launched_ns: dict[Any, int] = {}
        self._steps: list[tuple[int, int, str]] = []
        self._saw_events = False

    def sift(self, item: dict[str, Any]) -> Any:
        if "ph" not in item:
            return item
        self._saw_events = True
        if item["ph"] != "X":
            return None
        category, name = str(item.get("cat")).lower(), item.get("name")
        args = item["args"] if isinstance(item.get("args"), dict) else {}
        correlation = _whole(args.get("correlation"))
        if kind := _KINDS.get(category):
            event = DeviceEvent(
                name=sys.intern(str(name)),
                kind=kind,
                start_us=0.0,  # Known once the first event is.
                duration_us=self._nanoseconds(item, "dur") / 1e3,
                stream=_identifier(args.get("stream", item.get("tid", 0))),
                correlation=correlation,
                grid=_sizes(args.get("grid")),
                block=_sizes(args.get("block")),
                registers=_whole(args.get("registers per thread")),
                shared_bytes=_whole(args.get("shared memory")),
                gpu=_identifier(args.get("device", item.get("pid", 0))),
            )
            self._found.append((self._nanoseconds(item, "ts"), event))
        elif category in _LAUNCHES and correlation is not None:
            self._launched_ns[correlation] = self._nanoseconds(item, "ts")
        elif isinstance(name, str) and name.startswith(_STEP) and category != "gpu_user_annotation":
            start_ns = self._nanoseconds(item, "ts")
            self._steps.append((start_ns, start_ns + self._nanoseconds(item, "dur"), name.removeprefix(_STEP)))
        return None

    def trace(self, document: Any) -> Trace:
        listed = document.get("traceEvents") if isinstance(document, dict) else document
        if not isinstance(listed, list) or (listed and not self._saw_events):
            raise InputError(f"{self._name} is not a profiler trace: it has no list of traceEvents.")
        self._found.sort(key=lambda found: found[0])
        self._steps.sort()
        zero_ns = self._found[0][0] if self._found else 0
        names = {
            name: name.translate(_MISREAD_ESCAPES).encode(errors="replace").decode()
            for name in {event.name for _, event in self._found}
        }
        events = [
            replace(
                event,
                name=names[event.name],
                start_us=(start_ns - zero_ns) / 1e3,
                step=self._step_of(start_ns, event.correlation),
            )
            for start_ns, event in self._found
        ]
        cards = document.get("deviceProperties") if isinstance(document, dict) else None
        described = (
            [card for card in cards if isinstance(card, dict) and "name" in card] if isinstance(cards, list) else []
        )
        return Trace(events, {_identifier(card.get("id")): str(card["name"]) for card in described})

    def _step_of(self, start_ns: int, correlation: int | None) -> str | None:
        """The GPU lags the host, so a kernel belongs to the step that launched it, not the one it ran in."""
        launched_ns = self._launched_ns.get(correlation, start_ns)
        at = bisect_right(self._steps, launched_ns, key=lambda step: step[0]) - 1
        return self._steps[at][2] if at >= 0 and launched_ns <= self._steps[at][1] else None

    def _nanoseconds(self, event: dict[str, Any], key: str) -> int:
        """Times are in microseconds, whatever `displayTimeUnit` says."""
        value = event.get(key, 0 if key == "dur" else None)
        try:
            exact: Any = Decimal(value) if isinstance(value, str) else value
            if (0 if key == "dur" else -(10**19)) <= exact < 10**19:
                return round(exact * 1000)
        except (TypeError, InvalidOperation):
            pass
        raise InputError(f"{self._name}: event {str(event.get('name'))[:60]!r} has the bad {key} {str(value)[:40]}.")


def _whole(value: Any) -> int | None:
    """A tool that rewrote the file may have turned 7 into 7.0."""
    return int(value) if isinstance(value, int | Decimal) and 0 <= value < 2**63 and value % 1 == 0 else None


def _identifier(value: Any) -> str:
    return sys.intern(str(value if _whole(value) is None else _whole(value)).removeprefix("stream "))


def _sizes(value: Any) -> tuple[int, ...] | None:
    return tuple(map(int, value)) if isinstance(value, list) and len(value) <= 3 and all(map(_whole, value)) else None
