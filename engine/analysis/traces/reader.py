"""Read a profiler's Chrome trace. Events are collected during parsing, so the JSON is never held as Python objects."""

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ...errors import InputError
from ...runs.input_files import MAX_UNPACKED_BYTES, decode, unpack
from ..figures import count
from ..kernel_names import short_name
from .events import DeviceEvent, EventKind, GpuProperties, HostEvent, Trace
from .fields import to_dimensions, to_identifier, to_integer, to_nanoseconds, to_printable
from .host import STEP_PREFIX, HostLog, RawHostEvent, is_wall_clock
from .profiler_json import not_a_trace, parse
from .windows import step_windows, trace_window

_DEVICE_CATEGORIES: dict[str, EventKind] = {
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "memcpy": "memcpy",
    "gpu_memset": "memset",
    "memset": "memset",
}
_CALL_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime")
_OPERATOR_CATEGORIES = ("cpu_op", "operator", "user_annotation")
_COUNTER_CATEGORY = "cuda_profiler_range"
_PYTORCH_CATEGORIES = {
    *_DEVICE_CATEGORIES,
    *_CALL_CATEGORIES,
    *_OPERATOR_CATEGORIES,
    _COUNTER_CATEGORY,
    "gpu_user_annotation",
    "python_function",
    "trace",
}
# In an unescaped Windows path such as C:\new, JSON reads \n as a newline. This turns it back.
_RESTORE_BACKSLASHES = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


class _RawDeviceEvent(NamedTuple):
    """A GPU event with its start on the file's own clock."""

    start_ns: int
    process: str
    rank: str
    event: DeviceEvent


def read_trace(content: bytes, name: str, limit: int = MAX_UNPACKED_BYTES) -> Trace:
    """Read a .json or .json.gz trace of up to `limit` unpacked bytes. `name` is used in error messages."""
    document, collector = parse(decode(unpack(content, name, limit)), name, lambda: _EventCollector(name))
    return collector.build_trace(document)


