"""Reading a profiler's Chrome trace. Events are sifted as they are parsed, so the JSON is never held as objects."""

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ...errors import InputError
from ...runs.outside_files import MAX_UNPACKED_BYTES, decode, unpack
from ..kernel_names import short_name
from .events import Card, DeviceEvent, HostEvent, Kind, Trace
from .host import STEP, Host, Raw
from .profiler_json import not_a_trace, parse

_KINDS: dict[str, Kind] = {
    "kernel": "kernel", "gpu_memcpy": "memcpy", "memcpy": "memcpy", "gpu_memset": "memset", "memset": "memset"
}  # fmt: skip
_CALLS = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime")
_OPERATORS = ("cpu_op", "operator", "user_annotation")
_PYTORCHS = {*_KINDS, *_CALLS, *_OPERATORS, "gpu_user_annotation", "python_function", "trace"}
_MISREAD_ESCAPES = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_MINUTE_NS = 60 * 10**9


class _Found(NamedTuple):
    start_ns: int
    process: str
    rank: str
    event: DeviceEvent


def read_trace(content: bytes, name: str, limit: int = MAX_UNPACKED_BYTES) -> Trace:
    document, sieve = parse(decode(unpack(content, name, limit)), name, lambda: _Sieve(name))
    return sieve.trace(document)


class _Sieve:
    def __init__(self, name: str) -> None:
        self._name = name
        self._found: list[_Found] = []
        self._unfinished: list[dict[str, Any]] = []
        self._hosts: dict[str, Host] = {}
        self._from_pytorch = False

    def __call__(self, item: dict[str, Any]) -> Any:
        if "ph" not in item:
            return item
        category = str(item.get("cat")).lower()
        if item["ph"] == "X":
            self._from_pytorch |= category in _PYTORCHS
            args = item["args"] if isinstance(item.get("args"), dict) else {}
            process = _identifier(item.get("pid", 0))
            rank = _identifier(args["rank"]) if "rank" in args else _rank_in(process)
            if kind := _KINDS.get(category):
                self._add_device_event(item, args, kind, process, rank)
            elif category != "gpu_user_annotation":
                self._add_host_event(item, args, category, process, rank)
        return None

    def trace(self, document: Any) -> Trace:
        listed = document.get("traceEvents") if isinstance(document, dict) else document
        if not isinstance(listed, list):
            raise not_a_trace(self._name, "it has no list of traceEvents")
        if (listed or listed is document) and not self._from_pytorch:
            raise not_a_trace(self._name, "none of its events is of a kind that PyTorch writes")
        if self._unfinished and not self._found:
            raise self._bad(self._unfinished[0], "dur")
        found = _timed(sorted(self._found, key=lambda found: found.start_ns))
        zero_ns, gpus = found[0].start_ns if found else 0, _gpu_labels(found)
        hosts = list(self._hosts.values())
        for host in hosts:
            host.zero_ns = zero_ns
        readable = cache(lambda name: name.translate(_MISREAD_ESCAPES).encode(errors="replace").decode())
        events = []
        for start_ns, process, rank, event in found:
            host = self._host(rank)
            events.append(
                replace(
                    event,
                    name=readable(event.name),
                    start_us=(start_ns - zero_ns) / 1e3,
                    gpu=gpus[process, event.gpu],
                    step=host.step_of(event.correlation, start_ns),
                    launch=host.launch_of(event.correlation),
                )
            )
        cards = _cards(document)
        return Trace(
            events,
            {label: cards[device] for (_, device), label in gpus.items() if device in cards},
            _in_order(event for host in hosts for event in host.activities()),
            _in_order(host.call(call) for host in hosts for call in host.blocking),
            tuple(self._notes(events, len(gpus))),
        )

    def _add_device_event(
        self, item: dict[str, Any], args: dict[str, Any], kind: Kind, process: str, rank: str
    ) -> None:
        start_ns, duration_ns = _nanoseconds(item.get("ts")), _nanoseconds(item.get("dur", 0))
        if start_ns is None or duration_ns is None:
            raise self._bad(item, "ts" if start_ns is None else "dur")
        if duration_ns < 0:
            self._unfinished.append(item)
            return
        event = DeviceEvent(
            name=sys.intern(str(item.get("name"))),
            kind=kind,
            start_us=0.0,  # Known once the first event is.
            duration_us=duration_ns / 1e3,
            stream=_identifier(args.get("stream", item.get("tid", 0))),
            correlation=_whole(args.get("correlation")),
            grid=_sizes(args.get("grid")),
            block=_sizes(args.get("block")),
            registers=_whole(args.get("registers per thread")),
            shared_bytes=_whole(args.get("shared memory")),
            gpu=_identifier(args.get("device", process)),
        )
        self._found.append(_Found(start_ns, process, rank, event))

    def _add_host_event(
        self, item: dict[str, Any], args: dict[str, Any], category: str, process: str, rank: str
    ) -> None:
        name = str(item.get("name"))
        if not (name.startswith(STEP) or category in _CALLS or category in _OPERATORS):
            return
        start_ns, duration_ns = _nanoseconds(item.get("ts")), _nanoseconds(item.get("dur", 0))
        if start_ns is None or duration_ns is None:
            if category in _CALLS or name.startswith(STEP):  # An operator only lends a name, so it can be spared.
                raise self._bad(item, "ts" if start_ns is None else "dur")
            return
        raw = Raw(
            start_ns,
            start_ns + duration_ns if duration_ns >= 0 else math.inf,
            sys.intern(name[:200].encode(errors="replace").decode()),
            process,
            sys.intern(f"{process} {_identifier(item.get('tid', 0))}"),
            _whole(args.get("External id", args.get("external id"))),
        )
        host = self._host(rank)
        if category in _CALLS:
            host.add_call(raw, _whole(args.get("correlation")))
        else:
            (host.steps if name.startswith(STEP) else host.operators).append(raw)

    def _host(self, rank: str) -> Host:
        if rank not in self._hosts:
            self._hosts[rank] = Host(rank)
        return self._hosts[rank]

    def _notes(self, events: Sequence[DeviceEvent], gpus: int) -> Iterator[str]:
        if untimed := len(self._found) - len(events) + len(self._unfinished):
            one = untimed == 1
            yield (
                f"{untimed:,} {'kernel or copy' if one else 'kernels or copies'} had no time in the file "
                f"(a start of 0, or no end), and {'is' if one else 'are'} left out."
            )
        if any(step.end_ns == math.inf for host in self._hosts.values() for step in host.steps):
            yield "The profiler stopped inside a step, so that step may lack some of its work."
        processes = {(rank, step.process) for rank, host in self._hosts.items() for step in host.steps}
        if len(processes) > gpus > 0:
            yield (
                f"This file holds the steps of {len(processes)} processes, and fewer GPUs. If it merges ranks that "
                "ran on different GPUs, its overlap is false: open each rank's own trace."
            )
        if event := _outlasting(events):
            yield (
                f"{short_name(event.name)} lasts {event.duration_us:,.0f} µs, and outlasts several later kernels on "
                f"its own stream ({event.stream}). Its duration is probably wrong, and then so are the busy and "
                "overlap figures. It is counted as the file gives it."
            )

    def _bad(self, event: dict[str, Any], key: str) -> InputError:
        name, value = str(event.get("name"))[:60], str(event.get(key))[:40]
        return InputError(f"{self._name}: event {name!r} has the bad {key} {value}.")