class _EventCollector:
    """A JSON `object_hook` that keeps a compact record of each useful event, and drops the event itself."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._device_events: list[_RawDeviceEvent] = []
        self._unfinished: list[dict[str, Any]] = []
        self._hosts: dict[str, HostLog] = {}
        self._counter_ranges = 0
        self._from_pytorch = False

    def __call__(self, item: dict[str, Any]) -> Any:
        if "ph" not in item:
            return item
        if item["ph"] != "X":  # Only "complete" events have a duration.
            return None
        category = str(item.get("cat")).lower()
        self._from_pytorch |= category in _PYTORCH_CATEGORIES
        args = item["args"] if isinstance(item.get("args"), dict) else {}
        process = to_identifier(item.get("pid", 0))
        rank = to_identifier(args["rank"]) if "rank" in args else _rank_in(process)
        if kind := _DEVICE_CATEGORIES.get(category):
            self._add_device_event(item, args, kind, process, rank)
        elif category == _COUNTER_CATEGORY:
            self._counter_ranges += 1
        elif category != "gpu_user_annotation":
            self._add_host_event(item, args, category, process, rank)
        return None

    def build_trace(self, document: Any) -> Trace:
        """Return the Trace, once the whole of `document` has been parsed."""
        self._validate(document)
        raw_events = _without_missing_times(sorted(self._device_events, key=lambda raw: raw.start_ns))
        hosts = list(self._hosts.values())
        if raw_events:
            zero_ns = raw_events[0].start_ns
        else:
            zero_ns = min((raw.start_ns for host in hosts for raw in host.raw_events() if raw.start_ns), default=0)
        for host in hosts:
            host.zero_ns = zero_ns

        gpu_labels = _gpu_labels(raw_events)
        readable_name = cache(lambda name: to_printable(name.translate(_RESTORE_BACKSLASHES)))
        events = []
        for start_ns, process, rank, event in raw_events:
            host = self._host(rank)
            events.append(
                replace(
                    event,
                    name=readable_name(event.name),
                    start_us=(start_ns - zero_ns) / 1e3,
                    gpu=gpu_labels[process, event.gpu],
                    step=host.step_of(event.correlation, start_ns),
                    launch=host.launch_of(event.correlation),
                )
            )

        markers = _sorted_by_start(marker for host in hosts for marker in host.step_markers())
        window = trace_window(events, markers, [host.window for host in hosts if host.window])
        properties = _gpu_properties(document)
        return Trace(
            events=events,
            window=window,
            gpus={label: properties.get(device, GpuProperties()) for (_, device), label in gpu_labels.items()},
            step_windows=step_windows(events, markers, window),
            activities=_sorted_by_start(event for host in hosts for event in host.activities()),
            blocking_calls=_sorted_by_start(host.with_operator(call) for host in hosts for call in host.blocking_calls),
            notes=tuple(self._notes(events, len(gpu_labels))),
            cuda_was_profiled=bool(events or self._counter_ranges or any(host.calls for host in hosts)),
        )

    def _validate(self, document: Any) -> None:
        is_bare_list = not isinstance(document, dict)
        listed = document if is_bare_list else document.get("traceEvents")
        if not isinstance(listed, list):
            raise not_a_trace(self._name, "it has no list of traceEvents")
        if (listed or is_bare_list) and not self._from_pytorch:
            raise not_a_trace(self._name, "none of its events is of a kind that PyTorch writes")
        if self._unfinished and not self._device_events:
            raise self._bad_field(self._unfinished[0], "dur")

    def _add_device_event(
        self, item: dict[str, Any], args: dict[str, Any], kind: EventKind, process: str, rank: str
    ) -> None:
        start_ns, duration_ns = to_nanoseconds(item.get("ts")), to_nanoseconds(item.get("dur", 0))
        if start_ns is None or duration_ns is None:
            raise self._bad_field(item, "ts" if start_ns is None else "dur")
        if duration_ns < 0:
            self._unfinished.append(item)
            return
        event = DeviceEvent(
            name=sys.intern(str(item.get("name"))),
            kind=kind,
            start_us=0.0,  # Set once the first event's start is known.
            duration_us=duration_ns / 1e3,
            stream=to_identifier(args.get("stream", item.get("tid", 0))),
            correlation=to_integer(args.get("correlation")),
            grid=to_dimensions(args.get("grid")),
            block=to_dimensions(args.get("block")),
            registers=to_integer(args.get("registers per thread")),
            shared_bytes=to_integer(args.get("shared memory")),
            gpu=to_identifier(args.get("device", process)),
        )
        self._device_events.append(_RawDeviceEvent(start_ns, process, rank, event))

    def _add_host_event(
        self, item: dict[str, Any], args: dict[str, Any], category: str, process: str, rank: str
    ) -> None:
        name = str(item.get("name")).strip()
        is_step, is_call = name.startswith(STEP_PREFIX), category in _CALL_CATEGORIES
        if not (is_step or is_call or category in _OPERATOR_CATEGORIES):
            return
        start_ns, duration_ns = to_nanoseconds(item.get("ts")), to_nanoseconds(item.get("dur", 0))
        if start_ns is None or duration_ns is None:
            if is_step or is_call:
                raise self._bad_field(item, "ts" if start_ns is None else "dur")
            return  # An operator only supplies a name, so the analysis can do without it.
        raw = RawHostEvent(
            start_ns=start_ns,
            end_ns=start_ns + duration_ns if duration_ns >= 0 else math.inf,
            name=sys.intern(to_printable(name[:200])),
            process=process,
            thread=sys.intern(f"{process} {to_identifier(item.get('tid', 0))}"),
            external_id=to_integer(args.get("External id", args.get("external id"))),
        )
        host = self._host(rank)
        if is_call:
            host.add_call(raw, to_integer(args.get("correlation")))
        elif is_step:
            host.steps.append(raw)
        else:
            host.operators.append(raw)

    def _host(self, rank: str) -> HostLog:
        if rank not in self._hosts:
            self._hosts[rank] = HostLog(rank)
        return self._hosts[rank]

    def _notes(self, events: Sequence[DeviceEvent], gpu_count: int) -> Iterator[str]:
        """Yield a warning for each reason why the figures may be incomplete or wrong."""
        hosts = self._hosts.values()
        if self._counter_ranges:
            yield (
                f"This trace holds {count(self._counter_ranges, 'CUPTI counter range')}, which Lanework does not "
                "read: in counter mode the profiler runs kernels one at a time, and does not record when they ran. "
                "For a timeline, record again without profiler_metrics in the experimental_config."
            )
        elif not events and any(call and "Launch" in call.name for host in hosts for call in host.calls.values()):
            yield (
                "The host launched kernels, but the profiler recorded none of them. Look for a CUPTI error in the "
                "program's output, and check that no other profiler, such as Nsight, was running."
            )
        untimed = len(self._device_events) - len(events) + len(self._unfinished)
        if untimed == 1:
            yield "1 kernel or copy had no time in the file (a start of 0, or no end), and is left out."
        elif untimed:
            yield f"{untimed:,} kernels or copies had no time in the file (a start of 0, or no end), and are left out."
        if any(step.end_ns == math.inf for host in hosts for step in host.steps):
            yield "The profiler stopped inside a step, so that step may lack some of its work."
        processes = {(host.rank, step.process) for host in hosts for step in host.steps}
        if len(processes) > gpu_count > 0:
            yield (
                f"This file holds the steps of {len(processes)} processes, and fewer GPUs. If it merges ranks that "
                "ran on different GPUs, its overlap is false: open each rank's own trace."
            )
        if event := _implausibly_long_event(events):
            yield (
                f"{short_name(event.name)} lasts {event.duration_us:,.0f} µs, and outlasts several later kernels on "
                f"its own stream ({event.stream}). Its duration is probably wrong, and then so are the busy and "
                "overlap figures. It is counted as the file gives it."
            )

    def _bad_field(self, event: dict[str, Any], key: str) -> InputError:
        name, value = str(event.get("name"))[:60], str(event.get(key))[:40]
        return InputError(f"{self._name}: event {name!r} has the bad {key} {value}.")


def _without_missing_times(events: list[_RawDeviceEvent]) -> list[_RawDeviceEvent]:
    """Drop events that start at 0, the profiler's mark for a missed time, unless the trace really starts at 0."""
    timed = [raw for raw in events if raw.start_ns > 0]
    if not timed:
        return events
    first_ns, last_ns = timed[0].start_ns, timed[-1].start_ns
    return timed if is_wall_clock(first_ns) and first_ns > last_ns - first_ns else events


def _gpu_labels(events: Iterable[_RawDeviceEvent]) -> dict[tuple[str, str], str]:
    """Return a unique label for each (process, device number). In a merged trace, every rank may call its GPU 0."""
    gpus = dict.fromkeys((raw.process, raw.event.gpu) for raw in events)
    if max(Counter(device for _, device in gpus).values(), default=0) <= 1:
        return {(process, device): device for process, device in gpus}
    ranked = {(_rank_in(process), device) for process, device in gpus if _rank_in(process)}
    if len(ranked) == len(gpus):
        return {(process, device): f"{device} of rank {_rank_in(process)}" for process, device in gpus}
    return {(process, device): f"{device} of process {process}" for process, device in gpus}


@lru_cache(maxsize=1024)
def _rank_in(process: str) -> str:
    """Return the rank in a process name such as `[rank 1] 0`, as tools that merge traces write it, or ""."""
    match = re.search(r"rank\D{0,2}(\d+)", process, re.IGNORECASE)
    return match[1] if match else ""


def _implausibly_long_event(events: Sequence[DeviceEvent]) -> DeviceEvent | None:
    """Return the longest event that ends after the next two on its stream.

    A stream's kernels may overlap a little on recent GPUs, but they end in order. A CUDA graph's branches need not.
    """
    streams = defaultdict(list)
    for event in events:
        if event.duration_us:
            streams[event.gpu, event.stream].append(event)
    suspects = []
    for stream in streams.values():
        for event, second, third in zip(stream, stream[1:], stream[2:], strict=False):
            in_same_graph = event.in_graph and third.correlation == event.correlation
            if max(second.end_us, third.end_us) < event.end_us and not in_same_graph:
                suspects.append(event)
    return max(suspects, key=lambda event: event.duration_us, default=None)


def _gpu_properties(document: Any) -> dict[str, GpuProperties]:
    """Return the trace's `deviceProperties`, by device number."""
    listed = document.get("deviceProperties") if isinstance(document, dict) else None
    if not isinstance(listed, list):
        return {}
    return {
        to_identifier(gpu.get("id")): GpuProperties(to_printable(gpu["name"]), to_integer(gpu.get("numSms")))
        for gpu in listed
        if isinstance(gpu, dict) and isinstance(gpu.get("name"), str)
    }


def _sorted_by_start(events: Iterable[HostEvent]) -> list[HostEvent]:
    return sorted(events, key=lambda event: event.start_us)