def _timed(found: list[_Found]) -> list[_Found]:
    """The profiler writes 0 for a time that it did not get. In a trace that itself starts at 0, that is a time."""
    later = [one for one in found if one.start_ns > 0]
    return later if later and later[0].start_ns > max(_MINUTE_NS, later[-1].start_ns - later[0].start_ns) else found


def _gpu_labels(found: Iterable[_Found]) -> dict[tuple[str, str], str]:
    """By process and device number. Merged ranks may each call their own GPU 0."""
    pairs = dict.fromkeys((one.process, one.event.gpu) for one in found)
    shared = max(Counter(device for _, device in pairs).values(), default=0) > 1
    by_rank = len({(rank, device) for process, device in pairs if (rank := _rank_in(process))}) == len(pairs)
    return {
        (process, device): device + shared * (f" of rank {_rank_in(process)}" if by_rank else f" of process {process}")
        for process, device in pairs
    }


@lru_cache(maxsize=1024)
def _rank_in(process: str) -> str:
    """Tools that merge traces put the rank in each process's name, as in `[rank 1] 0`."""
    found = re.search(r"rank\D{0,2}(\d+)", process, re.IGNORECASE)
    return found[1] if found else ""


def _outlasting(events: Sequence[DeviceEvent]) -> DeviceEvent | None:
    """A stream's kernels may overlap a little on new cards, but they end in order. A graph's branches need not."""
    streams = defaultdict(list)
    for event in events:
        if event.duration_us:
            streams[event.gpu, event.stream].append(event)
    suspects = (
        event
        for stream in streams.values()
        for event, *later in zip(stream, stream[1:], stream[2:], strict=False)
        if all(other.end_us < event.end_us for other in later)
        and not (event.in_graph and later[-1].correlation == event.correlation)
    )
    return max(suspects, key=lambda event: event.duration_us, default=None)


def _cards(document: Any) -> dict[str, Card]:
    listed = document.get("deviceProperties") if isinstance(document, dict) else None
    return {
        _identifier(card.get("id")): Card(card["name"].encode(errors="replace").decode(), _whole(card.get("numSms")))
        for card in (listed if isinstance(listed, list) else ())
        if isinstance(card, dict) and isinstance(card.get("name"), str)
    }


def _in_order(events: Iterable[HostEvent]) -> list[HostEvent]:
    return sorted(events, key=lambda event: event.start_us)


def _nanoseconds(value: Any) -> int | None:
    """Times are in microseconds, whatever `displayTimeUnit` says."""
    try:
        exact: Any = Decimal(value) if isinstance(value, str) else value
        return round(exact * 1000) if -(10**19) <= exact < 10**19 else None
    except (TypeError, InvalidOperation):
        return None


def _whole(value: Any) -> int | None:
    """A tool that rewrote the file may have turned 7 into 7.0, or into "7"."""
    if type(value) is int or value is None:  # Nearly always, and this runs a dozen times for each kernel.
        return value if value is None or 0 <= value < 2**63 else None
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}(\.0+)?", value):
        value = Decimal(value)
    return int(value) if isinstance(value, int | Decimal) and 0 <= value < 2**63 and value % 1 == 0 else None


def _identifier(value: Any) -> str:
    return _spelt(value if isinstance(value, int | Decimal) else str(value))


@lru_cache(maxsize=4096)
def _spelt(value: int | Decimal | str) -> str:
    return sys.intern(str(value if _whole(value) is None else _whole(value)).removeprefix("stream "))


def _sizes(value: Any) -> tuple[int, ...] | None:
    sizes = [_whole(size) or 0 for size in value] if isinstance(value, list) and len(value) <= 3 else [0]
    return tuple(sizes) if all(sizes) else None
